"""The one object that every method takes."""

import inspect
import math
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.distributions import Distribution

from torch_pathint.model.adapters import StepDrift, TorchsdeDiffusion, TorchsdeDrift
from torch_pathint.model.events import Event
from torch_pathint.model.laws import moved
from torch_pathint.model.observations import Observations
from torch_pathint.model.start import Start
from torch_pathint.numerics.arrays import (
    as_finite,
    as_tensor,
    as_times,
    attach,
    in_own_dtype,
    needing_gradient,
    positive,
    snapshot,
)

Function = Callable[..., Tensor]
Kind = TypeVar("Kind", bound="Statement")


class Statement(nn.Module):
    """What a `Problem` and a `ControlProblem` share.

    Attributes:
        fixed: by argument, the tensors that require a gradient but were read as plain numbers.
    """

    start: Any
    fixed: dict[str, list[Tensor]]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`to`, `double` and the like, which also reach a distribution."""
        if isinstance(self.start, Distribution) and not isinstance(self.start, nn.Module):
            self.start = moved(self.start, fn)
        return super()._apply(fn, recurse)

    def _replaced(self, kind: type[Kind], changes: dict[str, Any]) -> Kind:
        names = inspect.signature(kind.__init__).parameters.keys() - {"self"}
        copy = kind(**{name: getattr(self, name) for name in names} | changes)
        copy.fixed |= {k: v for k, v in self.fixed.items() if k.split(".")[0] not in changes}
        return copy


class Problem(Statement):
    """An Ito SDE whose paths are weighted by annihilation, a terminal cost and observations.

        dx = drift(t, x) dt + diffusion(t, x) dW,    x(t0) ~ start
        Z = E[exp(-integral potential(t, x) dt - terminal(x(tf))) product p(y | x(t))]

    Functions receive a 0-d float64 `t` and `x` of shape `(..., *batch, d)`.

    Args:
        drift: `(t, x) -> (..., d)`. None is zero.
        diffusion: a number, a `(d,)` diagonal, a `(*batch, d, m)` matrix, or a function that
            returns `(..., d)` or `(..., d, m)`. Zeros are allowed.
        start: `(*batch, d)`, a `Distribution` whose last axis is d, or a module that returns one.
            Results have its dtype and device.
        t_span: `(t0, tf)`. None runs from the first observation to the last.
        start_std: makes the start Gaussian. It broadcasts against `start`, and may hold zeros.
        potential: the killing rate, `(t, x) -> (...)`. It may be negative, or infinite.
        terminal: a cost `x -> (...)`.
        observations: an `Observations`.
        event: `EndIn(g)` or `Reach(g)` keeps only some paths, so that Z is a probability.
        bounds: `(low, high)`, a box that the exact process never leaves, with None for an open
            side. Functions and results see a step that strays as being on the boundary.
        period: makes time discrete, with this fixed step. See `Problem.from_step`.

    >>> problem = Problem(lambda t, x: x - x**3, 0.7, [-1.0], (0.0, 2.0))
    >>> killed = problem.replace(potential=lambda t, x: ((x - 1) ** 2).sum(-1))
    """

    drift: Function | None
    diffusion: Function | Tensor
    start: Tensor | Distribution | Callable[[], Distribution]
    start_std: Tensor | None
    potential: Function | None
    terminal: Function | None

    def __init__(
        self,
        drift: Function | None = None,
        diffusion: Any = None,
        start: Any = None,
        t_span: Any = None,
        *,
        start_std: Any = None,
        potential: Function | None = None,
        terminal: Function | None = None,
        observations: Observations | None = None,
        event: Event | None = None,
        bounds: tuple[Any, Any] | None = None,
        period: float | None = None,
    ) -> None:
        super().__init__()
        if t_span is None and isinstance(observations, Observations) and len(observations.times):
            t_span = observations.times.aminmax()
        for name, value in (("diffusion", diffusion), ("start", start), ("t_span", t_span)):
            if value is None:
                raise TypeError(f"Problem needs `{name}`; see help(Problem)")
        for name, value in (("drift", drift), ("potential", potential), ("terminal", terminal)):
            if value is not None and not callable(value):
                arguments = "x" if name == "terminal" else "t, x"
                raise TypeError(f"`{name}` must be None or a function: `lambda {arguments}: ...`")
            setattr(self, name, value)
        if not isinstance(observations, Observations | None):
            raise TypeError("`observations` must be an `Observations(times, values, std=...)`")
        if not isinstance(event, Event | None):
            raise TypeError("`event` must be `EndIn(g)` or `Reach(g)`")
        self.observations, self.event = observations, event
        self.t_span = _span(t_span)
        given = {"t_span": t_span, "period": period}
        given["observations.times"] = observations and observations.fixed
        self.fixed = {name: found for name in given if (found := needing_gradient(given[name]))}
        self.bounds = None if bounds is None else as_bounds("bounds", bounds)
        self.period = None if period is None else positive("period", period)
        constant = not callable(diffusion)
        attach(self, "diffusion", as_finite("diffusion", diffusion) if constant else diffusion)
        attach(self, "start", _start(start))
        attach(self, "start_std", None if start_std is None else as_finite("start_std", start_std))
        Start(self.start, self.start_std)
        if observations is not None:
            self.within_span("observations", observations.times)

    def read_times(self, times: Any) -> Tensor:
        """Output times as values of `t`. They may be dates if the observations had them."""
        seen = self.observations
        return as_times("times", times if seen is None else seen.timed(times), self.t_span[0])

    def within_span(self, name: str, times: Tensor) -> Tensor:
        """The times, with any that rounding has left just outside the span moved onto its ends."""
        t0, tf = self.t_span
        inside = times.clamp(t0, tf)
        outside = (times - inside).abs() > 1e-6 * (tf - t0)
        if outside.any():
            raise ValueError(
                f"`{name}` has t = {times[outside][0]:.10g}, outside `t_span` = {self.t_span}; "
                "widen `t_span` or drop that time"
            )
        return inside

    def replace(self, **changes: Any) -> "Problem":
        """A copy with some arguments changed. It shares parameters with this problem."""
        return self._replaced(Problem, changes)

    @classmethod
    def from_step(
        cls, step: Function, diffusion: Any, start: Any, t_span: Any, *, dt: float = 1, **rest: Any
    ) -> "Problem":
        """The discrete-time map x(t + dt) = step(t, x) + diffusion xi, with standard normal xi.

        Each step is weighted by exp(-potential dt) at its end. Observation and output times must
        be whole steps from t0. The other arguments are those of `Problem`.

        >>> ar1 = Problem.from_step(lambda t, x: 0.9 * x, 0.5, [1.0], (0, 20))
        """
        if not callable(step):
            raise TypeError("`step` must be a function: `lambda t, x: ...`")
        return cls(StepDrift(step, positive("dt", dt)), diffusion, start, t_span, period=dt, **rest)

    @classmethod
    def from_torchsde(cls, sde: Any, start: Any, t_span: Any, **rest: Any) -> "Problem":
        """The problem of a torchsde model: an object with `f`, `g`, `noise_type` and `sde_type`.

        A Stratonovich model gets the Ito correction. The other arguments are those of `Problem`.
        """
        missing = [name for name in ("f", "g", "noise_type", "sde_type") if not hasattr(sde, name)]
        if missing:
            raise TypeError(f"`sde` lacks {missing}, which a torchsde model must define")
        return cls(TorchsdeDrift(sde), TorchsdeDiffusion(sde), start, t_span, **rest)


def _span(t_span: Any) -> tuple[float, float]:
    ends = as_times("t_span", t_span).tolist()
    if len(ends) != 2 or ends[0] >= ends[1]:
        raise ValueError(f"`t_span` must be (t0, tf) with t0 < tf, not {ends}")
    return ends[0], ends[1]


def _start(start: Any) -> Any:
    if isinstance(start, Distribution) or callable(start):
        return start
    point = in_own_dtype("start", start)
    return point if point.ndim else point[None]


def as_bounds(name: str, bounds: Any) -> tuple[Tensor, Tensor]:
    """A pair (low, high), with infinities for open sides."""
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise ValueError(f"`{name}` must be a pair (low, high), with None for an open side")
    low = as_tensor(name, -math.inf if bounds[0] is None else bounds[0])
    high = as_tensor(name, math.inf if bounds[1] is None else bounds[1])
    if not (low.cpu() < high.cpu()).all():
        raise ValueError(f"`{name}` must have low < high; write an open side as an infinity")
    low, high = (snapshot(edge) if edge.is_inference() else edge for edge in (low, high))
    return low, high
