"""A filter that takes one observation at a time."""

import copy
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torch_pathint.chain import resolving_step
from torch_pathint.closures.ensemble import Ensemble
from torch_pathint.closures.moments import MomentClosure
from torch_pathint.errors import ReliabilityWarning, UnsupportedProblemError
from torch_pathint.gaussian.kalman import Kalman
from torch_pathint.gaussian.opening import Carried, carried, split_start
from torch_pathint.model.labels import one_row
from torch_pathint.model.model import Model
from torch_pathint.model.observations import Observations
from torch_pathint.model.problem import Problem
from torch_pathint.model.rounding import precise
from torch_pathint.model.start import Cloud, Start
from torch_pathint.numerics.arrays import as_times
from torch_pathint.numerics.derivatives import autograd_available
from torch_pathint.numerics.noise import derive_seed, generator, resolve_seed
from torch_pathint.numerics.scan import each
from torch_pathint.particles.method import Particles
from torch_pathint.posterior import Method, Posterior, Settings

_PARTICLES = 10_000
_NOISES = {"std", "cov", "log_likelihood"}


class OnlineFilter:
    """The law of the state given the observations so far, in constant memory. It has no gradients.

    It starts at the problem's `start` and t0, and runs past tf if asked to.

    Args:
        problem: without observations, `terminal` or `event`.
        method: `Kalman`, `MomentClosure`, `Ensemble` or `Particles`, which go unguided. None is
            `Kalman()` for a linear problem, and otherwise 10,000 particles.
        dt, scheme, seed: as for `solve`.
        errors: `std`, `cov`, `operator` or `log_likelihood`, as for `Observations`.

    Attributes:
        t, log_z, log_z_error, reliable: the time reached, and the totals up to then.

    >>> online = OnlineFilter(Problem(None, 1.0, [0.0], (0, 1)), std=1.0)
    >>> online.update(1.0, 1.0).mean, online.update(3.0).cov
    (tensor([0.5000]), tensor([[2.5000]]))
    """

    @autograd_available()
    def __init__(
        self,
        problem: Problem,
        method: Method | None = None,
        *,
        dt: float | None = None,
        scheme: str | None = None,
        seed: int | None = None,
        **errors: Any,
    ) -> None:
        model = Model(problem)
        model = precise(model, model.schedule.step_length(dt))
        if problem.observations or problem.terminal or problem.event:
            raise UnsupportedProblemError(
                "`OnlineFilter` takes a problem with no `observations`, `terminal` or `event`. "
                "Pass the observations to `update`"
            )
        if not isinstance(method, Kalman | MomentClosure | Ensemble | Particles | None):
            raise UnsupportedProblemError(
                f"{method!r} cannot run online. Use `Kalman()`, `MomentClosure()`, `Ensemble()` or "
                "`Particles()`"
            )
        self.problem, self.errors, self._precedent = problem, errors, model.precedent
        self.method: Method | None = method
        self._post: Posterior | None = None
        self.seed, self.updates = resolve_seed(seed), 0
        self.t, self._start, self._linear = model.t_span[0], model.start, model.linear
        self._dtype = model.dtype
        self._settings = Settings(model.schedule.step_length(dt), scheme, 0.01, None, False, False)
        self._step = self._settings.dt or resolving_step(model, 0.1)
        self.log_z = torch.zeros_like(model.origin[..., 0], dtype=torch.float64)
        self.log_z_error: Tensor | None = torch.zeros_like(self.log_z)
        self.reliable = torch.ones_like(self.log_z, dtype=torch.bool)

    @torch.no_grad()
    @autograd_available()
    def update(self, t: Any, y: Any = None, **errors: Any) -> "OnlineFilter":
        """Move on to time `t`, and weigh by `y` `(*batch, p)` if it is given. NaN is missing.

        `errors` replace those of the constructor, this once. A failed update changes nothing.
        """
        t, *more = as_times("t", t, self.t).tolist()
        if more:
            raise ValueError("`update` takes one time; call it once for each observation")
        if t < self.t:
            raise ValueError(f"`t` = {t:.10g} is before the time reached, {self.t:.10g}")
        model = self._model(t, y, errors)
        method, settings = self._method(model), self._settings
        if isinstance(method, Particles | Ensemble):
            settings = replace(settings, dt=self._step, seed=derive_seed(self.seed, self.updates))
        elif model.linear and not model.timed:
            settings = replace(settings, dt=settings.dt or model.span)
        self._post, self._start = self._run(method, model, settings)
        post, self.t = self._post, t
        self.updates += 1
        if isinstance(method, MomentClosure):  # later updates use the same wells
            self.method = replace(method, wells=post.method.wells)  # type: ignore[attr-defined]
        self.log_z, self.reliable = self.log_z + post.log_z, self.reliable & post.reliable
        known = self.log_z_error is not None and post.log_z_error is not None
        self.log_z_error = self.log_z_error.hypot(post.log_z_error.double()) if known else None  # type: ignore[union-attr]
        if post.trouble is not None:
            warnings.warn(f"At t = {t:.10g}: {post.trouble}", ReliabilityWarning, stacklevel=4)
        return self

    def _model(self, t: float, y: Any, errors: dict[str, Any]) -> Model:
        """The problem from the time reached until `t`."""
        changes: dict[str, Any] = {"t_span": (self.t, t)}
        if t == self.t:  # a span cannot be empty, so this one is still, and is read at its start
            span = t, t + (self.problem.period or self._step)
            changes = {"t_span": span, "drift": None, "potential": None}
        if y is not None:
            kept = {
                k: v
                for k, v in self.errors.items()
                if not (k in _NOISES and errors.keys() & _NOISES)
            }
            changes["observations"] = Observations([t], one_row("y", y), **kept | errors)
        point = self._start.mean.to(self._dtype) if self.updates else self.problem.start
        model = Model(
            self.problem.replace(**changes, start=point, start_std=None), [t], like=self._precedent
        )
        model.start = self._start
        return model

    def _method(self, model: Model) -> Method:
        gaussian = self._linear and model.linear and not isinstance(self._start, Cloud)
        if self.method is None and gaussian:
            return Kalman()
        method = self.method or Particles()
        if isinstance(method, Particles):
            return replace(method, n=method.n or _PARTICLES, guide=None)
        return method

    def _run(self, method: Method, model: Model, settings: Settings) -> tuple[Posterior, Start]:
        """The update, and the law from which the next one starts."""
        start = model.start
        if isinstance(method, Particles | Ensemble):
            model.start = copy.copy(start)
            model.start.mean = start.mean.to(model.dtype)
            post = method.run(model, settings)
            n = post.method.n  # type: ignore[attr-defined]
            stream = generator(derive_seed(self.seed, self.updates, 1), model.device)
            return post, Cloud(post.smoothed._sample(n, stream)[0])
        post = method.run(model, settings)
        law = carried(each(lambda field: field[0, 0], post.filtered.split()))  # type: ignore[union-attr]
        if isinstance(law, Carried) and not isinstance(start, Carried):
            model.start = Carried(split_start(model))  # a covariance may have lost digits already
            return self._run(method, model, settings)
        return post, law

    def _law(self) -> Any:
        if self._post is None:
            raise AttributeError("There is no estimate before the first `update`")
        return self._post.filtered

    @property
    def mean(self) -> Tensor:
        """`(*batch, d)`."""
        return self._law().mean[0]

    @property
    def std(self) -> Tensor:
        """`(*batch, d)`."""
        return self._law().std[0]

    @property
    def cov(self) -> Tensor:
        """`(*batch, d, d)`."""
        return self._law().cov[0]

    def forecast(self, t: Any) -> "OnlineFilter":
        """A copy that has moved on to `t`, with no observation."""
        return copy.copy(self).update(t)
