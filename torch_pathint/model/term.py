"""One function of the user's, with its shape checked and its structure known."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_pathint.model.problem import Problem
from torch_pathint.numerics.arrays import as_times
from torch_pathint.numerics.jumps import has_jump
from torch_pathint.numerics.matrices import total
from torch_pathint.numerics.tracing import Traits, trace

Tails = list[tuple[int | None, ...]]


@dataclass(frozen=True)
class Probe:
    """Where functions are tried once before use.

    `x` is the start, under two leading axes whose lengths no other axis has. A result's shape then
    says without doubt which of its axes run over points.
    """

    t_span: tuple[float, float]
    period: float | None
    x: Tensor
    bounds: tuple[Tensor, Tensor] | None

    @classmethod
    def of(cls, problem: Problem, start: Tensor, bounds: tuple[Tensor, Tensor] | None) -> "Probe":
        lengths = (n for n in itertools.count(2) if n not in start.shape)
        x = confine(start, bounds).expand(next(lengths), next(lengths), *start.shape)
        return cls(problem.t_span, problem.period, x, bounds)

    def spread(self, edges: Iterable[float] = ()) -> Tensor:
        """Times all over the span, with one between any two of the edges."""
        t0, tf = self.t_span
        inside = [edge for edge in edges if t0 < edge < tf]
        cuts = torch.cat([torch.linspace(t0, tf, 9, dtype=torch.float64), as_times("t", inside)])
        times = cuts.unique().unfold(0, 2, 1).mean(1)
        if self.period is not None:
            times = t0 + ((times - t0) / self.period).floor() * self.period
        return times.to(self.x.device)

    def watch(
        self, function: Callable[[Tensor, Tensor], Any], times: Tensor | None
    ) -> tuple[Any, Traits]:
        """A value, and the traits over the given times or else the whole span."""
        first = self.t_span[0] if times is None else float(times[0])
        value, traits = trace(function, self.x.new_tensor(first, dtype=torch.float64), self.x)
        for _ in range(2 if traits.branches else 0):  # the first round finds the branches' edges
            tried = self.spread(traits.breaks)
            if times is not None:  # the given times nearest to those, and the first few hundred
                near = torch.searchsorted(times, tried).clamp(max=len(times) - 1)
                tried = torch.cat([times[near], times[:256], times[-1:]]).unique()
            for time in tried:
                traits |= trace(function, time, self.x)[1]
        return value, traits


class Term:
    """`function(t, x, ...)`, returning exactly `(*x.shape[:-1], *tail)` in the dtype of `x`.

    The function itself always sees the start's dtype, and states inside the bounds. `tails` lists
    the shapes that a value may have at one point, best first; None stands for any length. With
    `scalar`, a last axis of length one is dropped.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        probe: Probe,
        tails: Tails,
        *,
        scalar: bool = False,
        times: Tensor | None = None,
        extra: tuple[Tensor, ...] = (),
    ) -> None:
        self.name, self.function = name, function
        self.dtype, self.bounds = probe.x.dtype, probe.bounds
        try:
            value, self.traits = probe.watch(lambda t, x: function(t, x, *extra), times)
            shape = tuple(torch.as_tensor(value).shape)
        except Exception as error:
            error.add_note(
                f"Raised by `{name}` for x of shape {tuple(probe.x.shape)} and dtype {self.dtype}. "
                "It must accept any leading axes (write x[..., i]) and the dtype of `start`, and "
                "return a tensor."
            )
            raise
        self.tail = _tail(name, shape, probe.x, tails, constant=self.traits.degree == 0)
        self.squeeze = scalar and self.tail == (1,)
        self.vectorises = not self.traits.branches
        self._probe, self.extra = probe, extra

    def discontinuous(self) -> bool:
        """Whether a jump in x that the traits allow can really be found."""
        if not self.traits.jumps:
            return False
        times = self._probe.spread(self.traits.breaks)[: None if self.traits.timed else 1]
        return any(self._jumps_at(t) for t in times)

    def _jumps_at(self, t: Tensor) -> bool:
        return has_jump(lambda x: self(t, x, *self.extra), self._probe.x[0, 0])

    def __call__(self, t: Tensor, x: Tensor, *extra: Tensor) -> Tensor:
        own = x if x.dtype == self.dtype else x.to(self.dtype)  # these tests spare slower calls
        value, shape = self.function(t, confine(own, self.bounds), *extra), x.shape[:-1] + self.tail
        if not isinstance(value, Tensor):
            value = x.new_tensor(value)
        if value.shape != shape or value.dtype != x.dtype or value.device != x.device:
            value = value.to(x).expand(shape)
        return total(value) if self.squeeze else value

    def along(self, t: Tensor, x: Tensor, *extra: Tensor) -> Tensor:
        """The values at times `(K,)`, for arguments that have time as their first axis."""
        if not (self.traits.timed or extra):
            return self(t[0], x)
        if self.vectorises and len(t) > 1:
            try:
                return torch.vmap(self.__call__)(t, x, *extra)
            except (RuntimeError, ValueError):  # if the fault is the function's, the loop raises it
                self.vectorises = False
        return torch.stack([self(*point) for point in zip(t, x, *extra, strict=True)])


def confine(x: Tensor, bounds: tuple[Tensor, Tensor] | None) -> Tensor:
    """The nearest states inside the bounds."""
    return x if bounds is None else x.clamp(*bounds)


def _tail(
    name: str,
    shape: tuple[int, ...],
    x: Tensor,
    tails: Tails,
    constant: bool,
) -> tuple[int, ...]:
    """The shape of the value at one point."""
    points = tuple(x.shape[:-1])
    if constant and shape[:2] != points[:2]:  # without point axes it broadcasts
        tails = sorted(tails, key=lambda tail: len(tail) < min(len(shape), 2))  # (d, m) goes first
        for tail in tails:
            own = (1,) * (len(tail) - len(shape)) + shape
            sizes = tuple(own[i - len(tail)] if n is None else n for i, n in enumerate(tail))
            wanted = points[2:] + sizes
            pairs = zip(own[::-1], wanted[::-1], strict=False)
            if len(own) <= len(wanted) and all(a in (1, b) for a, b in pairs):
                return sizes
    elif shape[: len(points)] == points:
        own = shape[len(points) :]
        for tail in tails:
            if len(own) == len(tail) and all(
                n in (None, a) for a, n in zip(own, tail, strict=True)
            ):
                return own
    options = " or ".join(str(points + tail).replace("None", "m") for tail in tails)
    raise ValueError(
        f"`{name}` returned shape {shape} for x of shape {tuple(x.shape)}, but must return "
        f"{options}. Index coordinates as x[..., i], sum them with .sum(-1), and give `start` "
        "the batch shape of any batched parameter."
    )
