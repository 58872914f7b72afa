"""One linear recurrence, solved again and again for new offsets."""

import math

import torch
from torch import Tensor

_BLOCK = 32  # numbers


class Recurrence:
    """x[k] = transition[k] x[k - 1] + offset[k], for transitions `(steps, *batch, d, d)`.

    Each short block of steps is one stored matrix, and the blocks' ends form a shorter recurrence.
    That takes a handful of products, where a scan would take a hundred small operations.
    """

    def __init__(self, transition: Tensor) -> None:
        self.steps, *batch, d, _ = transition.shape
        self.size = size = min(self.steps, max(4, _BLOCK // d))
        blocks = self._in_blocks(transition)  # (blocks, *batch, size d, d)
        system = transition.new_zeros(len(blocks), *batch, size * d, size * d)
        for k in range(1, size):
            rows = slice(k * d, (k + 1) * d)
            system[..., rows, (k - 1) * d : k * d] = -blocks[..., rows, :]
        identity = torch.eye(size * d).to(system)
        self.within = torch.linalg.solve_triangular(
            system, identity, upper=False, unitriangular=True
        )
        self.entry = self.within[..., :d] @ blocks[..., :d, :]
        self.ends = Recurrence(self.entry[..., -d:, :]) if len(blocks) > 1 else None

    def _in_blocks(self, values: Tensor) -> Tensor:
        missing = self.size * math.ceil(self.steps / self.size) - self.steps
        values = torch.cat([values, values.new_zeros(missing, *values.shape[1:])])
        return values.unflatten(0, (-1, self.size)).movedim(1, -3).flatten(-3, -2)

    def __call__(self, offsets: Tensor) -> Tensor:
        """The solutions for n sets of offsets, `(steps, *batch, d, n)`."""
        d, x = offsets.shape[-2], self.within @ self._in_blocks(offsets)
        if self.ends is not None:
            x[1:] += self.entry[1:] @ self.ends(x[..., -d:, :])[:-1]
        return x.unflatten(-2, (-1, d)).movedim(-3, 1).flatten(0, 1)[: self.steps]
