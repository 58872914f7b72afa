"""The times at which a program switches, solved for from its graph."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torch_pathint.numerics.arrays import check_size
from torch_pathint.program import operations
from torch_pathint.program.graph import Mark, Program
from torch_pathint.program.operations import Kind, Switch

SAMPLES = 2**14  # over the span, of a function of time that has no closed form
SHORT = 1 / 64  # of the span: a pulse that the first grids could step over
_NUMBERS = 2**22  # in one replay
_BISECTIONS = 42  # from one sample's width to rounding


def rounding(t_span: tuple[float, float]) -> float:
    """Times that differ by less than this are one."""
    return 1e-12 * (t_span[1] - t_span[0]) + 1e-15 * max(map(abs, t_span))


def merged(times: Tensor, t_span: tuple[float, float]) -> Tensor:
    """The distinct times inside the span, sorted."""
    times, close = times.unique(), rounding(t_span)
    times = times[(times > t_span[0] + close) & (times < t_span[1] - close)]
    return times[times.diff(prepend=times.new_tensor(t_span[:1])) > close]


def split(pieces: Tensor, times: Tensor, close: float) -> Tensor:
    """Sorted intervals `(P, 2)`, cut at the times."""
    cut = torch.cat([pieces.flatten(), times]).unique().unfold(0, 2, 1)
    return cut[(cut[:, 1] - cut[:, 0] > close) & (_holder(pieces, cut.mean(1)) >= 0)]


def _holder(pieces: Tensor, times: Tensor) -> Tensor:
    """The number of the interval that holds each time, or -1."""
    place = torch.searchsorted(pieces[:, 0].contiguous(), times, right=True) - 1
    return torch.where(times <= pieces[place, 1], place, -1)


class Roots(NamedTuple):
    """Each time at which one element of a mark's switch passes a level."""

    mark: Mark
    times: Tensor
    elements: Tensor
    levels: Tensor  # their numbers


def solvable(program: Program, mark: Mark) -> bool:
    """Whether the switch passes its level at the mark. A divisor may only touch it."""
    op, _, kwargs = program.nodes[mark.node][:3]
    name = operations.name_of(op)
    divides = name in operations.DIVISORS and not kwargs.get("rounding_mode")
    return mark.formula is not None and not (divides or name in operations.TOUCHING)


def roots(program: Program, pieces: Tensor, t_span: tuple[float, float]) -> list[Roots]:
    """Those of every switch in t, within the intervals `(P, 2)`.

    A switch is smooth between the roots of those that come before it, and is often a straight line.
    """
    found: dict[Mark, Roots] = {}
    for mark in program.marks(lambda mark: mark.facts.time_degree and not mark.facts.random):
        timely = mark.kind is Kind.JUMP or not (mark.facts.degree or mark.kind is Kind.POLE)
        if (timely or _is_bump(program, mark)) and solvable(program, mark):
            before = [found[one].times for one in mark.facts.marks if one in found]
            own = split(pieces, torch.cat([pieces[0], *before]), rounding(t_span))
            found[mark] = _Search(program, mark, t_span).roots(own)
    return list(found.values())


def _is_bump(program: Program, mark: Mark) -> bool:
    """Whether it is a Gaussian in t and x together, which is a pulse at the recorded x."""
    exponential = operations.name_of(program.nodes[mark.node].op) == "exp"
    return exponential and mark.facts.time_degree <= 2 and mark.shape.numel() <= _NUMBERS / SAMPLES


