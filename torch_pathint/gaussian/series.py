"""A linear model that does not change with time, weighted by Gaussian observations alone."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_pathint.gaussian.linearisation import Linearisation
from torch_pathint.model.model import Model
from torch_pathint.numerics import links
from torch_pathint.numerics.arrays import compact
from torch_pathint.numerics.derivatives import linearise
from torch_pathint.numerics.lazy import lazy
from torch_pathint.numerics.links import Link, Scaled
from torch_pathint.numerics.matrices import diagonal, mv
from torch_pathint.numerics.scan import each, joined, rows
from torch_pathint.numerics.timegrid import TimeGrid

_BLOCK = 64  # observed numbers
_GROWTH = 1e7  # of a variance within a block, beyond which rounding would show


class Series(Linearisation):
    """Matrices are found once for each length of step, and for all batch members that share them.

    They have length 1 on the axes along which they are shared. Deviations are from the point `x`.
    """

    @staticmethod
    def suits(model: Model) -> bool:
        seen = model.likelihood
        plain = model.potential is None and model.terminal is None and not model.timed
        return model.linear and plain and bool(seen and seen.gaussian and not seen.traits.timed)

    def __init__(self, model: Model, grid: TimeGrid, euler: bool) -> None:
        super().__init__(model, grid, euler)
        seen, lengths = model.likelihood, self.times[:, 2]
        assert seen is not None
        rounded = (lengths.log() * 1e9).round()
        kinds, kind = rounded.unique_consecutive(return_inverse=True)
        kinds, merged = kinds.unique(return_inverse=True)
        self.kind = pad(merged[kind] + 1, (1, 0))  # of the link to each node
        sums = self.times.new_zeros(len(kinds), 3).index_add_(0, self.kind[1:] - 1, self.times)
        self.times = sums / self.kind.bincount()[1:, None]
        first = model.origin.double().reshape(-1, model.dim)[0]
        self.x = first.view(1, 1, *[1] * len(model.batch), -1)
        try:
            self._expand()
        except RuntimeError:  # a batched parameter has widened a result beyond the shape of x
            self.x = self.x.expand(1, 1, *model.origin.shape)
            self._expand()
        self.cov, self.seen = seen.cov(slice(None)), compact(seen.seen)
        self.direct = seen.term is None and seen.complete

    def _expand(self) -> None:
        seen, x = self.model.likelihood, self.x
        assert seen is not None
        self.start = self._start(x)
        self.steps = self._move(slice(None), x.expand(len(self.times), *x.shape[1:]))[0]
        level, self.operator = linearise(lambda x: seen.expected(x, slice(1)), x)
        self._check(seen.name, seen.clock, x, level, self.operator)
        self.residuals = seen.values - level

    @lazy
    def whole(self) -> Scaled:
        return self.links(slice(None))

    def links(self, nodes: slice) -> Scaled:
        """The links to some nodes, and their log constants."""
        kind = self.kind[nodes]
        link = rows(each(joined, self.start, self.steps), kind)
        first, stop, _ = nodes.indices(len(self.kind))
        which = self._rows(first, stop)
        places = (self.grid.observed[which] - first).to(kind.device)
        seen, cov = (part[which] if len(part) > 1 else part for part in (self.seen, self.cov))
        residuals = self.residuals[which] * seen
        operator = None if self.direct else self.operator * seen[..., None]
        weighed, gain = links.observe(rows(link, places), operator, residuals, cov)
        gain = gain + (~seen).sum(-1).double() * math.log(2 * math.pi) / 2

        def merged(old: Tensor, new: Tensor) -> Tensor:
            shape = torch.broadcast_shapes(old.shape[1:], new.shape[1:])
            return old.expand(-1, *shape).index_copy(0, places, new.expand(-1, *shape))

        return each(merged, link, weighed), merged(torch.zeros_like(link.offset[..., 0]), gain)

    def log_z(self) -> tuple[Tensor, Tensor]:
        """log Z `(1, *batch)`, and the size of the terms that were summed to give it."""
        count, end = len(self.residuals), int(self.grid.observed[-1]) + 1
        first = end - count  # of the nodes that are all observed, alike, after equal steps
        first += int(first == 0 or self.kind[first] != self.kind[end - 1])
        regular = int(self.grid.observed[0]) == end - count and len(self.cov) == len(self.seen) == 1
        if regular and end - first > 8 and (self.kind[first:end] == self.kind[end - 1]).all():
            step = rows(self.steps, self.kind[end - 1 : end] - 1)
            blocks = _blocks(step, self.operator, self.cov, self.residuals[first - end :])
            parts = [self.links(slice(first)), *blocks]
        else:
            parts = [self.whole if end == len(self.kind) else self.links(slice(end))]
        size = functools.reduce(torch.add, (logs.detach().abs().sum(0) for _, logs in parts))
        whole = links.reduce(*parts[0])
        for part in parts[1:]:
            whole = links.join(whole, links.reduce(*part))
        return whole[1][0], size


class _Block(NamedTuple):
    """Some steps' observations and then their last state are N(matrix x + offset, cov)."""

    matrix: Tensor
    offset: Tensor
    cov: Tensor

    def then(self, later: "_Block") -> "_Block":
        d, size = self.matrix.shape[-1], later.cov.shape[-1]
        seen = self.cov.shape[-1] - d
        identity = torch.eye(seen, seen + d, dtype=self.cov.dtype, device=self.cov.device)
        carry = pad(identity, (0, 0, 0, size)) + pad(later.matrix, (seen, 0, seen, 0))
        return _Block(
            carry @ self.matrix,
            carry @ self.offset + pad(later.offset, (0, 0, seen, 0)),
            carry @ self.cov @ carry.mT + pad(later.cov, (seen, 0, seen, 0)),
        )

    def given(self, values: Tensor) -> Scaled:
        """The links across the block, for any number of sets of its observations."""
        n = values.shape[-1]
        factor = torch.linalg.cholesky_ex(self.cov[..., :n, :n]).L
        whiten = torch.linalg.solve_triangular(factor, torch.eye(n).to(factor), upper=False)
        seen, gain = whiten @ self.matrix[..., :n, :], self.cov[..., n:, :n] @ whiten.mT
        z = mv(whiten, values) - mv(whiten, self.offset[..., :n, 0])
        link = Link(
            self.matrix[..., n:, :] - gain @ seen,
            self.offset[..., n:, 0] + mv(gain, z),
            self.cov[..., n:, n:] - gain @ gain.mT,
            mv(seen.mT, z),
            seen.mT @ seen,
        )
        log_peak = -diagonal(factor).log().sum(-1) - n * math.log(2 * math.pi) / 2
        return link, log_peak - torch.linalg.vecdot(z, z) / 2


def _blocks(step: Link, operator: Tensor, cov: Tensor, values: Tensor) -> list[Scaled]:
    """Equal steps, each observed, as a few long ones: most of one size, and one for the rest."""
    (p, d), count = operator.shape[-2:], len(values)
    both = torch.cat([operator, torch.eye(d).to(operator).expand(*operator.shape[:-2], d, d)], -2)
    noise = both @ step.noise @ both.mT + pad(cov, (0, d, 0, d))
    powers = [_Block(both @ step.transition, both @ step.offset[..., None], noise)]
    while 2 ** len(powers) <= min(count, _BLOCK // p):
        doubled = powers[-1].then(powers[-1])
        if (diagonal(doubled.cov)[..., -d - p : -d] > _GROWTH * diagonal(noise)[..., :p]).any():
            break
        powers.append(doubled)
    size = 2 ** (len(powers) - 1)
    rest = count % size
    groups = [(powers[-1], values[: count - rest].unflatten(0, (-1, size)))]
    if pieces := [block for bit, block in enumerate(powers) if rest >> bit & 1]:
        groups.append((functools.reduce(_Block.then, pieces), values[None, count - rest :]))
    return [block.given(part.movedim(1, -2).flatten(-2)) for block, part in groups]
