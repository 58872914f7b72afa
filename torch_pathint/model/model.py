"""A problem made ready for evaluation."""

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_pathint.errors import NonFiniteError, UnsupportedProblemError
from torch_pathint.model.adapters import name_of
from torch_pathint.model.diffusion import Diffusion
from torch_pathint.model.events import Reach
from torch_pathint.model.likelihood import Likelihood
from torch_pathint.model.probe import Precedent, Probe, confine
from torch_pathint.model.problem import Problem
from torch_pathint.model.refusals import Refusal, guarded
from torch_pathint.model.schedule import Schedule
from torch_pathint.model.start import Start
from torch_pathint.model.term import Tails, Term
from torch_pathint.numerics.arrays import needing_gradient
from torch_pathint.numerics.compilation import keep_freed_memory
from torch_pathint.numerics.noise import global_seed
from torch_pathint.numerics.processes import Processes

_SCALAR: Tails = [(), (1,)]
_RECORD: Tails = [(), (None,), (None, None)]


class Model:
    """The checked functions of a `Problem`, and the `schedule` of its times.

    It is built afresh for each call, so it sees the parameters as they are then. The `precedent`
    of a model that is `like` it spares it most of any sampling in time. With `double` it computes
    in float64, and gives results in the `stated` dtype of its start. A method sets `limits` to the
    derivatives that it cannot give.
    """

    def __init__(
        self,
        problem: Problem,
        times: Any = None,
        record: Callable[..., Tensor] | None = None,
        like: Precedent | None = None,
        double: bool = False,
    ) -> None:
        if not isinstance(problem, Problem):
            raise TypeError(f"`problem` must be a Problem, not {type(problem).__name__}")
        keep_freed_memory()
        self.problem, self.t_span, self.period = problem, problem.t_span, problem.period
        self.span = self.t_span[1] - self.t_span[0]
        self.start = Start(problem.start, problem.start_std)
        self.stated: torch.dtype = self.start.mean.dtype
        self._arguments = problem, times, record, like
        if double or (like and like.doubled):
            self.start, self.stated = self.start.doubled(), torch.float32
        self.batch, self.dim = _batch(problem, self.start), self.start.mean.shape[-1]
        self.origin = self.start.mean.detach().clone().expand(*self.batch, self.dim)
        self.dtype: torch.dtype = self.origin.dtype
        self.device = self.origin.device
        self.bounds = self._bounds()
        self.probe = Probe.of(problem, self.origin, self.bounds, self.stated)
        self.probe = probe = self.probe if like is None else self.probe.after(like)
        end = self.origin.new_tensor(self.t_span[1:], dtype=torch.float64)

        def rate(name: str, function: Any, tails: Tails = _SCALAR) -> Term | None:
            return None if function is None else self.term(name, function, tails)

        def timeless(name: str, function: Any) -> Term | None:
            return (
                None if function is None else self.term(name, lambda t, x: function(x), times=end)
            )

        self.drift = rate("drift", problem.drift, [(self.dim,)])
        self.diffusion = Diffusion(problem.diffusion, probe, 1 / math.sqrt(self.period or 1))
        self.potential = rate(name_of(problem.potential, "potential"), problem.potential)
        self.terminal = timeless(name_of(problem.terminal, "terminal"), problem.terminal)
        self.event = timeless("event", problem.event and problem.event.g)
        if self.event is not None and self.event.programs[0].dtype == torch.bool:
            raise TypeError("An event's `g` must return a number, such as `x - 2`, not `x > 2`")
        self.reach = self.event if isinstance(problem.event, Reach) else None
        if self.event is not None and self.reach is None:
            self.terminal = self.term("terminal", _walled(self.terminal, self.event), times=end)
        self.dynamics = [term for term in (self.drift, self.diffusion.term) if term]
        self.moving = self.dynamics + ([self.potential] if self.potential else [])
        self.likelihood: Likelihood | None = None
        self.schedule = Schedule(problem, probe, self.moving, times)
        if (given := problem.observations) is not None and not given.values.isnan().all():
            self.likelihood = Likelihood(
                given, self.schedule.placed("observations", given.times), probe
            )
            self.schedule.observed = self.likelihood.times
        self.record: Term | None = None
        if record is not None:
            shown = probe.samples(128) if self.schedule.outputs is None else self.schedule.outputs
            self.record = self.term("record", record, _RECORD, shown.to(self.device))
        for term in self.terms:
            if term.shares_draws:
                raise ValueError(
                    f"`{term.name}` draws random numbers that all the points of a call share. Draw "
                    "one for each point, with `size=x.shape`, or draw from torch"
                )
        self._fixed = problem.fixed | {"times": needing_gradient(times)}
        self.limits: list[Refusal] = []

    def term(
        self,
        name: str,
        function: Callable[..., Any],
        tails: Tails = _SCALAR,
        times: Tensor | None = None,
    ) -> Term:
        """Check a function of `(t, x)` on this model's states, at some times or over the span."""
        return Term(name, function, self.probe, tails, scalar=tails is _SCALAR, times=times)

    def doubled(self) -> "Model":
        return Model(*self._arguments, double=True)

    @property
    def precedent(self) -> Precedent:
        breaks = {term.name: term.breaks for term in self.moving}
        return Precedent(self.t_span, self.probe.spacing, breaks, self.dtype != self.stated)

    def remember(self) -> None:
        """Keep the functions as they are now, for a result that is read later."""
        self.diffusion.remember()
        for term in self.functions:
            term.remember()

    def unchanged(self) -> bool:
        """Whether the user's functions are still those that were remembered."""
        return all(term.unchanged() for term in self.functions)

    def recall(self) -> bool:
        """Go back to the remembered functions. False if one has changed that left torch."""
        return all([term.recall() for term in self.functions])  # noqa: C419

    def require_shared(self, processes: Processes) -> None:
        if processes.size == 1:
            return
        t, x = self.probe.spread()[0], self.probe.x[0] + 0.1
        with global_seed(0, self.device), torch.no_grad():
            values = [term(t, x, *term.programs[0].arguments[2:]) for term in self.terms]
            values += [self.diffusion(t, x), self.start.mean]
            values += [self.likelihood.values] if self.likelihood else []
            sums = torch.stack([value.nan_to_num(0, 0, 0).double().sum() for value in values])
        first, *others = processes.collect(sums)
        if not all(first.shape == own.shape and torch.allclose(first, own, 1e-4) for own in others):
            raise ValueError(
                "The processes have different problems. Give all the same data, and call "
                "`torch.manual_seed` before making modules"
            )

    def _bounds(self) -> tuple[Tensor, Tensor] | None:
        if self.problem.bounds is None:
            return None
        low, high = (edge.to(self.origin) for edge in self.problem.bounds)
        if {low.shape[-1:], high.shape[-1:]} - {(), (1,), (self.dim,)}:
            raise ValueError(f"Each side of `bounds` must be a number, or {self.dim} numbers")
        if ((self.origin < low) | (self.origin > high)).any():
            raise ValueError("`start` lies outside `bounds`; move it, or widen them")
        return low, high

    @property
    def terms(self) -> list[Term]:
        """The user's functions that decide the measure."""
        return self.dynamics + self.weights

    @property
    def functions(self) -> list[Term]:
        """All of the user's functions."""
        return self.terms + ([self.record] if self.record else [])

    @property
    def weights(self) -> list[Term]:
        """Those of `terms` that weigh paths."""
        seen = self.likelihood and self.likelihood.term
        return [term for term in (self.potential, self.terminal, seen, self.reach) if term]

    @property
    def resolution(self) -> torch.dtype:
        """The dtype in which the functions compute."""
        return self.stated if any(term.rounds for term in self.terms) else self.dtype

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
    def movers(self) -> set[Tensor]:
        """The tensors that may move a path whose noise is held."""
        start = self.start
        found = [start.mean, start.std, start.correlated]
        found += [] if start.law is None else [start.log_ratio(self.origin)]
        found += [term.slivers.shifts for term in self.dynamics if term.slivers]
        for part in filter(None, (self.drift, self.diffusion)):
            found += part.traits.smooth | part.traits.thresholds  # type: ignore[attr-defined]
        return {tensor for tensor in found if tensor is not None and tensor.requires_grad}

    @property
    def parameters(self) -> set[Tensor]:
        """Every tensor that requires a gradient, and on which results depend."""
        given = self.problem.observations
        data = [] if given is None else [given.values, given.std, given.cov]
        data += self.record.traits.tensors if self.record else ()
        return self.tensors | self.movers | {t for t in data if t is not None and t.requires_grad}

    @property
    def differentiable(self) -> bool:
        """Whether results may carry a gradient. A branch that was never seen may hold a tensor."""
        return torch.is_grad_enabled() and bool(
            any(term.traits.guesses for term in self.functions)
            or any(self._fixed.values())
            or self.parameters
        )

    def guard(
        self, value: Tensor, limits: Collection[Refusal] | None = None, shown: Any = None
    ) -> Tensor:
        """A result, which refuses the derivatives that no method has, and those in `limits`.

        `shown` is any further function that the value passed through: a `record` or a policy.
        """
        refusals = [
            Refusal(tensors, f"`{name}` is read as plain numbers. Rescale time in the functions")
            for name, tensors in self._fixed.items()
        ]
        refusals += [one for term in self.functions for one in term.refusals]
        refusals += self.limits if limits is None else limits
        refusals = [one for one in refusals if shown is not None or not one.recorded]
        return guarded(value, refusals, (self.problem, shown))

    @property
    def full_rank(self) -> bool:
        """Whether noise drives every coordinate throughout, at least at the first state."""
        noise = self.diffusion.term
        times = self.probe.spread(None if noise is None else noise.breaks)
        amplitude = self.diffusion.along(
            times, self.origin.expand(len(times), 1, *self.origin.shape)
        )
        rank = torch.linalg.matrix_rank(self.diffusion.matrix(amplitude.detach()))
        return bool((rank == self.dim).all())

    @property
    def deterministic(self) -> bool:
        """Whether there is only one path."""
        if self.diffusion.term is not None or self.start.random or self.random:
            return False
        return not self.diffusion(self.probe.spread()[0], self.origin).any()

    @property
    def random(self) -> bool:
        """Whether a function draws random numbers of its own."""
        return any(term.traits.random for term in self.terms)

    @property
    def pinned(self) -> bool:
        """Whether some observation is exact."""
        return self.likelihood is not None and self.likelihood.exact

    @property
    def timed(self) -> bool:
        """Whether the dynamics or the potential depends on time."""
        return any(term.traits.timed for term in self.moving)

    @property
    def exact_steps(self) -> bool:
        """Whether a step of any length is free of error."""
        noise = self.diffusion.traits
        return not (self.drift or self.potential or self.reach or noise.degree or noise.timed)

    @property
    def weight_jumps(self) -> bool:
        """Whether the weight may be discontinuous in the path."""
        return any(term.rough for term in self.weights)

    @property
    def dynamics_jump(self) -> bool:
        """Whether the drift or the diffusion is discontinuous in x."""
        return any(term.discontinuous for term in self.dynamics)

    def confine(self, x: Tensor) -> Tensor:
        return confine(x, self.bounds)

    def require_density(self, method: str) -> None:
        """Refuse exact observations, whose likelihood is no function of the state."""
        if self.pinned:
            raise UnsupportedProblemError(
                f"{method} cannot use an exact observation. Use `Kalman()`, or make `std` positive"
            )

    def require_gaussian_start(self, method: str) -> None:
        if self.start.law is not None:
            raise UnsupportedProblemError(
                f"{method} needs a fixed or Gaussian `start`. Use `Gaussian()` or `Particles()`"
            )

    def require_smooth(self, method: str, scheme: str | None = None) -> None:
        """Refuse what a method built on derivatives would silently get wrong."""
        if scheme == "heun":
            raise UnsupportedProblemError(f"{method} has a rule of its own; leave out `scheme`")
        if self.event is not None:
            raise UnsupportedProblemError(f"{method} cannot see an `event`. Use `Particles()`")
        for term in self.terms:
            if term.traits.opaque:
                raise UnsupportedProblemError(
                    f"{method} needs derivatives, but `{term.name}` takes x out of autograd or "
                    "is random. Write it in torch operations, or use `Particles()`"
                )
            bearing = term.traits.wraps and self.likelihood and term is self.likelihood.term
            if term in self.weights and not bearing and term.jump:
                raise UnsupportedProblemError(
                    f"{method} cannot see the wall or jump in `{term.name}`. Use `Particles()`"
                )
        self.limits = []
        for term in self.terms if self.differentiable else ():
            if term.discontinuous:  # at a node, one path stays on its side for all nearby values
                at_nodes = self.period is not None or term in self.weights
                reason = f"{method} cannot follow the jump in `{term.name}`. Use `Particles()`"
                tensors = term.traits.thresholds if at_nodes else self.parameters
                self.limits.append(Refusal(tensors, reason))
        if (record := self.record) and self.differentiable:
            hidden = not record.traits.located and record.discontinuous
            if hidden or record.traits.opaque:
                reason = f"{method} cannot follow `record`, which hides a jump or leaves autograd"
                self.limits.append(Refusal(self.parameters, reason, recorded=True))

    def require_steady(self, method: str) -> None:
        """Refuse functions that draw random numbers."""
        if self.random:
            name = next(term.name for term in self.terms if term.traits.random)
            raise UnsupportedProblemError(
                f"{method} cannot use `{name}`, which is random. Use `Particles()`"
            )


def _walled(terminal: Term | None, event: Term) -> Callable[[Tensor, Tensor], Tensor]:
    """The terminal cost, made infinite outside the event's set."""

    def cost(t: Tensor, x: Tensor) -> Tensor:
        g = event(t, x)
        inside = g.clamp(0, 0) * 0 if terminal is None else terminal(t, x)  # so that NaN shows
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
