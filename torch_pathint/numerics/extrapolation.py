"""Richardson extrapolation of values computed on grids that halve."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

GRIDS = 3  # how many of the finest grids take part


def extrapolate(values: Sequence[Tensor], order: int) -> Tensor:
    """The limit of values whose errors are series in dt^order, given from the coarsest grid on."""
    for eliminated in range(1, len(values)):
        gain = 2 ** (order * eliminated) - 1
        values = [b + (b - a) / gain for a, b in pairwise(values)]
    return values[0]


def _discounted(move: Tensor, change: Tensor, order: int) -> Tensor:
    """The error left in a limit, given how far the finest grid moved it and changed the values.

    If the series holds, the move is small beside the change, and is mostly the error of the limit
    before. If a kink in the model has left only first order, it counts in full.
    """
    return move * (move / change).nan_to_num(1).clamp(4.0**-order, 1)


def extrapolation_error(values: Sequence[Tensor], order: int) -> Tensor:
    """An estimate of the error of `extrapolate`."""
    move = extrapolate(values, order) - extrapolate(values[:-1], order)
    return _discounted(move.abs(), (values[-1] - values[-2]).abs(), order)


def path_error(paths: Sequence[Tensor], order: int, floor: Tensor | float = 0) -> Tensor:
    """The largest error along paths `(K, ..., d)`, relative to their size plus `floor`."""
    size = paths[-1].abs().amax((0, -1)) + floor + torch.finfo(torch.float32).eps
    move = (extrapolate(paths, order) - extrapolate(paths[:-1], order)).abs().amax((0, -1))
    return _discounted(move, (paths[-1] - paths[-2]).abs().amax((0, -1)), order) / size
