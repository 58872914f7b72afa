"""Where a model's functions are tried before use."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_pathint.model.problem import Problem
from torch_pathint.numerics.noise import generator, standard_normal
from torch_pathint.program.instants import SAMPLES

Bounds = tuple[Tensor, Tensor] | None


def confine(x: Tensor, bounds: Bounds) -> Tensor:
    """The nearest states inside the bounds."""
    return x if bounds is None else x.clamp(*bounds)


class Precedent(NamedTuple):
    """What one model has learned, for another with other parameters or another span."""

    t_span: tuple[float, float]
    spacing: float
    breaks: Mapping[str, Tensor]  # by the function's name
    doubled: bool  # it was stated in float32, and computes in float64


@dataclass(frozen=True)
class Probe:
    """A problem's span and first states.

    `x` is the start, under two leading axes whose lengths no other axis has. A result's shape then
    says without doubt which of its axes run over points. A function that takes t out of torch is
    sampled at about this `spacing`, or more sparsely if that finds its `known` breaks again.
    """

    t_span: tuple[float, float]
    period: float | None
    x: Tensor
    bounds: Bounds
    stated: torch.dtype
    spacing: float
    known: Mapping[str, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, problem: Problem, start: Tensor, bounds: Bounds, stated: torch.dtype) -> "Probe":
        lengths = (n for n in itertools.count(2) if n not in start.shape)
        x = confine(start, bounds).expand(next(lengths), next(lengths), *start.shape)
        t0, tf = problem.t_span
        return cls(problem.t_span, problem.period, x, bounds, stated, (tf - t0) / SAMPLES)

    def after(self, other: Precedent) -> "Probe":
        t0, tf = self.t_span
        inside = other.t_span[0] <= t0 and tf <= other.t_span[1]
        known = {name: t[(t > t0) & (t < tf)] for name, t in other.breaks.items() if inside}
        return replace(self, spacing=other.spacing, known=known)

    def confine(self, x: Tensor) -> Tensor:
        return confine(x, self.bounds)

    def adapted(self, function: Callable[..., Any], *data: Tensor) -> Callable[..., Any]:
        """The function itself or, if it takes only the `stated` dtype, one that rounds to that."""
        try:
            if self.x.dtype != self.stated:
                function(self.spread()[0], self.x.clone(), *data)
        except Exception:
            return lambda t, *rest: function(t, *(part.to(self.stated) for part in rest))
        return function

    def scattered(self, n: int) -> Tensor:
        """Some states `(n, *batch, d)` about the start."""
        x = self.x[0, 0]
        z = standard_normal((n, *x.shape), x, generator(0, x.device))
        return self.confine(x + z * (1 + x.abs()))

    def spread(self, edges: Tensor | None = None) -> Tensor:
        """Times all over the span, with one between any two of the edges."""
        cuts = torch.linspace(*self.t_span, 9, dtype=torch.float64)
        times = (cuts if edges is None else torch.cat([cuts, edges]).unique()).unfold(0, 2, 1)
        return self._on_steps(times.mean(1)).to(self.x.device)

    def samples(self, most: int) -> Tensor:
        """Even times from t0 to tf."""
        count = min(most, max(32, math.ceil((self.t_span[1] - self.t_span[0]) / self.spacing)))
        return self._on_steps(torch.linspace(*self.t_span, count + 1, dtype=torch.float64)).unique()

    def _on_steps(self, times: Tensor) -> Tensor:
        if self.period is None:
            return times
        t0, tf = self.t_span
        steps = ((times - t0) / self.period).floor().clamp(max=round((tf - t0) / self.period) - 1)
        return t0 + steps * self.period
