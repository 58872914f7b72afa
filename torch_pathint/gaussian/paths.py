"""Moments and draws of a mixture of Gaussian path laws, extrapolated over grids."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_pathint.marginals import Marginals, Paths
from torch_pathint.model.model import Model
from torch_pathint.model.term import Term
from torch_pathint.numerics import noise
from torch_pathint.numerics.augmented import Augmented
from torch_pathint.numerics.crossings import transport
from torch_pathint.numerics.extrapolation import extrapolate
from torch_pathint.numerics.linear_chain import LinearChain, Split
from torch_pathint.numerics.matrices import dot, mv, root, side_by_side, squared_up
from torch_pathint.numerics.quadrature import dense_rule, normal_rule
from torch_pathint.numerics.timegrid import TimeGrid

_CHUNK_NUMBERS = 2**22


class Level(NamedTuple):
    """On one grid: a reference path, and the chain of deviations from it."""

    grid: TimeGrid
    x: Tensor
    chain: LinearChain


class Mixture(Marginals):
    """The filter of a mixture with `weights` `(n, *batch)`; `Smoother` overrides the moments."""

    def __init__(
        self, model: Model, times: Tensor, levels: Sequence[Level], order: int, weights: Tensor
    ) -> None:
        super().__init__(model)
        self._times, self._levels, self._order, self._weights = times, levels, order, weights

    def _limit(self, value: Callable[[Level], Tensor]) -> Tensor:
        found = [value(one)[one.grid.nodes(self._times)] for one in self._levels]
        return extrapolate(found, self._order)

    @cached_property
    def _centres(self) -> Tensor:
        return self._limit(lambda level: level.x + level.chain.filtered.mean)

    @cached_property
    def _spreads(self) -> Tensor:
        return self._limit(lambda level: level.chain.filtered.cov)

    @staticmethod
    def _split(chain: Any) -> Split:
        return chain.split

    def split(self) -> Split:
        """Each component's law in float64, with any wide part kept apart."""
        if not all(isinstance(level.chain, Augmented) for level in self._levels):
            return Split(self._centres, self._spreads, torch.zeros_like(self._spreads))
        cov = self._limit(lambda level: self._split(level.chain).cov)
        return Split(self._centres, cov, self._limit(lambda level: self._split(level.chain).root))

    @cached_property
    def _roots(self) -> Tensor:
        """Of `_spreads`, with the narrow directions that they cannot hold."""
        _, cov, wide = self.split()
        return squared_up(side_by_side(wide, root(cov))) if wide.any() else root(cov)

    def _recorded(self, x: Tensor) -> Tensor:
        """The recorded values, with one last axis, of states `(K, n, *batch, d)`."""
        if self.model.record is None:
            return x if self.model.bounds is None else self.model.confine(x.to(self.model.dtype))
        return self.model.record.along(self._times.to(x.device), x).reshape(*x.shape[:-1], -1)

    def _points(self) -> tuple[Tensor, Tensor]:
        """The components' centres, or a recorded function's values at quadrature points."""
        if self.model.record is None:
            return self._centres, self._weights[..., None]
        rule = normal_rule if self.model.record.traits.degree <= 2 else dense_rule
        z, weights = (value.to(self._centres) for value in rule(self.model.dim))
        z = z.view(len(z), *[1] * self._weights.ndim, -1)
        x = self._centres[:, None] + mv(self._roots[:, None], z)
        weights = weights.view(z.shape[:-1]) * self._weights
        record = self.model.record
        if torch.is_grad_enabled() and record.traits.located and record.discontinuous:
            pairs = [self._across(record, k, x[k], z.expand_as(x[k])) for k in range(len(x))]
            x, scores = map(torch.stack, zip(*pairs, strict=True))
            weights = weights * (1 + scores)
        axis = -self._weights.ndim
        return self._recorded(x.flatten(1, 2)), weights.flatten(axis - 1, axis)[..., None]

    def _across(self, record: Term, k: int, x: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        """The kth time's points, whose gradient keeps them on their side of a jump; their score."""
        t, roots = self._times[k].to(x.device), self._roots[k]

        def gaps(own: Tensor) -> tuple[Tensor, Tensor]:
            found = record.gaps(t, x + mv(roots, own - z))
            return found, torch.ones_like(found, dtype=torch.bool)

        shift, divergence = transport(gaps, x, z, 1, noise.generator(0, x.device))
        return x + mv(roots.detach(), shift), divergence - dot(z, shift)

    def _mean(self) -> Tensor:
        points, weights = self._points()
        return (weights * points).sum(1)

    def _cov(self) -> Tensor:
        points, weights = self._points()
        y = points - (weights * points).sum(1, keepdim=True)
        between = torch.einsum("kn...i,kn...j->k...ij", weights * y, y)
        if self.model.record is not None:
            return between
        return between + (weights[..., None] * self._spreads).sum(1)


class Smoother(Mixture, Paths):
    """The same mixture, given all weights."""

    @cached_property
    def _centres(self) -> Tensor:
        return self._limit(lambda level: level.x + level.chain.mean)

    @cached_property
    def _spreads(self) -> Tensor:
        return self._limit(lambda level: level.chain.cov)

    @staticmethod
    def _split(chain: Any) -> Split:
        return chain.smoothed_split

    def _sample(self, n: int, generator: torch.Generator) -> Tensor:
        (grid, _, chain), draws = self._levels[-1], []
        chunk = max(1, _CHUNK_NUMBERS // chain.links.noise.numel())
        for done in range(0, n, chunk):
            size = min(chunk, n - done)
            paths = (
                self._centres[:, None]
                + chain.fluctuations(size, generator)[grid.nodes(self._times)]
            )
            race = paths.new_empty(size, *self._weights.shape).exponential_(generator=generator)
            winner = (self._weights / race).argmax(1, keepdim=True)
            draws.append(paths.take_along_dim(winner[None, ..., None], 2)[:, :, 0])
        return self._recorded(torch.cat(draws, 1))
