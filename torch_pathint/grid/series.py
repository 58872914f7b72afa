"""Sweeps over a long series, which forgets its ends and so can be cut into segments."""

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d

from torch_pathint.grid.mesh import Mesh
from torch_pathint.grid.propagators import EulerKernel, Squaring
from torch_pathint.grid.sweeps import Sweeps
from torch_pathint.numerics.scan import joined
from torch_pathint.numerics.segments import in_segments
from torch_pathint.numerics.timegrid import TimeGrid

_OBSERVATIONS = 128  # from which segments pay
_MEMBERS = 16  # up to which a step is bound by overhead
_NUMBERS = 2**26
_AGREEMENT = 1e-10


def sweeps_for(mesh: Mesh, grid: TimeGrid, times: Tensor, euler: bool) -> Sweeps:
    """The kind of sweeps that suits the model."""
    model, members = mesh.model, mesh.model.batch.numel()
    long = len(grid.observed) >= max(_OBSERVATIONS, grid.steps / 8) and members <= _MEMBERS
    dense = torch.allclose(grid.lengths, grid.lengths[0], 1e-9, 0) if euler else model.dim == 1
    suits = long and dense and not model.timed and grid.steps * members * mesh.size <= _NUMBERS
    return (SeriesSweeps if suits else Sweeps)(mesh, grid, times, euler)


class SeriesSweeps(Sweeps):
    """The inner nodes of a dense propagator take one matrix product for many steps.

    If the segments do not settle, the steps are taken one by one after all.
    """

    def _futures(self, progress: bool | None) -> tuple[Tensor, ...]:
        self._table = self.weights.inner()
        last = self.final()
        values, log_scale = self.pull(self.grid.steps, *last)
        if (found := self._segments(values, adjoint=False)) is None:
            return super()._futures(progress)
        nodes = self.grid.steps - torch.tensor([0, *self.nodes])
        inner = found[0], log_scale + found[1].cumsum(0)
        parts = zip(last, (values, log_scale), inner, strict=True)
        return tuple(joined(a[None], b[None], rest)[nodes] for a, b, rest in parts)

    def _pasts(self, first: Tensor, progress: bool | None) -> Tensor:
        found, steps = self._segments(first, adjoint=True), self.grid.steps
        del self._table
        if found is None:
            return super()._pasts(first, progress)
        last = self.carry(found[0][-1], steps - 1, steps)
        return joined(first[None], found[0], last[None])[self.nodes]

    def _segments(self, first: Tensor, adjoint: bool) -> list[Tensor] | None:
        propagator = self._propagator(0)
        if not isinstance(propagator, Squaring | EulerKernel):
            return None

        def step(values: Tensor, length: Tensor, weight: Tensor, peak: Tensor) -> list[Tensor]:
            values, gain = propagator.each(values if adjoint else values * weight, length, adjoint)
            values = values * weight if adjoint else values
            # The scale keeps its gradient, so that the values' own gradient forgets as they do.
            scale = values.abs().sum(-1, keepdim=True).clamp(min=1e-300)
            return [values / scale, scale.log() + gain + peak]

        inputs = [self.grid.lengths[:-1], *self._table]
        inputs = inputs if adjoint else [field.flip(0) for field in inputs]
        first = first.expand(self.model.batch.numel(), -1)
        guess = torch.linspace(1, 2, self.mesh.size, dtype=first.dtype, device=first.device)
        return in_segments(step, inputs, first, guess, _agree)


def _agree(new: Tensor, old: Tensor) -> bool:
    """Even in the tails, where an outlier may put all the weight."""
    near = max_pool1d(new.detach().abs(), 7, 1, 3)
    return bool(((new - old).abs() <= _AGREEMENT * near + 1e-100).all())
