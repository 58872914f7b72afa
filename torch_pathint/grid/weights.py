"""The observations and the terminal cost as weights `(B, G)` on a mesh."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_pathint.grid.cells import SUBCELLS
from torch_pathint.grid.generator import checked
from torch_pathint.grid.mesh import Gaps, Mesh, stacked_gaps
from torch_pathint.grid.propagators import rescaled
from torch_pathint.model.model import Model
from torch_pathint.model.term import Term
from torch_pathint.numerics.scan import joined
from torch_pathint.numerics.timegrid import TimeGrid

_CHUNK_NUMBERS = 2**20
_QUICK_POINTS = 1000


def pointlike(model: Model) -> bool:
    """Whether the density is smooth at each observation, so that it can be interpolated there."""
    seen = model.likelihood
    if seen is None or seen.term or model.reach or model.dim > 1:
        return False
    first = -math.inf if model.start.cov.all() else model.t_span[0]
    return bool(seen.times.diff(prepend=seen.times.new_tensor([first])).all()) and model.full_rank


@dataclass
class Weights:
    """`end` is when the terminal cost is read. Sharp observations are widened by `blur` cells."""

    mesh: Mesh
    grid: TimeGrid
    end: Tensor
    blur: float = 0

    def __post_init__(self) -> None:
        self.model = model = self.mesh.model
        self.rows = {node: row for row, node in enumerate(self.grid.observed.tolist())}
        fine = any(term.rough or term.traits.corners for term in model.weights)
        cells = SUBCELLS[model.dim] ** model.dim if fine else 1
        self._chunk_size = max(1, _CHUNK_NUMBERS // (self.mesh.size * cells * model.batch.numel()))
        self._chunk = functools.lru_cache(1)(self._unbound)

    @functools.cached_property
    def interpolates(self) -> bool:
        """Whether some observations are narrower than a cell, and so interpolate the density."""
        seen = self.model.likelihood
        if seen is None or seen.term or self.model.dim > 1:
            return False
        return bool(seen.cov(slice(None)).min() <= self.mesh.spacing**2) and pointlike(self.model)

    @property
    def wants_points(self) -> bool:
        """Whether a finer mesh, of a size that is still quick, would resolve the observations."""
        if not self.interpolates:
            return False
        assert self.model.likelihood is not None
        (low, high), variance = self.mesh.box[0], self.model.likelihood.cov(slice(None)).min()
        return bool(variance > ((high - low) / _QUICK_POINTS) ** 2)

    def log(self, node: int) -> Tensor:
        """The log-weight `(B, G)` of a node's observation and terminal cost, up to a constant."""
        zero = torch.zeros_like(self.mesh.x[None, :, 0])
        return sum((weight.clamp(min=0).log() for weight, _ in self._at(node)), zero)

    def apply(self, node: int, values: Tensor) -> tuple[Tensor, Tensor]:
        """Multiply by the weights at a node, and rescale."""
        found = self._at(node)
        for weight, _ in found:
            values = values * weight
        values, log_scale = rescaled(values)
        return values, sum((peak for _, peak in found), log_scale)

    def inner(self) -> list[Tensor]:
        """For all nodes but the first and the last: the weights, and their log scales."""
        count, rows = len(self.rows), torch.full((self.grid.steps + 1,), -1)
        rows[self.grid.observed] = torch.arange(count)
        weights, peaks = zip(
            *map(self._likelihoods, range(0, count, self._chunk_size)), strict=True
        )
        plain = torch.ones_like(weights[0][:1]), torch.zeros_like(peaks[0][:1])
        return [joined(*weights, plain[0])[rows[1:-1]], joined(*peaks, plain[1])[rows[1:-1]]]

    def _likelihoods(self, first: int) -> tuple[Tensor, Tensor]:
        """Weights `(rows, B, G)` from one chunk of the observations, and their log scales."""
        seen = self.model.likelihood
        assert seen is not None
        rows = slice(first, first + self._chunk_size)
        times = seen.times[rows]
        if seen.exact:
            weights = self._interpolating(rows)[0]
            return weights, torch.zeros_like(weights[..., :1])

        def function(x: Tensor) -> Tensor:
            return seen(x.expand(len(times), *x.shape), rows).movedim(0, -1)

        def gaps(x: Tensor) -> Tensor:
            return stacked_gaps([seen.gaps(first + k, x) for k in range(len(times))])

        weights, peaks = self._scaled(seen.name, times, function, seen.term, gaps)
        if not self.interpolates:
            return weights, peaks
        sharp, narrow = self._interpolating(rows)
        return torch.where(narrow, sharp, weights), torch.where(narrow, 0, peaks)

    def _unbound(self, first: int) -> list[tuple[Tensor, ...]]:
        """`_likelihoods` row by row, since each index's gradient would fill a whole table."""
        return [part.unbind() for part in self._likelihoods(first)]

    def _interpolating(self, rows: slice) -> tuple[Tensor, Tensor]:
        """Weights for direct observations in one dimension, and which of those need them."""
        seen, mesh = self.model.likelihood, self.mesh
        assert seen is not None
        tables = torch.broadcast_tensors(seen.values[rows], seen.cov(rows)[..., 0], seen.seen[rows])
        y, variance, known = (
            table.expand(-1, 1, *self.model.origin.shape).reshape(-1, 1) for table in tables
        )
        masses = mesh.line(0, y, variance + (self.blur * mesh.spacing) ** 2)
        narrow = known & (variance <= mesh.spacing**2) & (y > mesh.x[0]) & (y < mesh.x[-1])
        shape = len(tables[0]), self.model.batch.numel(), -1
        return torch.where(known, masses / mesh.spacing, 1).view(shape), narrow.view(shape)

    def _scaled(
        self,
        name: str,
        times: Tensor,
        log_weights: Callable[[Tensor], Tensor],
        term: Term | None,
        gaps: Gaps,
    ) -> tuple[Tensor, Tensor]:
        weights, peak = (part.movedim(-1, 0) for part in self.mesh.weights(log_weights, term, gaps))
        for k in (~peak.isfinite()).flatten(1).any(1).nonzero()[:1, 0].tolist():
            checked(
                self.mesh,
                name,
                self.mesh.evaluate(log_weights)[..., k].clamp(min=0),
                float(times[k]),
            )
            checked(self.mesh, name, weights[k], float(times[k]))
        return weights, peak

    def _at(self, node: int) -> list[list[Tensor]]:
        found, model = [], self.model
        if node in self.rows:
            row = self.rows[node] % self._chunk_size
            found.append([part[row] for part in self._chunk(self.rows[node] - row)])
        if node == self.grid.steps and (terminal := model.terminal) is not None:
            t, end = self.end, self.grid.times[-1:]
            cost = self._scaled(
                "terminal",
                end,
                lambda x: -terminal(t, x)[..., None],
                terminal,
                lambda x: terminal.gaps(t, x)[..., None, :],
            )
            found.append([part[0] for part in cost])
        if node == self.grid.steps and (counted := self.mesh.counted) is not None:
            found.append([counted, counted.new_zeros(1, 1)])
        return found
