"""Ready-made drifts, potentials and policies. They answer in the dtype of the state."""

from torch_pathint.nn.drifts import (
    GradientFlow,
    LatticeDrift,
    LinearDrift,
    MLPDrift,
    PolynomialDrift,
)
from torch_pathint.nn.policies import LinearPolicy, NeuralPolicy
from torch_pathint.nn.potentials import MLPPotential, QuadraticPotential

__all__ = [
    "GradientFlow",
    "LatticeDrift",
    "LinearDrift",
    "LinearPolicy",
    "MLPDrift",
    "MLPPotential",
    "NeuralPolicy",
    "PolynomialDrift",
    "QuadraticPotential",
]
