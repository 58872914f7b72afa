"""The backward and forward Kolmogorov equations, with jumps at the observations."""

import functools
import itertools
import math

import torch
from torch import Tensor

from torch_pathint.chain import step_times
from torch_pathint.grid.generator import Generator, checked
from torch_pathint.grid.mesh import SUBCELLS, Mesh
from torch_pathint.grid.propagators import (
    DENSE_NUMBERS,
    KERNEL_NUMBERS,
    EulerKernel,
    Propagator,
    Squaring,
    Stepping,
    rescaled,
)
from torch_pathint.numerics.timegrid import TimeGrid
from torch_pathint.reporting.progress import progress_bar

_ROW_NUMBERS = 2**20  # likelihoods are evaluated in chunks of this size
_KEPT_NUMBERS = 2**27
_CALL = 20_000  # the overhead of a tensor operation, in multiplications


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
        self._cached: tuple[object, Propagator] | None = None
        self._chunk, self.blur = functools.lru_cache(1)(self._likelihoods), 0.0

    def work(self) -> float:
        """About the multiplications in one sweep; infinite if it would not fit in memory."""
        size, members, steps = self.mesh.size, self.model.batch.numel(), self.grid.steps
        if len(self.nodes) * members * size > _KEPT_NUMBERS:
            return math.inf
        if self.euler:
            fits = size**2 * self.model.dim * members <= KERNEL_NUMBERS or size <= 256
            builds = 50 * (steps if self.timed else 1)
            return (steps + builds) * members * size**2 if fits else math.inf
        generator = Generator(self.mesh, self.clock[0])
        if self._dense(generator):
            return steps * (members * size**2 / 8 + 10 * _CALL) + len(generator.weights) * size**3
        stages = 4 * (steps + self.model.span * generator.rate / 2.5)
        return stages * (members * generator.neighbours.numel() * 2 + 2 * _CALL)

    def _dense(self, generator: Generator) -> bool:
        return (
            not self.timed
            and len(generator.weights) * self.mesh.size**2 <= DENSE_NUMBERS
            and self.model.dim == 1
        )

    def _propagator(self, k: int) -> Propagator:
        key = (k if self.timed else 0, f"{self.lengths[k]:.9g}" if self.euler else None)
        if self._cached is None or self._cached[0] != key:
            propagator: Propagator
            if self.euler:
                propagator = EulerKernel(self.mesh, self.clock[k])
            elif self._dense(generator := Generator(self.mesh, self.clock[k])):
                propagator = Squaring(
                    generator, float(self.grid.lengths[self.grid.lengths > 0].median())
                )
            else:
                propagator = Stepping(generator)
            self._cached = key, propagator
        return self._cached[1]

    def _likelihoods(self, first: int, count: int) -> list[tuple[Tensor, ...]]:
        """Weights `(B, G)` from some rows of the observations, and their log scales."""
        seen = self.model.likelihood
        assert seen is not None
        rows = slice(first, first + count)
        times = seen.times[rows]
        if seen.exact:
            return [part.unbind() for part in self._pinned(rows)]

        def function(x: Tensor) -> Tensor:
            return seen(x.expand(len(times), *x.shape), rows).movedim(0, -1)

        found = self._weights(seen.name, self.mesh.log_weight(function, seen.traits.jumps), times)
        return [part.unbind() for part in found]  # each index's gradient would fill a whole table

    def _pinned(self, rows: slice) -> tuple[Tensor, Tensor]:
        """The same for direct observations in one dimension, some of which are exact."""
        seen, mesh = self.model.likelihood, self.mesh
        assert seen is not None
        tables = torch.broadcast_tensors(seen.values[rows], seen.cov(rows)[..., 0], seen.seen[rows])
        y, variance, known = (
            table.expand(-1, 1, *self.model.origin.shape).reshape(-1, 1) for table in tables
        )
        masses = mesh.line(0, y, variance + (self.blur * mesh.spacing) ** 2)
        weights = torch.where(known, masses / mesh.spacing, 1).view(len(tables[0]), -1, mesh.size)
        return weights, torch.zeros_like(weights[..., :1])

    def _weights(self, name: str, log_weights: Tensor, times: Tensor) -> tuple[Tensor, Tensor]:
        log_weights = log_weights.movedim(-1, 0).clamp(min=-1e100)
        peak = log_weights.detach().amax(-1, keepdim=True)
        for k in (~peak.isfinite()).flatten(1).any(1).nonzero()[:1, 0].tolist():
            checked(self.mesh, name, log_weights[k], float(times[k]))
        return (log_weights - peak).exp() * (peak > -1e99), peak

    def _weights_at(self, node: int) -> list[list[Tensor]]:
        found, model = [], self.model
        if node in self.rows:
            cells = SUBCELLS[model.dim] ** model.dim if model.weight_jumps else 1
            count = max(1, _ROW_NUMBERS // (self.mesh.size * cells * model.batch.numel()))
            chunk, row = divmod(self.rows[node], count)
            found.append([part[row] for part in self._chunk(chunk * count, count)])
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
        return sum((weight.log() for weight, _ in self._weights_at(node)), zero)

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
        kept: dict[int, tuple[Tensor, Tensor]] = {}
        self.blur = blur
        self._chunk.cache_clear()
        values, log_scale = self.final()
        wanted = set(self.nodes)
        for node in progress_bar(range(self.grid.steps, -1, -1), self.label, progress):
            if node in wanted:
                kept[node] = values, log_scale
            values, log_scale = self.pull(node, values, log_scale)
        self.start = self.mesh.start(blur)
        self.log_z = (self.start * values).sum(-1).log() + log_scale[:, 0]
        parts = zip(*(kept.pop(node) for node in self.nodes), strict=True)
        self.future, self.log_scales = (torch.stack(torch.broadcast_tensors(*p)) for p in parts)
        return self

    def run(self, progress: bool | None, blur: float = 0) -> "Sweeps":
        """`backward`, and then `past` too."""
        past = [self._weigh(0, self.backward(progress, blur).start)[0]]
        legs = list(itertools.pairwise([0, *self.nodes]))
        for first, last in progress_bar(legs, self.label, progress):
            past.append(self.carry(past[-1], first, last))
        self.past = torch.stack(torch.broadcast_tensors(*past[1:]))
        return self
