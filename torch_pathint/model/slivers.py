"""The gradient in the time of a switch.

Delaying a switch by dc prolongs the rate before it at the cost of the rate after it. So a very
short step follows the switch, in which the rate has the extra gradient (before - after) dc / width.
Every method that steps on the model's grid then has the derivative, with no code of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_pathint.numerics.derivatives import random_slopes
from torch_pathint.program import instants
from torch_pathint.program.operations import Kind
from torch_pathint.program.survey import Survey

_WIDTH = 1e-6  # of the span


@dataclass(frozen=True)
class Slivers:
    """The steps from `starts` to `ends`, and zeros that have the gradients of those times."""

    starts: Tensor
    ends: Tensor
    shifts: Tensor

    def __call__(self, rate: Callable[[Tensor], Tensor], t: Tensor) -> Tensor:
        """A function of time, with that gradient. The mean of its sides keeps a square right."""
        k = (torch.bucketize(t.reshape(1).clone(), self.starts, right=True) - 1).clamp(min=0)
        start, end, shift = (field[k][0] for field in (self.starts, self.ends, self.shifts))
        value, before, after = rate(t), rate(2 * start - end), rate(end)
        extra = (before - after).nan_to_num(0, 0, 0) * (shift / (end - start)).to(value.dtype)
        return torch.where((t >= start) & (t < end), (before + after) / 2 + extra, value)


def timing(survey: Survey) -> frozenset[Tensor]:
    """The tensors that may move a jump in time."""
    found = (
        program.tensors([mark.facts])
        for program in survey.programs
        for mark in program.marks(lambda mark: mark.kind is Kind.JUMP and not mark.facts.varies)
        if mark.facts.timed
    )
    return frozenset().union(*found)


def slivers(survey: Survey, t_span: tuple[float, float]) -> Slivers | None:
    """Those of the jumps that move, or None if two that coincide move differently."""
    pairs = [(p, roots) for p, roots in survey.roots if roots.mark.kind is Kind.JUMP]
    pairs = [(p, roots) for p, roots in pairs if len(roots.times)]
    device, close = survey.x.device, instants.rounding(t_span)
    breaks = torch.cat([torch.tensor(t_span, dtype=torch.float64), survey.breaks]).sort().values
    none = breaks[:0].to(device)
    times = torch.cat([breaks[:0], *(roots.times for _, roots in pairs)])
    shifts = torch.cat([none, *(instants.shifts(*pair) for pair in pairs)])
    places = torch.searchsorted(breaks, times + close, right=True) - 1
    inside = ((places > 0) & (places < len(breaks) - 1)).nonzero()[:, 0]
    places, shifts = places[inside], shifts[inside.to(device)]
    speeds = random_slopes(shifts, list(timing(survey))).cpu()
    first = torch.zeros(len(breaks), dtype=torch.long)
    first[places] = torch.arange(len(places))
    if not torch.allclose(speeds, speeds[first[places]], rtol=1e-4, atol=0):
        return None
    moving = places[speeds != 0].unique()
    width = min(_WIDTH * (t_span[1] - t_span[0]), float(breaks.diff().min()) / 4)
    starts = breaks[moving].to(device)
    return Slivers(starts, starts + width, shifts[first[moving].to(device)])
