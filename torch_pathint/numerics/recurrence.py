"""One linear recurrence, solved again and again for new inputs."""

import math

import torch
from torch import Tensor

_BLOCK = 32  # numbers


class Recurrence:
    """The map L from z to x[k] = transition[k] x[k - 1] + gain[k] z[k].

    Matrices are `(steps, *batch, d, d)`, and n sets of z are `(steps, *batch, d, n)`. Each short
    block of steps is one stored matrix, and the blocks' ends form a shorter recurrence. That takes
    a handful of products, where a scan would take a hundred small operations.
    """

    def __init__(self, transition: Tensor, gain: Tensor | None = None) -> None:
        self.steps, *batch, self.dim, d = transition.shape
        self.size = size = min(self.steps, max(4, _BLOCK // d))
        blocks = self._split(transition)
        system, gains = transition.new_zeros(2, len(blocks), *batch, size * d, size * d)
        inputs = self._split(
            torch.eye(d).to(blocks).expand_as(transition) if gain is None else gain
        )
        for k in range(size):
            rows = slice(k * d, (k + 1) * d)
            gains[..., rows, rows] = inputs[..., rows, :]
            if k:
                system[..., rows, (k - 1) * d : k * d] = -blocks[..., rows, :]
        entry = torch.nn.functional.pad(blocks[..., :d, :], (0, 0, 0, (size - 1) * d))
        self.within, self.entry = (
            torch.linalg.solve_triangular(
                system, part, upper=False, unitriangular=True
            ).contiguous()
            for part in (gains, entry)
        )
        self.ends = Recurrence(self.entry[..., -d:, :]) if len(blocks) > 1 else None

    def __call__(self, z: Tensor) -> Tensor:
        """L z."""
        return self._joined(self._forwards(self._split(z)))

    def covariance_times(self, force: Tensor) -> Tensor:
        """L L^T force."""
        return self._joined(self._forwards(self._backwards(self._split(force))))

    def _split(self, values: Tensor) -> Tensor:
        """A copy as `(blocks, *batch, size d, n)`, filled up with zeros."""
        missing = self.size * math.ceil(self.steps / self.size) - len(values)
        values = torch.cat([values, values.new_zeros(missing, *values.shape[1:])])
        return values.unflatten(0, (-1, self.size)).movedim(1, -3).flatten(-3, -2)

    def _joined(self, blocks: Tensor) -> Tensor:
        return blocks.unflatten(-2, (-1, self.dim)).movedim(-3, 1).flatten(0, 1)[: self.steps]

    def _forwards(self, z: Tensor) -> Tensor:
        x = self.within @ z
        if self.ends is not None:
            ends = self.ends(x[..., -self.dim :, :])[:-1]
            x[1:].flatten(0, -3).baddbmm_(self.entry[1:].flatten(0, -3), ends.flatten(0, -3))
        return x

    def _backwards(self, force: Tensor) -> Tensor:
        """The transpose of `_forwards`, which overwrites its argument."""
        if (ends := self.ends) is not None:
            pulls = ends._split(self.entry[1:].mT @ force[1:])
            force[..., -self.dim :, :] += ends._joined(ends._backwards(pulls))
        return self.within.mT @ force
