"""The backward and forward Kolmogorov equations, with jumps at the observations."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torch_pathint.chain import step_times
from torch_pathint.errors import UnsupportedProblemError
from torch_pathint.grid.generator import Generator, coefficients, generators
from torch_pathint.grid.mesh import Mesh
from torch_pathint.grid.propagators import (
    CALL,
    DENSE_NUMBERS,
    KERNEL_NUMBERS,
    EulerKernel,
    Passing,
    Propagator,
    Squaring,
    Stepping,
)
from torch_pathint.grid.weights import Weights
from torch_pathint.numerics.matrices import log_det
from torch_pathint.numerics.timegrid import TimeGrid
from torch_pathint.reporting.progress import progress_bar

_BLOCK_POINTS = 2**15  # mesh points x steps, for which functions of time are evaluated at once
_KEPT_NUMBERS = 2**27


class Sweeps:
    """Both equations on one mesh and one time grid, with results at the nodes of `times`.

    `future` is Pardoux's function: the weight still to come from each point, after any observation
    at that time. `past` is the Kushner-Stratonovich filter. Their product is the smoother.
    """

    def __init__(self, mesh: Mesh, grid: TimeGrid, times: Tensor, euler: bool) -> None:
        self.mesh, self.model, self.grid, self.euler = mesh, mesh.model, grid, euler
        self.times, self.nodes = times, grid.nodes(times).tolist()
        self.lengths, self.clock = grid.lengths.tolist(), step_times(self.model, grid, euler)
        self.timed, self.label = self.model.timed, f"{mesh.size} points"
        block = _BLOCK_POINTS // (mesh.size * self.model.batch.numel())
        self._block_size = max(1, block) if self.timed else 1
        self._block = functools.lru_cache(1)(self._dynamics)
        self._cached: tuple[object, Propagator] | None = None
        self.weights = Weights(mesh, grid, self.clock[-1, 1])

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
                propagator = EulerKernel(self.mesh, self.clock[key[0], 0], self.lengths[k], *local)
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
        b, nu, potential = coefficients(self.mesh, times, chain=True)
        if not log_det(nu).isfinite().all():
            raise UnsupportedProblemError(
                "`Grid` needs noise on every coordinate of a discrete chain. Use `Particles()`"
            )
        return list(zip(b, nu, potential, strict=True))

    @property
    def overlap(self) -> float:
        """The least that `past` and `future` have in common at any time."""
        return float((self.past * self.future).abs().sum(-1).min())

    def carry(self, masses: Tensor, first: int, last: int) -> Tensor:
        """Masses `(..., B, G)` just after node `first`, moved to just after `last`, up to scale."""
        for k in range(first, last):
            if self.lengths[k]:
                masses = self._propagator(k)(masses, self.lengths[k], True)[0]
            masses = self.weights.apply(k + 1, masses)[0]
        return masses

    def final(self) -> tuple[Tensor, Tensor]:
        """`future` at the last node, and its log scale."""
        return torch.ones_like(self.mesh.x[None, :, 0]), self.mesh.x.new_zeros(1, 1)

    def pull(
        self, node: int, values: Tensor, log_scale: Tensor, length: float | None = None
    ) -> tuple[Tensor, Tensor]:
        """`future`, moved from a node through its weights and the step into it, or part of that."""
        values, gain = self.weights.apply(node, values)
        if node and (length := length or self.lengths[node - 1]):
            values, step_gain = self._propagator(node - 1)(values, length, False)
            gain = gain + step_gain
        return values, log_scale + gain

    def backward(self, progress: bool | None, blur: float = 0) -> "Sweeps":
        """Compute `log_z` `(B,)`, and `future` and `log_scales`, each `(K, B, ...)`."""
        self.weights = replace(self.weights, blur=blur)
        self.future, self.log_scales = self._futures(progress)
        values, log_scale = self.pull(0, self.future[0], self.log_scales[0])
        self.future, self.log_scales = self.future[1:], self.log_scales[1:]
        self.start = self.mesh.start(blur)
        self.log_z = (self.start * values).sum(-1).log() + log_scale[:, 0]
        return self

    def run(self, progress: bool | None, blur: float = 0) -> "Sweeps":
        """`backward`, and then `past` too."""
        first = self.weights.apply(0, self.backward(progress, blur).start)[0]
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
