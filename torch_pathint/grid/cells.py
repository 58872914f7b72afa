"""Averages over the cells of a mesh, for a function that jumps or bends between its points."""

import torch
from torch import Tensor

from torch_pathint.numerics.crossings import crossing
from torch_pathint.numerics.derivatives import tangent

SUBCELLS = {1: 256, 2: 6, 3: 3}  # per axis


class Cells:
    """A finer mesh `x` `(F, d)`, whose points fill the cells about the points of the `axes`."""

    def __init__(self, axes: list[Tensor]) -> None:
        self.dim, self.points, self.count = len(axes), len(axes[0]), SUBCELLS[len(axes)]
        self.offsets = (torch.arange(self.count).to(axes[0]) + 0.5) / self.count - 0.5
        lines = [(axis[:, None] + self.offsets * (axis[1] - axis[0])).flatten() for axis in axes]
        self.x = torch.cartesian_prod(*lines).view(-1, self.dim)

    def split(self, values: Tensor) -> Tensor:
        """Values `(..., F)` as `(..., G, S)`, for the S subcells of each cell."""
        values = values.unflatten(-1, (self.points, self.count) * self.dim)
        inner = range(1 - 2 * self.dim, 0, 2)
        values = values.movedim(tuple(inner), tuple(range(-self.dim, 0)))
        return values.flatten(-self.dim).flatten(-1 - self.dim, -2)

    def average(self, values: Tensor, gaps: Tensor | None) -> Tensor:
        """The mean `(..., G)` of values `(..., F)`, whose jumps move as their `gaps` `(J, ..., F)`.

        The gradient of a jump is a point mass. It is shared among the nearest points by its place
        within the cell, which would otherwise leave an error of first order.
        """
        cells = self.split(values if gaps is None else values + self._fronts(values.detach(), gaps))
        if not cells.requires_grad:
            return cells.mean(-1)
        change = tangent(cells).unflatten(-1, (self.count,) * self.dim)
        found = cells.mean(-1).unflatten(-1, (self.points,) * self.dim)
        for axis in range(-self.dim, 0):
            first, second = (
                (change.movedim(axis, -1) * self.offsets**k)
                .flatten(-self.dim)
                .mean(-1)
                .view_as(found)
                for k in (1, 2)
            )
            found = (
                found
                - second
                + _passed(second + first, 1, axis)
                + _passed(second - first, -1, axis)
            )
        return found.flatten(-self.dim)

    def _fronts(self, values: Tensor, gaps: Tensor) -> Tensor:
        """Zeros `(..., F)`, with the gradient of what a jump sweeps between two neighbours."""
        shape = (self.points * self.count,) * self.dim
        values, gaps = values.unflatten(-1, shape), gaps.nan_to_num(0, 0, 0).unflatten(-1, shape)
        swept, axes = torch.zeros_like(values), tuple(range(-self.dim, 0))
        if not gaps.requires_grad:
            return swept.flatten(-self.dim)
        slopes = torch.stack(torch.gradient(gaps.detach(), dim=axes))
        shares = slopes.square() / slopes.square().sum(0).clamp(min=1e-300)
        touches = (gaps >= 0).flatten(1).all(1).view(-1, *[1] * (gaps.ndim - 1))
        for axis, slope, share in zip(axes, slopes, shares, strict=True):
            here = torch.where(touches, gaps * slope.sign(), gaps)  # |g| gets its sign back
            ahead, inner = here.roll(-1, axis), torch.arange(shape[0]).to(gaps) < shape[0] - 1
            here, ahead, share = (part.movedim(0, -1) for part in (here, ahead, share))
            crossed, own = crossing(here, ahead)
            here, ahead, share = (part.gather(-1, own)[..., 0] for part in (here, ahead, share))
            crossed = crossed[..., 0] & inner.view(-1, *[1] * (-1 - axis))
            fall = torch.where(crossed, here - ahead, torch.inf).detach()
            moves = share * tangent(here + ahead) / (2 * fall)
            gained = moves * (values - values.roll(-1, axis)).nan_to_num(0, 0, 0)
            swept = swept + gained / 2 + _passed(gained, 1, axis)
        return swept.flatten(-self.dim)


def _passed(values: Tensor, step: int, axis: int) -> Tensor:
    """Half of each value, moved to a neighbour. What would leave the mesh is lost."""
    kept = values.narrow(axis, int(step < 0), values.shape[axis] - 1)
    return torch.nn.functional.pad(kept, (0, 0) * (-1 - axis) + (int(step > 0), int(step < 0))) / 2
