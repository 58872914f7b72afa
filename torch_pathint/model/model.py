"""A problem made ready for evaluation."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_pathint.errors import NonFiniteError, UnsupportedProblemError
from torch_pathint.model.diffusion import Diffusion
from torch_pathint.model.events import Reach
from torch_pathint.model.likelihood import Likelihood
from torch_pathint.model.problem import Problem
from torch_pathint.model.start import Start
from torch_pathint.model.term import Probe, Tails, Term, confine
from torch_pathint.numerics.arrays import as_times, check_size, positive
from torch_pathint.numerics.timegrid import MAX_STEPS, TimeGrid

_SCALAR: Tails = [(), (1,)]


class Model:
    """The checked functions of a `Problem`, and the times at which results are wanted.

    It is built afresh for each call, so it sees the parameters as they are then.
    """

    def __init__(
        self, problem: Problem, times: Any = None, record: Callable[..., Tensor] | None = None
    ) -> None:
        if not isinstance(problem, Problem):
            raise TypeError(f"`problem` must be a Problem, not {type(problem).__name__}")
        self.problem, self.t_span, self.period = problem, problem.t_span, problem.period
        self.span = self.t_span[1] - self.t_span[0]
        self.start = Start(problem.start, problem.start_std)
        self.batch, self.dim = _batch(problem, self.start), self.start.mean.shape[-1]
        self.origin = self.start.mean.detach().expand(*self.batch, self.dim)
        self.dtype, self.device = self.origin.dtype, self.origin.device
        self.bounds = self._bounds()
        self.probe = probe = Probe.of(problem, self.origin, self.bounds)

        def term(name: str, function: Any, tails: Tails = _SCALAR) -> Term | None:
            return None if function is None else self.term(name, function, tails)

        def timeless(function: Any) -> Any:
            return None if function is None else lambda t, x: function(x)

        self.drift = term("drift", problem.drift, [(self.dim,)])
        self.diffusion = Diffusion(problem.diffusion, probe, 1 / math.sqrt(self.period or 1))
        self.potential = term("potential", problem.potential)
        self.terminal = term("terminal", timeless(problem.terminal))
        self.event = term("event", None if problem.event is None else timeless(problem.event.g))
        self.reach = self.event if isinstance(problem.event, Reach) else None
        if self.event is not None and self.reach is None:
            self.terminal = term("terminal", _walled(self.terminal, self.event))
        self.record = term("record", record, [(), (None,), (None, None)])
        self.likelihood: Likelihood | None = None
        given = problem.observations
        if given is not None and not given.values.isnan().all():
            self.likelihood = Likelihood(given, self._times("observations", given.times), probe)
        self.outputs = None if times is None else self._times("times", as_times("times", times))
        if self.outputs is not None and len(self.outputs) == 0:
            raise ValueError("`times` is empty; give at least one time, or None")

    def term(self, name: str, function: Callable[..., Any], tails: Tails) -> Term:
        """Check a function of `(t, x)` on this model's states."""
        return Term(name, function, self.probe, tails, scalar=tails is _SCALAR)

    def _fingerprint(self) -> Tensor:
        """Some values of the functions, which show whether they have changed since."""
        t, x = self.probe.spread()[0], self.probe.x[0] + 0.1
        with torch.no_grad():
            values = [term(t, x, *term.extra) for term in self.terms] + [self.diffusion(t, x)]
            return torch.stack(
                [value.nan_to_num(0, 0, 0).sum() for value in (*values, self.start.mean)]
            )

    def remember(self) -> None:
        """Note the model as it is now, for `require_unchanged`."""
        self._remembered = self._fingerprint()

    def require_unchanged(self) -> None:
        """Refuse to compute a late result from functions that have changed since `solve`."""
        if not torch.equal(self._remembered, self._fingerprint()):
            raise RuntimeError("The model has changed since `solve`; read the paths before that")

    def _bounds(self) -> tuple[Tensor, Tensor] | None:
        if self.problem.bounds is None:
            return None
        low, high = (edge.to(self.origin) for edge in self.problem.bounds)
        if {low.shape[-1:], high.shape[-1:]} - {(), (1,), (self.dim,)}:
            raise ValueError(f"Each side of `bounds` must be a number, or {self.dim} numbers")
        if ((self.origin < low) | (self.origin > high)).any():
            raise ValueError("`start` lies outside `bounds`; move it, or widen them")
        return low, high

    def _times(self, name: str, times: Tensor) -> Tensor:
        times = self.problem.within_span(name, times)
        if self.period is None:
            return times
        steps = (times - self.t_span[0]) / self.period
        if ((steps - steps.round()).abs() > 1e-4).any():
            raise ValueError(f"`{name}` must be whole steps of {self.period:g} from t0 in a map")
        return self._ticks[steps.round().long()]

    @cached_property
    def _ticks(self) -> Tensor:
        """A map's times. One that rounding leaves just short of an input's jump moves up to it."""
        assert self.period is not None
        (t0, tf), steps = self.t_span, round(self.span / self.period)
        check_size("The time grid", steps, "Shorten `t_span`.", MAX_STEPS)
        ticks = (t0 + torch.arange(steps + 1, dtype=torch.float64) * self.period).clamp(max=tf)
        moving = (self.drift, self.diffusion.term, self.potential)
        for edge in (edge for term in moving if term for edge in term.traits.breaks):
            k = round((edge - t0) / self.period) if t0 < edge < tf else 0
            if 0 < edge - ticks[k] < 1e-4 * self.period:
                ticks[k] = edge
        return ticks

    @property
    def terms(self) -> list[Term]:
        """The user's functions that decide the measure."""
        return [term for term in (self.drift, self.diffusion.term) if term] + self.weights

    @property
    def weights(self) -> list[Term]:
        """Those of `terms` that weigh paths."""
        seen = self.likelihood and self.likelihood.term
        return [term for term in (self.potential, self.terminal, seen, self.reach) if term]

    @property
    def linear(self) -> bool:
        """Whether the weighted measure is exactly Gaussian."""
        limits = ((self.drift, 1), (self.diffusion, 0), (self.potential, 2), (self.terminal, 2))
        return (
            all(part is None or part.traits.degree <= limit for part, limit in limits)
            and (self.likelihood is None or self.likelihood.quadratic)
            and self.start.law is None
            and self.bounds is None
            and self.event is None
        )

    @property
    def tensors(self) -> set[Tensor]:
        """The tensors in the functions and the diffusion that require a gradient."""
        return set(self.diffusion.traits.tensors.union(*(t.traits.tensors for t in self.terms)))

    @property
    def differentiable(self) -> bool:
        """Whether results will carry a gradient."""
        start, given = self.start, self.problem.observations
        data = [start.mean, start.std, start.correlated]
        data += [] if given is None else [given.values, given.std, given.cov]
        data += [] if start.law is None else [start.log_ratio(self.origin)]
        data += [*self.tensors, *(self.record.traits.tensors if self.record else ())]
        return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in data)

    @property
    def full_rank(self) -> bool:
        """Whether noise drives every coordinate throughout, at least at the first state."""
        times = self.probe.spread(self.diffusion.traits.breaks)
        amplitude = self.diffusion.along(
            times, self.origin.expand(len(times), 1, *self.origin.shape)
        )
        rank = torch.linalg.matrix_rank(self.diffusion.matrix(amplitude.detach()))
        return bool((rank == self.dim).all())

    @property
    def timed(self) -> bool:
        """Whether the dynamics or the potential depends on time."""
        return any(
            term.traits.timed for term in (self.drift, self.diffusion.term, self.potential) if term
        )

    @property
    def weight_jumps(self) -> bool:
        """Whether the weight may be discontinuous in the path."""
        return any(term.traits.jumps for term in self.weights)

    @property
    def breaks(self) -> Tensor:
        """The times inside the span at which a function may jump."""
        t0, tf = self.t_span
        inside = [t for term in self.terms for t in term.traits.breaks if t0 < t < tf]
        return torch.tensor(inside if self.period is None else [], dtype=torch.float64)

    def step_length(self, dt: float | None) -> float | None:
        """The step that the user fixed, if any."""
        dt = None if dt is None else positive("dt", dt)
        if self.period is not None and dt not in (None, self.period):
            raise ValueError(f"A map has its own step of {self.period:g}; leave out `dt`")
        return self.period or dt

    def grid(self, dt: float) -> TimeGrid:
        """Steps of at most `dt` that land on every observation, output time and jump."""
        ends = self._times("t_span", torch.tensor(self.t_span, dtype=torch.float64))
        ends = ends if self.period is None else self._ticks
        knots = torch.cat([ends, self.breaks, ends if self.outputs is None else self.outputs])
        return TimeGrid.build(knots, self.likelihood.times if self.likelihood else ends[:0], dt)

    def first_step(self, steps: int) -> float:
        """A step of at most span / steps that resolves how the functions change with time.

        Grids that halve can all miss a pulse or alias a wave, and so agree on a wrong answer. This
        compares each function at scattered times with its value in the middle of their steps.
        """
        dt, x = self.span / steps, self.probe.x[0, :1] + 0.37
        for term in (self.drift, self.diffusion.term, self.potential):
            if term is None or not term.traits.timed:
                continue
            samples = min(4096 if term.vectorises else 256, max(64, 2**20 // x.numel()))
            shares = torch.arange(1, samples + 1, dtype=torch.float64) * 0.6180339887498949 % 1
            times, states = self.t_span[0] + self.span * shares, x.expand(samples, *x.shape)
            values = term.along(times.to(x.device), states).detach()
            variation = (values - values.median(0).values).abs().nansum()
            while dt > self.span / 2**16:
                grid = self.grid(dt)
                middles = grid.middles[grid.nodes(times)].to(x.device)
                missed = (values - term.along(middles, states).detach()).abs().nansum()
                if not missed > 0.2 * variation + 1e-5 * values.abs().nansum():
                    break
                dt /= 2
        return dt

    def confine(self, x: Tensor) -> Tensor:
        return confine(x, self.bounds)

    def require_density(self, method: str) -> None:
        """Refuse exact observations, whose likelihood is no function of the state."""
        if self.likelihood is not None and self.likelihood.exact:
            raise UnsupportedProblemError(
                f"{method} cannot use an exact observation. Use `Kalman()`, or make `std` positive"
            )

    def require_smooth(self, method: str, scheme: str | None = None) -> None:
        """Refuse what a method built on derivatives would silently get wrong."""
        if scheme == "heun":
            raise ValueError(f"{method} has a second-order rule of its own; leave out `scheme`")
        if self.event is not None:
            raise UnsupportedProblemError(f"{method} cannot see an `event`. Use `Particles()`")
        for term in self.terms:
            if term.traits.opaque:
                raise UnsupportedProblemError(
                    f"{method} needs derivatives, but `{term.name}` takes x out of autograd or "
                    "is random. Write it in torch operations, or use `Particles()`"
                )
            if term in self.weights and term.discontinuous():
                raise UnsupportedProblemError(
                    f"{method} cannot see the wall or jump in `{term.name}`. Use `Particles()`"
                )


def _walled(terminal: Term | None, event: Term) -> Callable[[Tensor, Tensor], Tensor]:
    """The terminal cost, made infinite outside the event's set."""

    def cost(t: Tensor, x: Tensor) -> Tensor:
        g = event(t, x)
        inside = torch.where(g.isnan(), torch.nan, 0).to(g) if terminal is None else terminal(t, x)
        return torch.where(g < 0, torch.inf, inside)

    return cost


def _batch(problem: Problem, start: Start) -> torch.Size:
    shapes = {"start": start.mean.shape[:-1]}
    if problem.observations is not None:
        shapes["values"] = problem.observations.table.shape[1:-1]
    if isinstance(problem.diffusion, Tensor):
        shapes["diffusion"] = problem.diffusion.shape[:-2]
    try:
        return torch.Size(np.broadcast_shapes(*shapes.values()))
    except ValueError:
        listed = ", ".join(f"`{name}` {tuple(shape)}" for name, shape in shapes.items())
        raise ValueError(f"The batch shapes do not broadcast: {listed}") from None


def check_finite(name: str, value: Tensor, t: float, x: Tensor, allow: float | None = None) -> None:
    """Raise if a function's value at the states `x` is NaN, or an infinity other than `allow`."""
    bad = ~value.isfinite() if allow is None else ~value.isfinite() & (value != allow)
    bad = bad.reshape(*x.shape[:-1], -1).any(-1)
    if bad.any():
        state = ", ".join(f"{entry:.6g}" for entry in x[bad][0, :8].tolist())
        kind = "NaN" if value.isnan().any() else "an infinity"
        raise NonFiniteError(
            f"`{name}` returned {kind} at t = {t:.10g}, x = [{state}]. Make it defined there or, "
            "if the exact process cannot reach that state, declare `bounds`"
        )
