"""What samples show of a function whose graph proves nothing: its jumps, and its short pulses."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torch_pathint.numerics.derivatives import gradients
from torch_pathint.numerics.noise import generator
from torch_pathint.program.instants import SHORT, rounding

Function = Callable[[Tensor], Tensor]
_LINES, _POINTS, _BISECTIONS, _AIMED, _NEWTON_STEPS = 8, 129, 12, 384, 12


def breaks(function: Function, times: Tensor, values: Tensor) -> Tensor:
    """The jumps of a function of times `(N,)`, and the ends of its short pulses.

    `values` `(N, k)` are its samples at the sorted `times`.
    """
    t_span = float(times[0]), float(times[-1])
    noise = 32 * torch.finfo(values.dtype).eps * values.nan_to_num(0, 0, 0).abs().amax(0) + 1e-300
    changes = _finite(values).diff(dim=0)
    slopes = changes / times.diff()[:, None]
    bends = torch.nn.functional.pad(slopes.diff(dim=0).abs(), (0, 0, 1, 1), value=torch.inf)
    odd = (bends[:-1].maximum(bends[1:]) > slopes.abs() / 8) & (changes.abs() > noise)
    rows = odd.any(1).nonzero()[:, 0]
    low, high, at_low, at_high = times[rows], times[rows + 1], values[rows], values[rows + 1]

    def size(a: Tensor, b: Tensor) -> Tensor:
        return ((_finite(a) - _finite(b)).abs() / noise).amax(1)

    sizes, halvings = size(at_low, at_high), 0
    while len(rows) and (high - low).max() > rounding(t_span) / 2:
        middle = low.lerp(high, 0.5)
        at_middle = function(middle)
        left = size(at_low, at_middle) > size(at_middle, at_high)
        low, at_low = torch.where(left, low, middle), torch.where(left[:, None], at_low, at_middle)
        high = torch.where(left, middle, high)
        at_high = torch.where(left[:, None], at_middle, at_high)
        if (halvings := halvings + 1) % 4 == 0:  # a jump keeps its size, and a slope does not
            before, sizes = sizes, size(at_low, at_high)
            lasts, fields = sizes > before / 4, (rows, low, high, at_low, at_high, sizes)
            rows, low, high, at_low, at_high, sizes = (field[lasts] for field in fields)
    changes[rows] = 0
    return torch.cat(
        [high, _pulses(times, (changes / times.diff()[:, None]).abs(), noise / times.diff().min())]
    )


def _finite(values: Tensor) -> Tensor:
    return values.double().nan_to_num(0, 1e100, -1e100)


def _pulses(times: Tensor, changes: Tensor, noise: Tensor) -> Tensor:
    """The ends of the short stretches that hold a column's steep changes, and of their tails."""
    busy = (changes > (0.01 * changes.amax(0)).maximum(noise)).T.to(torch.int8)
    columns, places = torch.nn.functional.pad(busy, (1, 1)).diff().nonzero().unbind(1)
    (low, high), columns = times[places].view(-1, 2).unbind(1), columns[::2]
    lengths, own = high - low, torch.ones(1, dtype=torch.bool)[: len(low)]
    apart = (low[1:] - high[:-1] > lengths[1:] + lengths[:-1]) | (columns.diff() != 0)
    low, high = low[torch.cat([own, apart])], high[torch.cat([apart, own])]
    short = high - low < 2 * SHORT * (times[-1] - times[0])
    return torch.cat([low[short].lerp(high[short], share) for share in (-2.0, 0.0, 1.0, 3.0)])


@torch.no_grad()
def largest_jump(function: Function, gaps: Function | None, centre: Tensor) -> float:
    """Of a function of x, on segments about `centre` `(*batch, d)`; infinite at a wall.

    They lie on lines through it, and across the surfaces on which any `gaps` vanish. Each is
    bisected towards its largest change, which a jump survives.
    """
    axes, scale = [1] * (centre.ndim - 1), 1 + centre.abs()
    rays = centre.new_empty(_LINES + _AIMED, *axes, centre.shape[-1])
    rays.normal_(generator=generator(0, centre.device))
    reach = torch.linspace(-8, 8, _POINTS).sinh().to(centre).view(-1, 1, *axes, 1) / 16
    points = centre + reach * rays[:_LINES] * scale
    low, high = points[:-1].flatten(0, 1), points[1:].flatten(0, 1)
    if gaps is not None:
        reach = torch.logspace(0, 2, 7).to(centre).repeat(_AIMED)[:_AIMED].view(-1, *axes, 1)
        across = _across(gaps, centre + reach * rays[_LINES:] * scale)
        low, high = torch.cat([low, across[0]]), torch.cat([high, across[1]])

    def values(x: Tensor) -> Tensor:
        return function(x).reshape(*x.shape[:-1], -1)

    def size(a: Tensor, b: Tensor) -> Tensor:
        return (a - b).abs().sum(-1, keepdim=True)

    at_low, at_high = values(low), values(high)
    walled = at_low.isinf().any(-1) | at_high.isinf().any(-1)
    walled[: _LINES * (_POINTS - 1)] &= (points[:-1].flatten(0, 1) - centre).abs().amax(-1) < 50
    if walled.any():
        return math.inf
    changes = []
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        at_middle = values(middle)
        left = size(at_middle, at_low) > size(at_high, at_middle)
        low, at_low = torch.where(left, low, middle), torch.where(left, at_low, at_middle)
        high, at_high = torch.where(left, middle, high), torch.where(left, at_middle, at_high)
        changes.append(size(at_high, at_low))
    noise = 1000 * torch.finfo(centre.dtype).eps * (size(at_low, 0 * at_low) + 0.1)
    lasts = (changes[-1] > changes[-6] / 2) & (changes[-1] > noise)
    return float(torch.where(lasts, changes[-1], 0).max())


def _across(gaps: Function, x: Tensor) -> tuple[Tensor, Tensor]:
    """Newton's method takes each point to the zero of one gap. The ends of a segment across it.

    A third of the points first visit other gaps, and so come near the corners where several meet.
    """
    normal = torch.zeros_like(x)
    turns = torch.arange(len(x), device=x.device).view(-1, *[1] * (x.ndim - 1))
    for step in range(_NEWTON_STEPS):
        with torch.enable_grad():
            every = gaps(x := x.detach().requires_grad_())
            aim = turns // 3 + (turns % 3 == 2) * (step < _NEWTON_STEPS - 3) * (1 + step) * (
                1 + turns
            )
            own = every.take_along_dim((aim * 7919 % every.shape[-1]).expand_as(x[..., :1]), -1)
            (slope,) = gradients(own, [x], False)
        length = slope.norm(dim=-1, keepdim=True)
        moves = (length > 0) & (own / length).isfinite()
        normal = torch.where(moves, slope / length, normal)
        x = torch.where(moves, x - own / length * normal, x)
    share = torch.where(turns % 3 == 0, min(0.01, 1e8 * torch.finfo(x.dtype).eps), 0.01).to(x.dtype)
    width = share * (1 + (x * normal).abs().sum(-1, keepdim=True)) * normal
    return x - 0.38 * width, x + 0.62 * width
