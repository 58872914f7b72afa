"""Path integrals of stochastic differential equations: a differentiable log Z, and the paths."""

from torch_pathint import nn, systems
from torch_pathint.comparing import compare
from torch_pathint.errors import (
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
from torch_pathint.model.events import EndIn, Reach
from torch_pathint.model.observations import Observations
from torch_pathint.model.problem import Problem
from torch_pathint.model.signal import Signal
from torch_pathint.particles.method import Particles
from torch_pathint.particles.simulation import Simulation, simulate
from torch_pathint.posterior import Mode, Posterior
from torch_pathint.solving import solve, velocity

__all__ = [
    "ConvergenceError",
    "DivergenceError",
    "EndIn",
    "ExtinctionError",
    "Gaussian",
    "Grid",
    "Kalman",
    "Mode",
    "NonFiniteError",
    "Observations",
    "Particles",
    "Posterior",
    "Problem",
    "Reach",
    "ReliabilityWarning",
    "Signal",
    "Simulation",
    "UnsupportedProblemError",
    "compare",
    "nn",
    "shooting_loss",
    "simulate",
    "solve",
    "systems",
    "velocity",
]
