"""Gaussian observations of a linear function, and those among them that repeat one another."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_pathint.errors import DivergenceError
from torch_pathint.numerics.links import SINGULAR, reach
from torch_pathint.numerics.matrices import dot, eye, mv, sandwich

_AGREES = 1e-6  # a share of a value that rounding to float32 could account for


class Sight(NamedTuple):
    """residual = operator x + N(0, cov) at some times. No operator stands for the identity."""

    operator: Tensor | None
    residual: Tensor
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
        return variances * (variances > SINGULAR * variances.shape[-1]), axes, scale


@torch.no_grad()
def refuse(sight: Sight, fixed: Tensor, shares: Tensor, scale: Tensor, times: Tensor) -> None:
    """Explain the first place where the sum of `shares * values / scale` is `fixed`, if any is."""
    if not fixed.any():
        return
    lead = torch.broadcast_shapes(fixed.shape, sight.residual.shape[:-1])
    place = tuple(fixed.expand(lead).nonzero()[0].tolist())
    shares, scale, residual = (v.expand(*lead, -1)[place] for v in (shares, scale, sight.residual))
    scale = torch.where(scale > 0, scale, 1)
    operator = sight.matrix.expand(*lead, -1, -1)[place]
    weights = shares * (involved := shares.abs() > _AGREES) / scale
    columns = involved.nonzero()[:, 0].tolist()
    where = f"t = {times[place[0]]:.10g} (columns {columns} of `values`)"
    left = mv(operator.mT, weights).abs() > _AGREES * mv(operator.mT.abs(), weights.abs())
    if left.any() or len(columns) == 1:
        raise DivergenceError(
            f"The exact observation at {where} fixes something that has no noise since the step "
            "before, so it may be redundant or inconsistent, and has no density. Leave it out "
            "(NaN), or give it a positive `std`"
        )
    if dot(weights, residual).abs() > _AGREES * dot(weights.abs(), residual.abs()):
        raise DivergenceError(
            f"The exact observations at {where} are inconsistent: one follows from the others, "
            "but its value disagrees with them. Correct it, or give them a larger `std`"
        )
    raise DivergenceError(
        f"The exact observations at {where} are redundant: one follows from the others, so "
        "together they have no density. Leave one out (NaN), or give it a larger `std`"
    )
