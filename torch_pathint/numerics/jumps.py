"""A numerical hunt for discontinuities, to tell a wall from a function that merely has pieces."""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_pathint.numerics.noise import generator

_LINES, _POINTS, _BISECTIONS = 8, 129, 12


@torch.no_grad()
def has_jump(function: Callable[[Tensor], Tensor], centre: Tensor) -> bool:
    """Whether a function jumps, or is infinite, on some lines through `centre` `(*batch, d)`.

    Each interval of a line is bisected towards its largest change, which a jump survives.
    """
    axes = [1] * (centre.ndim - 1)
    rays = centre.new_empty(_LINES, *axes, centre.shape[-1])
    rays.normal_(generator=generator(0, centre.device))
    reach = torch.linspace(-8, 8, _POINTS).sinh().to(centre).view(-1, 1, *axes, 1) / 16
    points = centre + reach * rays * (1 + centre.abs())
    low, high = points[:-1].flatten(0, 1), points[1:].flatten(0, 1)

    def values(x: Tensor) -> Tensor:
        return function(x).reshape(*x.shape[:-1], -1).sum(-1, keepdim=True)

    at_low, at_high = values(low), values(high)
    if (at_low.isinf() & (low - centre).abs().amax(-1, keepdim=True).lt(50)).any():
        return True
    changes = []
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        at_middle = values(middle)
        left = (at_middle - at_low).abs() > (at_high - at_middle).abs()
        low, at_low = torch.where(left, low, middle), torch.where(left, at_low, at_middle)
        high, at_high = torch.where(left, middle, high), torch.where(left, at_middle, at_high)
        changes.append((at_high - at_low).abs())
    lasting = (changes[-1] > changes[-6] / 2) & (changes[-1] > 1e-4 * at_low.abs() + 1e-5)
    return bool(lasting.any())
