"""Richardson extrapolation of values computed on grids that halve."""

from collections.abc import Sequence

import torch
from torch import Tensor

GRIDS = 3  # how many of the finest grids take part


def extrapolate(values: Sequence[Tensor], order: int) -> Tensor:
    """The limit of values whose errors are series in dt^order, given from the coarsest grid on."""
    for eliminated in range(1, len(values)):
        gain = 2 ** (order * eliminated) - 1
        values = [b + (b - a) / gain for a, b in zip(values[:-1], values[1:], strict=True)]
    return values[0]


def extrapolation_error(values: Sequence[Tensor], order: int) -> Tensor:
    """A cautious error for `extrapolate`: how far the limit moves without the finest grid, over 4.

    If the series holds, this overstates the error. If a kink in the model has left only first
    order, it is still about right.
    """
    return (extrapolate(values, order) - extrapolate(values[:-1], order)).abs() / 4


def path_error(paths: Sequence[Tensor], order: int) -> Tensor:
    """The largest error along paths `(K, ..., d)`, relative to the size of the path."""
    size = paths[-1].abs().amax((0, -1)) + torch.finfo(torch.float32).eps
    return extrapolation_error(paths, order).amax((0, -1)) / size