@torch.no_grad()
def curves(program: Program, times: Tensor) -> Tensor:
    """`(N, k)` on the CPU: the program's `curves`, or up to 64 entries of each."""
    _, x, *data = program.arguments

    def values(t: Tensor) -> Tensor:
        found = program.run((t, x, *data), program.curves)
        return torch.cat([value.flatten()[:: 1 + value.numel() // 64].real for value in found])

    size = sum(value.numel() for value in program.run(program.arguments, program.curves))
    return torch.vmap(values, chunk_size=max(1, _NUMBERS // size))(times.to(x.device)).cpu()


def shifts(program: Program, found: Roots) -> Tensor:
    """Zeros that have the gradients of the roots."""
    t, x, *data = program.arguments
    times = found.times.to(t.device).requires_grad_()
    values = torch.vmap(lambda t: program.switches((t, x, *data), [found.mark])[0].value)(times)
    own = values.reshape(len(times), -1).gather(1, found.elements.to(t.device)[:, None])[:, 0]
    (slopes,) = torch.autograd.grad(own.sum(), times, retain_graph=True)
    gaps = own - program.switches((t, x, *data), [found.mark])[0].level(found.levels.to(t.device))
    return ((gaps.detach() - gaps) / slopes).nan_to_num(0, 0, 0)


class _Search:
    def __init__(self, program: Program, mark: Mark, t_span: tuple[float, float]) -> None:
        self.program, self.mark, self.t_span = program, mark, t_span
        with torch.no_grad():
            value, levels = program.switches(program.arguments, [mark])[0]
        self.switch = Switch(value, None if levels is None else levels.double().cpu())
        self.straight = mark.facts.time_degree == 1 and value.dtype == torch.float64
        self.elements = torch.arange(value.numel())

    @torch.no_grad()
    def values(self, times: Tensor, pick: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
        """`(N, elements)` on the CPU, at the recorded x after `pick`."""
        _, x, *data = self.program.arguments

        def value(t: Tensor) -> Tensor:
            return self.program.switches((t, pick(x), *data), [self.mark])[0].value.flatten()

        chunk = max(1, _NUMBERS // self.switch.value.numel())
        found = torch.vmap(value, chunk_size=chunk)(times.to(x.device))
        return found.cpu().double()[:, self.elements]

    def own(self, times: Tensor, columns: Tensor) -> Tensor:
        """At each time, the value in its own column."""
        chunk = max(1, _NUMBERS // self.switch.value.numel())
        pairs = zip(times.split(chunk), columns.split(chunk), strict=True)
        return torch.cat([self.values(part).gather(1, at[:, None])[:, 0] for part, at in pairs])

    def roots(self, pieces: Tensor) -> Roots:
        low, high = pieces.unbind(1)
        if (
            self.mark.facts.degree and self.mark.kind is Kind.JUMP
        ):  # t and x were joined into one tensor
            some = low[0] + (high[-1] - low[0]) * torch.tensor([0.21, 0.58, 0.93])
            same = self.values(some) == self.values(some, lambda x: 1.37 * x + 0.61)
            self.elements = self.elements[same.all(0)]
        if not len(self.elements):
            return Roots(self.mark, low[:0], self.elements, self.elements)
        if self.straight:
            inner = torch.stack([low.lerp(high, 0.25), low.lerp(high, 0.75)], 1)
            first, second = self.values(inner.flatten()).unflatten(0, (-1, 2)).unbind(1)
            slopes = (second - first) / inner.diff()
            ends = first + slopes * (low - inner[:, 0])[:, None]
            ends = ends, second + slopes * (high - inner[:, 1])[:, None]
        else:
            low, high, *ends = self._sampled(pieces)
            slopes = (ends[1] - ends[0]) / (high - low)[:, None]
        rows, columns, numbers = self._passed(ends[0], ends[1], slopes)
        levels = self.switch.level(numbers)
        if self.straight:
            times = inner[rows, 0] + (levels - first[rows, columns]) / slopes[rows, columns]
            if 0 < len(times) * self.switch.value.numel() <= _NUMBERS:  # this undoes the rounding
                misses = (self.own(times, columns) - levels) / slopes[rows, columns]
                times = times - misses * (misses.abs() < rounding(self.t_span))
        else:
            times = self._bisected(low[rows], high[rows], columns, levels, slopes[rows, columns])
        return Roots(self.mark, times, self.elements[columns], numbers)

    def _sampled(self, pieces: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Short intervals and the values at their ends. They also end at each extremum."""
        close = rounding(self.t_span) / 2
        times = torch.linspace(*self.t_span, SAMPLES + 1, dtype=torch.float64)
        inner = pieces + pieces.new_tensor([close, -close])
        times = torch.cat([times[_holder(inner, times) >= 0], inner.flatten(), inner.mean(1)])
        times = times.unique()
        values = self.values(times)
        for _ in range(2):
            if len(more := self._vertices(times, values)):
                times, order = torch.cat([times, more]).sort()
                values = torch.cat([values, self.values(more)])[order]
        holder = _holder(inner, times)
        joined = (holder.diff() == 0) & (holder[1:] >= 0) & (times.diff() > 0)
        return times[:-1][joined], times[1:][joined], values[:-1][joined], values[1:][joined]

    def _vertices(self, times: Tensor, values: Tensor) -> Tensor:
        """Of the parabolas through three samples that turn, where they might pass a level."""
        slopes = values.diff(dim=0) / times.diff()[:, None]
        rows, columns = (slopes[:-1] * slopes[1:] < 0).nonzero().unbind(1)
        before, after = slopes[rows, columns], slopes[rows + 1, columns]
        width, middle = times[rows + 2] - times[rows], values[rows + 1, columns]
        beyond = middle + 2 * (before - after) * width
        near = self.switch.piece(beyond) != self.switch.piece(middle)
        found = (times[rows] + times[rows + 1]) / 2 + width / 2 * before / (before - after)
        return found[near & found.isfinite()].unique()

    def _passed(self, first: Tensor, last: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The interval, the column and the level's number of each crossing."""
        before, after = self.switch.piece(first), self.switch.piece(last)
        counts = (after - before).abs() * (first + last).isfinite()
        if self.mark.kind is Kind.STEEP:
            assert self.switch.levels is not None
            brief = slopes.abs() * SHORT * (self.t_span[1] - self.t_span[0])
            counts = counts * (brief > self.switch.levels.abs().max())
        check_size("The switches in time", int(counts.sum()), "Shorten `t_span`.", 10**7)
        places = torch.repeat_interleave(counts.flatten())
        earlier = (counts.flatten().cumsum(0) - counts.flatten())[places]
        numbers = before.minimum(after).flatten()[places] + torch.arange(len(places)) - earlier
        return places // counts.shape[1], places % counts.shape[1], numbers

    def _bisected(
        self, low: Tensor, high: Tensor, columns: Tensor, levels: Tensor, slopes: Tensor
    ) -> Tensor:
        for _ in range(_BISECTIONS if len(low) else 0):
            middle = low.lerp(high, 0.5)
            past = (self.own(middle, columns) > levels) == (slopes > 0)
            low, high = torch.where(past, low, middle), torch.where(past, middle, high)
        return high
