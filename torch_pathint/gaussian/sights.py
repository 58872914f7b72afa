"""Gaussian observations of a linear function, and those among them that repeat one another."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_pathint.errors import UnsupportedProblemError
from torch_pathint.numerics.links import SINGULAR, reach
from torch_pathint.numerics.matrices import dot, eye, mv, sandwich

_AGREES = 1e-6  # a share of a value that rounding to float32 could account for
_FAULTS = (
    "fix something that has had no noise since the step before, which `Kalman` cannot weigh. If "
    "the rest determine it, they are redundant or inconsistent: leave one out (NaN). Otherwise "
    "give them a larger `std`",
    "are redundant: one follows from the others, so together they have no density. Leave one out "
    "(NaN), or give it a larger `std`",
    "are inconsistent: one is redundant, as it follows from the others, but its value disagrees "
    "with them. Correct it, or give them a larger `std`",
)


class Sight(NamedTuple):
    """residual = operator x + N(0, cov) at some times. No operator stands for the identity."""

    operator: Tensor | None
    residual: Tensor
    values: Tensor  # as they were given
    cov: Tensor
    seen: Tensor | None  # which values are present, if any is not

    @property
    def matrix(self) -> Tensor:
        return eye(self.residual) if self.operator is None else self.operator

    def without_gaps(self, log_density: Tensor) -> Tensor:
        """A missing value enters as a standard normal at zero; this takes its density out."""
        if self.seen is None:
            return log_density
        return log_density + (~self.seen).sum(-1).double() * math.log(2 * math.pi) / 2

    def spread(self, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The variances and axes of the values under a `noise` of x, and the units of both.

        A variance that rounding could account for is given as zero.
        """
        scale = reach(noise, self.operator, self.cov)
        unit = torch.where(scale > 0, scale, 1)
        cov = (sandwich(self.matrix, noise) + self.cov) / (unit[..., None] * unit[..., None, :])
        variances, axes = torch.linalg.eigh(cov.detach().nan_to_num(1, 1, 1))
        return variances * (variances > SINGULAR * variances.shape[-1] ** 2), axes, scale


@torch.no_grad()
def refuse(sight: Sight, fixed: Tensor, shares: Tensor, scale: Tensor, times: Tensor) -> None:
    """Raise if anywhere the sum of `shares * values / scale` is `fixed` beforehand."""
    if not fixed.any():
        return
    weights = shares * (shares.abs() > _AGREES) / torch.where(scale > 0, scale, 1)
    sizes = sight.values.abs() + sight.residual.abs()
    # Either the state drops out of the sum, or it has no noise in that direction.
    left = mv(sight.matrix.mT, weights).abs() > _AGREES * mv(sight.matrix.mT.abs(), weights.abs())
    disagrees = dot(weights, sight.residual).abs() > _AGREES * dot(weights.abs(), sizes)
    fault = fixed * torch.where(left.any(-1), 1, torch.where(disagrees, 3, 2))
    place = tuple((fault == fault.max()).nonzero()[0].tolist())
    columns = weights.expand(*fault.shape, -1)[place].nonzero()[:, 0].tolist()
    raise UnsupportedProblemError(
        f"The observations at t = {times[place[0]]:.10g} (columns {columns} of `values`) are "
        f"exact to within rounding, and {_FAULTS[int(fault.max()) - 1]}"
    )
