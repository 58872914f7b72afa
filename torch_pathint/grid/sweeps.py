"""The backward and forward Kolmogorov equations, with jumps at the observations."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_pathint.chain import step_times
from torch_pathint.errors import UnsupportedProblemError
from torch_pathint.grid.generator import Generator, checked, coefficients, generators
from torch_pathint.grid.mesh import SUBCELLS, Mesh
from torch_pathint.grid.propagators import (
    CALL,
    DENSE_NUMBERS,
    KERNEL_NUMBERS,
    EulerKernel,
    Passing,
    Propagator,
    Squaring,
    Stepping,
    rescaled,
)
from torch_pathint.model.model import Model
from torch_pathint.numerics.matrices import log_det
from torch_pathint.numerics.timegrid import TimeGrid
from torch_pathint.reporting.progress import progress_bar

_ROW_NUMBERS = 2**20  # likelihoods are evaluated in chunks of this size
_KEPT_NUMBERS = 2**27


def pointlike(model: Model) -> bool:
    """Whether the density is smooth at each observation, so that it can be interpolated there."""
    seen = model.likelihood
    if seen is None or seen.term or model.reach or model.dim > 1:
        return False
    first = -math.inf if model.start.cov.all() else model.t_span[0]
    return bool(seen.times.diff(prepend=seen.times.new_tensor([first])).all()) and model.full_rank


class Sweeps:
    """Both equations on one mesh and one time grid, with results at the nodes of `times`.

    `future` is Pardoux's function: the weight still to come from each point, after any observation
    at that time. `past` is the Kushner-Stratonovich filter. Their product is the smoother.
    """

    def __init__(self, mesh: Mesh, grid: TimeGrid, times: Tensor, euler: bool) -> None:
        self.mesh, self.model, self.grid, self.euler = mesh, mesh.model, grid, euler
        self.times, self.nodes = times, grid.nodes(times).tolist()
        self.lengths, self.clock = grid.lengths.tolist(), step_times(self.model, grid, euler)
        self.rows = {node: row for row, node in enumerate(grid.observed.tolist())}
        self.timed, self.label = self.model.timed, f"{mesh.size} points"
        cells = SUBCELLS[self.model.dim] ** self.model.dim if self.model.weight_jumps else 1
        self._chunk_size = max(1, _ROW_NUMBERS // (mesh.size * cells * self.model.batch.numel()))
        block = _ROW_NUMBERS // (32 * mesh.size * self.model.batch.numel())
        self._block_size = max(1, block) if self.timed else 1
        self._block = functools.lru_cache(1)(self._dynamics)
        self._cached: tuple[object, Propagator] | None = None
        self._chunk, self.blur = functools.lru_cache(1)(self._rows), 0.0

    def work(self) -> float:
        """About the multiplications in one sweep; infinite if it would not fit in memory."""
        size, members, steps = self.mesh.size, self.model.batch.numel(), self.grid.steps
        if len(self.nodes) * members * size > _KEPT_NUMBERS:
            return math.inf
        if self.euler:
            fits = size**2 * self.model.dim * members <= KERNEL_NUMBERS or size <= 256
            builds = 50 * (steps if self.timed else 1)
            return (steps + builds) * members * size**2 if fits else math.inf
        generator = generators(self.mesh, self.clock[:1])[0]
        if self._dense(generator) and not self.timed:
            return steps * (members * size**2 / 8 + 10 * CALL) + len(generator.weights) * size**3
        stages = 4 * (steps + self.model.span * generator.rate / 2.5)
        return stages * (members * generator.neighbours.numel() * 2 + 2 * CALL)

    def _dense(self, generator: Generator) -> bool:
        return len(generator.weights) * self.mesh.size**2 <= DENSE_NUMBERS and self.model.dim == 1

    @functools.cached_property
    def interpolates(self) -> bool:
        """Whether some observations are narrower than a cell, and so interpolate the density."""
        seen = self.model.likelihood
        if seen is None or seen.term or self.model.dim > 1:
            return False
        return bool(seen.cov(slice(None)).min() <= self.mesh.spacing**2) and pointlike(self.model)

    @functools.cached_property
    def _usual(self) -> float:
        """A common length of step; the shorter of two, since a little more is cheap to add."""
        lengths = sorted(filter(None, self.lengths))
        middle = lengths[len(lengths) // 2]
        return next(length for length in lengths if length > 0.99 * middle)

    def _propagator(self, k: int) -> Propagator:
        key = (k if self.timed else 0, f"{self.lengths[k]:.9g}" if self.euler else None)
        if self._cached is None or self._cached[0] != key:
            propagator: Propagator
            row = key[0] % self._block_size
            local = self._block(key[0] - row)[row]
            if self.euler:
                propagator = EulerKernel(self.mesh, self.lengths[k], *local)
            elif not self._dense(local):
                propagator = Stepping(local)
            else:
                propagator = Passing(local) if self.timed else Squaring(local, self._usual)
            self._cached = key, propagator
        return self._cached[1]

    def _dynamics(self, first: int) -> list[Any]:
        """For one block of steps: the generators, or for a chain each step's b, nu and V."""
        times = self.clock[first : first + self._block_size]
        if not self.euler:
            return generators(self.mesh, times)
        b, nu, potential = coefficients(self.mesh, times)
        if not log_det(nu).isfinite().all():
            raise UnsupportedProblemError(
                "`Grid` needs noise on every coordinate of a discrete chain. Use `Particles()`"
            )
        return list(zip(b, nu, potential, strict=True))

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

        log_weights = self.mesh.log_weight(function, seen.traits.jumps)
        weights, peaks = self._weights(seen.name, log_weights, times)
        if not self.interpolates:
            return weights, peaks
        sharp, narrow = self._interpolating(rows)
        return torch.where(narrow, sharp, weights), torch.where(narrow, 0, peaks)

    def _rows(self, first: int) -> list[tuple[Tensor, ...]]:
        """The same, unbound, since each index's gradient would fill a whole table."""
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

    def _weights(self, name: str, log_weights: Tensor, times: Tensor) -> tuple[Tensor, Tensor]:
        log_weights = log_weights.movedim(-1, 0).clamp(min=-1e100)
        peak = log_weights.detach().amax(-1, keepdim=True)
        for k in (~peak.isfinite()).flatten(1).any(1).nonzero()[:1, 0].tolist():
            checked(self.mesh, name, log_weights[k], float(times[k]))
        return (log_weights - peak).exp() * (peak > -1e99), peak

    def _weights_at(self, node: int) -> list[list[Tensor]]:
        found, model = [], self.model
        if node in self.rows:
            row = self.rows[node] % self._chunk_size
            found.append([part[row] for part in self._chunk(self.rows[node] - row)])
        if node == self.grid.steps and (terminal := model.terminal) is not None:
            t = self.clock[-1, 1]
            cost = self.mesh.log_weight(lambda x: -terminal(t, x)[..., None], terminal.traits.jumps)
            found.append(
                [part[0] for part in self._weights("terminal", cost, self.grid.times[-1:])]
            )
        if node == self.grid.steps and (counted := self.mesh.counted) is not None:
            found.append([counted, counted.new_zeros(1, 1)])
        return found

    def log_weight(self, node: int) -> Tensor:
        """The log-weight `(B, G)` of a node's observation and terminal cost, up to a constant."""
        zero = torch.zeros_like(self.mesh.x[None, :, 0])
        return sum((weight.clamp(min=0).log() for weight, _ in self._weights_at(node)), zero)

    def _weigh(self, node: int, values: Tensor) -> tuple[Tensor, Tensor]:
        """Multiply by the weights at a node, and rescale."""
        found = self._weights_at(node)
        for weight, _ in found:
            values = values * weight
        values, log_scale = rescaled(values)
        return values, sum((peak for _, peak in found), log_scale)

    @property
    def overlap(self) -> float:
        """The least that `past` and `future` have in common at any time."""
        return float((self.past * self.future).abs().sum(-1).min())

    def carry(self, masses: Tensor, first: int, last: int) -> Tensor:
        """Masses `(..., B, G)` just after node `first`, moved to just after `last`, up to scale."""
        for k in range(first, last):
            if self.lengths[k]:
                masses = self._propagator(k)(masses, self.lengths[k], True)[0]
            masses = self._weigh(k + 1, masses)[0]
        return masses

    def final(self) -> tuple[Tensor, Tensor]:
        """`future` at the last node, and its log scale."""
        return torch.ones_like(self.mesh.x[None, :, 0]), self.mesh.x.new_zeros(1, 1)

    def pull(
        self, node: int, values: Tensor, log_scale: Tensor, length: float | None = None
    ) -> tuple[Tensor, Tensor]:
        """`future`, moved from a node through its weights and the step into it, or part of that."""
        values, gain = self._weigh(node, values)
        if node and (length := length or self.lengths[node - 1]):
            values, step_gain = self._propagator(node - 1)(values, length, False)
            gain = gain + step_gain
        return values, log_scale + gain

    def backward(self, progress: bool | None, blur: float = 0) -> "Sweeps":
        """Compute `log_z` `(B,)`, and `future` and `log_scales`, each `(K, B, ...)`."""
        self.blur = blur
        self._chunk.cache_clear()
        self.future, self.log_scales = self._futures(progress)
        values, log_scale = self.pull(0, self.future[0], self.log_scales[0])
        self.future, self.log_scales = self.future[1:], self.log_scales[1:]
        self.start = self.mesh.start(blur)
        self.log_z = (self.start * values).sum(-1).log() + log_scale[:, 0]
        return self

    def run(self, progress: bool | None, blur: float = 0) -> "Sweeps":
        """`backward`, and then `past` too."""
        first = self._weigh(0, self.backward(progress, blur).start)[0]
        self.past = self._pasts(first, progress)
        return self

    def _futures(self, progress: bool | None) -> tuple[Tensor, ...]:
        """`future` and `log_scales` at node 0, and then at the `nodes`."""
        state, wanted = self.final(), {0, *self.nodes}
        kept = {self.grid.steps: state}
        for node in progress_bar(range(self.grid.steps, 0, -1), self.label, progress):
            state = self.pull(node, *state)
            if node - 1 in wanted:
                kept[node - 1] = state
        return tuple(map(_stacked, zip(*(kept[node] for node in (0, *self.nodes)), strict=True)))

    def _pasts(self, first: Tensor, progress: bool | None) -> Tensor:
        past, legs = [first], list(itertools.pairwise([0, *self.nodes]))
        for ends in progress_bar(legs, self.label, progress):
            past.append(self.carry(past[-1], *ends))
        return _stacked(past[1:])


def _stacked(rows: Sequence[Tensor]) -> Tensor:
    return torch.stack(torch.broadcast_tensors(*rows))
