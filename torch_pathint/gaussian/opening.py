"""A Gaussian start in square-root form."""

from typing import NamedTuple

import torch
from torch import Tensor, distributions

from torch_pathint.gaussian.sights import Sight, refuse
from torch_pathint.model.model import Model
from torch_pathint.model.start import Start
from torch_pathint.numerics.augmented import Source, pinned
from torch_pathint.numerics.linear_chain import Split
from torch_pathint.numerics.links import SINGULAR, Observed
from torch_pathint.numerics.matrices import mv, root, scales, side_by_side, squared_up
from torch_pathint.numerics.scan import each, joined, rows

_THIN = 1e-6  # an eigenvalue of a correlation matrix, below which it keeps too few digits
_JITTER = SINGULAR**2  # enough for a coordinate that is fixed, and too little to show


class Opening(NamedTuple):
    """The first link of an `Augmented` chain, and what it leads from."""

    link: Observed
    source: Source

    def before(self, chain: Observed) -> Observed:
        """The chain with this first link in place of its own."""
        return each(joined, self.link, rows(chain, slice(1, None)))


class Carried(Start):
    """A filter's state whose covariance is too thin in some direction to be held as one matrix."""

    def __init__(self, split: Split) -> None:
        super().__init__(split.mean, None)
        self.split, self.correlated = split, split.summed().cov


def carried(law: Split) -> Start:
    """A filter's state as the next start, in float64. It stays split only if it must."""
    mean, cov = law.summed()
    scale = scales(cov) + SINGULAR / _THIN * mean.abs()  # a spread may be the mean's rounding alone
    correlation = (cov / (scale[..., None] * scale[..., None, :])).nan_to_num(0, 0, 0)
    if (torch.linalg.eigvalsh(correlation)[..., 0] < _THIN).any():
        return Carried(law)
    start = Start(mean, None)
    start.correlated = cov
    return start


def split_start(model: Model) -> Split:
    """The start, with its spread in the root. Its covariance is not formed if it can be avoided."""
    start, given = model.start, model.problem.start
    if isinstance(start, Carried):
        return start.split
    law = given() if callable(given) else given
    if isinstance(law, distributions.MultivariateNormal):
        factor = law.scale_tril.to(start.cov, copy=True)
    else:
        factor = root(start.cov, _JITTER)
    return Split(start.mean.double(), torch.zeros_like(factor), factor)


def pinned_start(law: Split, sight: Sight, x: Tensor, t: float) -> tuple[Split, Tensor]:
    """The law of the deviation from `x` given a `sight` that may be exact, and its log-density."""
    sight = sight._replace(residual=sight.residual - mv(sight.matrix, law.mean))
    _require_spread(law, sight, x, t)
    wide = side_by_side(law.root, root(law.cov, _JITTER)) if law.cov.any() else law.root
    shift, wide, log_z = pinned(wide, sight.matrix, sight.residual, root(sight.cov, _JITTER))
    wide = squared_up(wide) if wide.shape[-1] > wide.shape[-2] else wide
    return Split(law.mean + shift, torch.zeros_like(wide), wide), sight.without_gaps(log_z)


@torch.no_grad()
def _require_spread(law: Split, sight: Sight, x: Tensor, t: float) -> None:
    """Raise if neither the start nor the errors give some sum of the values any spread."""
    variances, axes, scale = sight.spread(law.cov)
    narrow = scale[..., None] * axes * variances.sqrt()[..., None, :]
    scale = scale + mv(sight.matrix.abs(), law.root.norm(dim=-1) + (x + law.mean).abs())
    both = side_by_side(sight.matrix @ law.root, narrow) / scale[..., None]
    axes, sizes, _ = torch.linalg.svd(both.nan_to_num(0, 0, 0), full_matrices=False)
    refuse(sight, sizes[..., -1] < SINGULAR, axes[..., -1], scale, torch.tensor([t], dtype=x.dtype))
