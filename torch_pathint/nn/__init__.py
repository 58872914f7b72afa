"""Ready-made drifts and potentials. They compute in the dtype of the state that they are given."""

from torch_pathint.nn.drifts import (
    GradientFlow,
    LatticeDrift,
    LinearDrift,
    MLPDrift,
    PolynomialDrift,
)
from torch_pathint.nn.potentials import MLPPotential, QuadraticPotential

__all__ = [
    "GradientFlow",
    "LatticeDrift",
    "LinearDrift",
    "MLPDrift",
    "MLPPotential",
    "PolynomialDrift",
    "QuadraticPotential",
]
