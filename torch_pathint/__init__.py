"""Path integrals of stochastic differential equations: a differentiable log Z, and the paths."""

from torch_pathint import mcmc, nn, systems
from torch_pathint.closures.ensemble import Ensemble
from torch_pathint.closures.mean_field import MeanField
from torch_pathint.closures.moments import MomentClosure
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
    GradientError,
    NonFiniteError,
    ReliabilityWarning,
    UnsupportedProblemError,
)
from torch_pathint.estimation.fitting import fit
from torch_pathint.estimation.online import OnlineFilter
from torch_pathint.estimation.prediction import predict, residuals
from torch_pathint.estimation.result import Fit
from torch_pathint.gaussian.kalman import Kalman
from torch_pathint.gaussian.loss import shooting_loss
from torch_pathint.gaussian.method import Gaussian
from torch_pathint.grid.method import Grid
from torch_pathint.mcmc.method import PathMCMC
from torch_pathint.model.events import EndIn, Reach
from torch_pathint.model.memory import coloured_noise, memory_kernel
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
    "Ensemble",
    "Evaluation",
    "ExtinctionError",
    "Fit",
    "Gaussian",
    "GradientError",
    "Grid",
    "Kalman",
    "MeanField",
    "Mode",
    "MomentClosure",
    "NonFiniteError",
    "Observations",
    "OnlineFilter",
    "Particles",
    "PathMCMC",
    "Posterior",
    "Problem",
    "Reach",
    "ReliabilityWarning",
    "Signal",
    "Simulation",
    "UnsupportedProblemError",
    "coloured_noise",
    "compare",
    "evaluate",
    "fit",
    "load_policy",
    "mcmc",
    "memory_kernel",
    "nn",
    "optimality_gap",
    "predict",
    "residuals",
    "shooting_loss",
    "simulate",
    "solve",
    "systems",
    "train",
    "velocity",
]
