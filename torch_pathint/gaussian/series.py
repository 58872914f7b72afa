"""A linear model that does not change with time, weighted by Gaussian observations alone."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_pathint.gaussian.linearisation import Linearisation
from torch_pathint.gaussian.sights import Sight
from torch_pathint.model.model import Model
from torch_pathint.numerics.arrays import compact
from torch_pathint.numerics.links import Link, Observed
from torch_pathint.numerics.matrices import diagonal, dot, mv, scales, whitener
from torch_pathint.numerics.scan import each, joined, rows
from torch_pathint.numerics.timegrid import TimeGrid

_GROWTH = 1e4  # of a variance within a block, beyond which rounding would show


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
        self.complete, self.direct = seen.complete, seen.term is None and seen.complete

    def _expand(self) -> None:
        seen, x = self.model.likelihood, self.x
        assert seen is not None
        self.start = self._start(x)
        self.steps = self._move(slice(None), x.expand(len(self.times), *x.shape[1:]))[0]
        level, self.operator = self._linearise(lambda x: seen.expected(x, slice(1)), x)
        self._check(seen.name, seen.clock, x, level, self.operator)
        self.values, self.residuals = seen.values, seen.values - level

    def _sight(self, x: Tensor, which: slice) -> Sight:
        seen, cov = (part[which] if len(part) > 1 else part for part in (self.seen, self.cov))
        residual, values = self.residuals[which], self.values[which]
        if self.complete:
            return Sight(None if self.direct else self.operator, residual, values, cov, None)
        return Sight(self.operator * seen[..., None], residual * seen, values, cov, seen)

    def links(self, stop: int | None = None) -> Observed:
        """The links to the first nodes, or to all."""
        link = rows(each(joined, self.start, self.steps), kind := self.kind[:stop])
        x = self.x.expand(len(kind), *self.x.shape[1:])
        return self._observed((link, x.new_zeros(())), x, 0)

    def parts(self, size: int) -> list[Observed]:
        """The first link, and the others up to the last observation in a few parts.

        Equal links go in blocks of `size` observed numbers.
        """
        count, end = len(self.residuals), int(self.grid.observed[-1]) + 1
        first = end - count  # of the nodes that are all observed, alike, after equal steps
        first += int(first == 0 or self.kind[first] != self.kind[end - 1])
        regular = int(self.grid.observed[0]) == end - count and len(self.cov) == len(self.seen) == 1
        blocks = []
        if regular and end - first > 8 and (self.kind[first:end] == self.kind[end - 1]).all():
            step = rows(self.steps, self.kind[end - 1 : end] - 1)
            blocks = _blocks(step, self.operator, self.cov, self.residuals[first - end :], size)
        head = self.links(first if blocks else max(end, 2))
        parts = [rows(head, slice(1)), rows(head, slice(1, None)), *blocks]
        return [part for part in parts if len(part.values)]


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

    def given(self, values: Tensor) -> Observed:
        """The links across the block, for any number of sets of its observations."""
        n = values.shape[-1]
        whiten = whitener(self.cov[..., :n, :n])
        seen, gain = whiten @ self.matrix[..., :n, :], self.cov[..., n:, :n] @ whiten.mT
        z = mv(whiten, values) - mv(whiten, self.offset[..., :n, 0])
        noise = self.cov[..., n:, n:] - gain @ gain.mT
        link = Link(
            self.matrix[..., n:, :] - gain @ seen,
            self.offset[..., n:, 0] + mv(gain, z),
            noise,
            torch.zeros_like(noise[..., 0]),
            torch.zeros_like(noise),
        )
        sizes = diagonal(whiten.detach()) * scales(self.cov)[..., :n]
        return Observed.whitened(link, whiten, seen, z, dot(sizes, sizes))


def _blocks(step: Link, operator: Tensor, cov: Tensor, values: Tensor, most: int) -> list[Observed]:
    """Equal steps, each observed, as a few long ones: most of one size, and one for the rest."""
    (p, d), count = operator.shape[-2:], len(values)
    both = torch.cat([operator, torch.eye(d).to(operator).expand(*operator.shape[:-2], d, d)], -2)
    noise = both @ step.noise @ both.mT + pad(cov, (0, d, 0, d))
    powers = [_Block(both @ step.transition, both @ step.offset[..., None], noise)]
    while 2 ** len(powers) <= min(count, most // p):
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
