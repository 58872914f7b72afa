"""A problem made ready for evaluation."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_pathint.errors import NonFiniteError, UnsupportedProblemError
from torch_pathint.model.adapters import name_of
from torch_pathint.model.diffusion import Diffusion
from torch_pathint.model.events import Reach
from torch_pathint.model.likelihood import Likelihood
from torch_pathint.model.problem import Problem
from torch_pathint.model.schedule import Schedule
from torch_pathint.model.start import Start
from torch_pathint.model.term import Probe, Tails, Term, confine
from torch_pathint.numerics.noise import global_seed
from torch_pathint.numerics.processes import Processes

_SCALAR: Tails = [(), (1,)]


class Model:
    """The checked functions of a `Problem`, and the `schedule` of its times.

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
        self.origin = self.start.mean.detach().clone().expand(*self.batch, self.dim)
        self.dtype, self.device = self.origin.dtype, self.origin.device
        self.bounds = self._bounds()
        self.probe = probe = Probe.of(problem, self.origin, self.bounds)

        def term(name: str, function: Any, tails: Tails = _SCALAR) -> Term | None:
            return None if function is None else self.term(name, function, tails)

        def timeless(function: Any) -> Any:
            return None if function is None else lambda t, x: function(x)

        self.drift = term("drift", problem.drift, [(self.dim,)])
        self.diffusion = Diffusion(problem.diffusion, probe, 1 / math.sqrt(self.period or 1))
        self.potential = term(name_of(problem.potential, "potential"), problem.potential)
        self.terminal = term(name_of(problem.terminal, "terminal"), timeless(problem.terminal))
        self.event = term("event", None if problem.event is None else timeless(problem.event.g))
        if (
            problem.event is not None
            and torch.as_tensor(problem.event.g(probe.x)).dtype == torch.bool
        ):
            raise TypeError("An event's `g` must return a number, such as `x - 2`, not `x > 2`")
        self.reach = self.event if isinstance(problem.event, Reach) else None
        if self.event is not None and self.reach is None:
            self.terminal = term("terminal", _walled(self.terminal, self.event))
        self.record = term("record", record, [(), (None,), (None, None)])
        self.moving = [term for term in (self.drift, self.diffusion.term, self.potential) if term]
        self.likelihood: Likelihood | None = None
        self.schedule = Schedule(problem, probe, self.moving, times)
        if (given := problem.observations) is not None and not given.values.isnan().all():
            self.likelihood = Likelihood(
                given, self.schedule.placed("observations", given.times), probe
            )
            self.schedule.observed = self.likelihood.times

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
        """Note the model as it is now, for `unchanged`."""
        self._remembered = self._fingerprint()

    def unchanged(self) -> bool:
        """Whether a result that is read late may still call the functions."""
        return torch.equal(self._remembered, self._fingerprint())

    def require_unchanged(self) -> None:
        if not self.unchanged():
            raise RuntimeError("The model has changed since `solve`; read the paths before that")

    def require_shared(self, processes: Processes) -> None:
        if processes.size == 1:
            return
        with global_seed(0, self.device):
            sums = [
                *self._fingerprint(),
                *([self.likelihood.values.sum()] if self.likelihood else []),
            ]
        first, *others = processes.collect(torch.stack(sums).detach())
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
    def deterministic(self) -> bool:
        """Whether there is only one path."""
        if self.diffusion.term is not None or self.start.random:
            return False
        return not self.diffusion(self.probe.spread()[0], self.origin).any()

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
        return any(term.traits.jumps for term in self.weights)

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
