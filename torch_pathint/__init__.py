"""Path integrals of stochastic differential equations: a differentiable log Z, and the paths."""

from torch_pathint import mcmc, nn, systems
from torch_pathint.comparing import compare
from torch_pathint.control.cost_to_go import CostToGo
from torch_pathint.control.evaluation import Evaluation, evaluate, optimality_gap
from torch_pathint.control.mppi import MPPI
from torch_pathint.control.storage import load_policy
from torch_pathint.control.task import ControlProblem
from torch_pathint.control.training import train
from torch_pathint.errors import (
    CheckpointError,
    ConvergenceError,
    DivergenceError,
    ExtinctionError,
    NonFiniteError,
    ReliabilityWarning,
    UnsupportedProblemError,
)
from torch_pathint.gaussian.kalman import Kalman
from torch_pathint.gaussian.loss import shooting_loss
from torch_pathint.gaussian.method import Gaussian
from torch_pathint.grid.method import Grid
from torch_pathint.mcmc.method import PathMCMC
from torch_pathint.model.events import EndIn, Reach
from torch_pathint.model.observations import Observations
from torch_pathint.model.problem import Problem
from torch_pathint.model.signal import Signal
from torch_pathint.particles.method import Particles
from torch_pathint.particles.simulation import Simulation, simulate
from torch_pathint.posterior import Mode, Posterior
from torch_pathint.solving import solve, velocity

__all__ = [
    "MPPI",
    "CheckpointError",
    "ControlProblem",
    "ConvergenceError",
    "CostToGo",
    "DivergenceError",
    "EndIn",
    "Evaluation",
    "ExtinctionError",
    "Gaussian",
    "Grid",
    "Kalman",
    "Mode",
    "NonFiniteError",
    "Observations",
    "Particles",
    "PathMCMC",
    "Posterior",
    "Problem",
    "Reach",
    "ReliabilityWarning",
    "Signal",
    "Simulation",
    "UnsupportedProblemError",
    "compare",
    "evaluate",
    "load_policy",
    "mcmc",
    "nn",
    "optimality_gap",
    "shooting_loss",
    "simulate",
    "solve",
    "systems",
    "train",
    "velocity",
]
