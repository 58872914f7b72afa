"""`MeanField`: the mean history that minimises the effective action plus the observations' cost.

With W(h) the log Z of the process under the weight exp(sum h.Hx) in place of the observations, the
effective action is W's Legendre transform. The minimum's field h minimises the convex function
W(h) - h.y + h.R.h / 2, and the mean history is that of the process under this field.
"""

import contextlib
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from torch_pathint.chain import resolving_step
from torch_pathint.closures.moments import MAX_WELL_DIM, MomentClosure
from torch_pathint.errors import ConvergenceError, DivergenceError, UnsupportedProblemError
from torch_pathint.gaussian.paths import Mixture
from torch_pathint.grid.method import Grid
from torch_pathint.marginals import Paths
from torch_pathint.model.model import Model
from torch_pathint.model.observations import Observations
from torch_pathint.numerics.derivatives import linearise
from torch_pathint.numerics.matrices import (
    diagonal,
    dot,
    inverse,
    log_det,
    mv,
    negative_part,
    root,
    sandwich,
    symmetric,
)
from torch_pathint.posterior import Method, Posterior, Settings

MAX_VALUES = 1000  # observed numbers in one series; the work grows as their square
_PROBE = 0.005  # a change of field that measures the response, times the spread that it acts on
_ITERATIONS = 60


@dataclass(frozen=True, repr=False)
class MeanField(Method):
    """The Rayleigh-Ritz estimator of Eyink, Restrepo and Alexander, for linear Gaussian data.

    It is exact for a linear problem. Otherwise `log_z_error` is None, and there is no filter.

    Args:
        closure: the method that gives the process under a field. None is `Grid()` for a nonlinear
            problem in one dimension, and otherwise `MomentClosure`, with two wells up to d = 12.
        strict: as for `Gaussian`.

    >>> from torch_pathint import Observations, Problem, solve
    >>> seen = Observations([1.0], [1.0], std=1.0)
    >>> post = solve(Problem(None, 1.0, [0.0], (0, 1), observations=seen), MeanField())
    >>> round(float(post.log_z), 4)
    -1.5155
    """

    closure: Method | None = None
    strict: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.closure, MomentClosure | Grid | None):
            raise TypeError("`closure` must be None, a `MomentClosure` or a `Grid`")

    def run(self, model: Model, settings: Settings) -> Posterior:
        model.require_smooth("`MeanField`", settings.scheme)
        closure = self.closure or MomentClosure(2 if model.dim <= MAX_WELL_DIM else 1)
        if self.closure is None and model.dim == 1 and not model.linear:
            closure = Grid()
        if model.likelihood is None or model.linear:  # then the closure's own answer is the same
            post = closure.run(model, settings)
            return replace(post, method=replace(self, closure=post.method))
        with torch.no_grad():
            fields = _Fields(model, closure, settings)
            here, converged = fields.minimise()
        if model.differentiable:  # the first step gives the field its implicit derivative
            fields.read()
            here = fields.at(here.field, here.spread)
            here = fields.at(here.field + here.step, here.spread.detach())
        trouble = here.post.trouble
        if not converged.all():
            trouble = "The effective action's minimum was not found. Use `Grid()` or `Particles()`"
            if self.strict:
                raise ConvergenceError(trouble)
        gaps = (~fields.seen).sum(-1).double() * math.log(2 * math.pi)
        log_z = here.dual - here.size / 2 + (gaps - log_det(2 * math.pi * here.hessian)) / 2
        outputs = fields.times if model.schedule.outputs is None else model.schedule.outputs
        return Posterior(
            log_z,
            None,
            converged & here.post.reliable[0],
            outputs,
            replace(self, closure=here.post.method),
            here.post.dt,
            smoothed=_History(fields, here, outputs),
            diagnostics={"steps": here.post.diagnostics["steps"], "field": here.field},
            trouble=trouble,
        )


class _Point(NamedTuple):
    """What is known at one field `(*batch, N)`, for N observed numbers."""

    field: Tensor
    post: Posterior
    dual: Tensor
    mean: Tensor  # (K, *batch, d)
    response: Tensor  # of the mean to the field, (K, *batch, d, N)
    spread: Tensor
    hessian: Tensor
    miss: Tensor  # minus the dual's gradient
    step: Tensor
    size: Tensor


def _flat(table: Tensor) -> Tensor:
    """`(M, ..., p)` as `(..., N)`."""
    return table.movedim(0, -2).flatten(-2)


class _Fields:
    def __init__(self, model: Model, closure: Method, settings: Settings) -> None:
        seen = model.likelihood
        assert seen is not None
        if not (seen.gaussian and seen.quadratic) or seen.values[:, 0].numel() > (
            MAX_VALUES * seen.values[0, ..., 0].numel()
        ):
            raise UnsupportedProblemError(
                f"`MeanField` needs Gaussian errors, a linear `operator`, and at most {MAX_VALUES} "
                "observed numbers. Use `MomentClosure()`"
            )
        self.model, self.likelihood, self.closure, self.settings = model, seen, closure, settings
        self.dt, outputs = settings.dt, model.schedule.outputs
        if outputs is None:
            outputs = model.schedule.grid(settings.dt or model.span / 64).plot_times(127)
        self.times = torch.cat([outputs, seen.times]).unique()
        self.places = torch.searchsorted(self.times, seen.times)
        self.read()

    def read(self) -> None:
        """Take y, H and R from the model, with N numbers on one axis."""
        seen, origin = self.likelihood, self.model.origin.double()
        x = origin.expand(len(seen.times), 1, *origin.shape)
        level, operator = linearise(seen.expected, x)
        self.operator = (operator * seen.seen[..., None])[:, 0]
        self.values = _flat((seen.values - level + mv(operator, x)) * seen.seen)[0]
        self.seen, cov = _flat(seen.seen)[0], seen.cov(slice(None))[:, 0]
        blocks = cov.expand(len(x), *cov.shape[1:]).movedim(0, -1).diag_embed()
        self.noise = blocks.movedim((-2, -1), (-4, -2)).flatten(-2).flatten(-3, -2)

    def observed(self, paths: Tensor) -> Tensor:
        """H x, `(n, *batch, N)`, for paths `(K, n, *batch, d)`."""
        return _flat(mv(self.operator[:, None], paths[self.places].double()))

    def solve(self, fields: Tensor, method: Method, dt: float | None) -> Posterior:
        """The process under each of the fields `(n, *batch, N)`, as one batch."""
        table = fields.unflatten(-1, (len(self.places), -1)).movedim(-2, 0)
        forces = mv(self.operator[:, None].mT, table)
        tilt = Observations(self.likelihood.times, forces, log_likelihood=lambda t, x, y: dot(x, y))
        model = Model(
            self.model.problem.replace(observations=tilt), self.times, like=self.model.precedent
        )
        return method.run(model, replace(self.settings, dt=dt))

    def at(self, field: Tensor, spread: Tensor) -> _Point:
        probes = _PROBE / spread
        shifts = torch.diag_embed(probes).movedim(-2, 0)
        fields = torch.cat([field[None], field + shifts, field - shifts])
        post = self.solve(fields, self.closure, self.dt)
        up, down = post.mean[:, 1:].double().chunk(2, 1)
        slopes = (up - down) / (2 * probes.movedim(-1, 0)[..., None])
        cov = symmetric(self.observed(slopes).movedim(0, -1))
        hessian = self.noise + cov + negative_part(cov)  # a closure's may not be a covariance
        pull = self.values - mv(self.noise, field)
        miss = pull - self.observed(post.mean[:, :1])[0]
        dual = post.log_z[0] - dot(field, pull + self.values) / 2
        step, spread = mv(inverse(hessian), miss), diagonal(hessian).sqrt()
        known = field, post, dual, post.mean[:, 0], slopes.movedim(1, -1), spread, hessian
        return _Point(*known, miss, step, dot(step, miss))

    def minimise(self) -> tuple[_Point, Tensor]:
        """A closure's steps are costly, so it searches on long ones before it refines them."""
        given, dt = self.closure, self.settings.dt
        field = torch.zeros_like(self.values).expand(*self.model.batch, -1)
        if isinstance(given, MomentClosure):
            dt = dt or resolving_step(self.model)
            given = replace(given, wells=given.found_wells(self.model, dt))
            self.closure, self.dt = replace(given, halvings=0), dt
        plain = self.solve(field[None], self.closure, dt)
        if isinstance(given, Grid) and given.box is None:  # steep fields would mislead its search
            both = plain, given.run(self.model, self.settings)
            boxes = torch.tensor([post.method.box for post in both])  # type: ignore[attr-defined]
            sides = zip(boxes.amin((0, 2)).tolist(), boxes.amax((0, 2)).tolist(), strict=True)
            self.closure = replace(given, box=tuple(sides))
        variance = diagonal(sandwich(self.operator, plain.cov[self.places, 0].double()))
        here, converged = self._newton(field, (_flat(variance) + diagonal(self.noise)).sqrt())
        if isinstance(given, MomentClosure) and converged.all():
            post = self.solve(here.field[None], given, self.settings.dt)
            if (post.method, post.dt) != (self.closure, dt):
                self.closure, self.dt = post.method, post.dt
                return self._newton(here.field, here.spread)
        return here, converged

    def _newton(self, field: Tensor, spread: Tensor) -> tuple[_Point, Tensor]:
        """Newton's method, with steps short enough for the response to hold."""
        here = self.at(field, spread)
        for _ in range(_ITERATIONS):
            if (converged := here.size < 1e-4).all():
                break
            step = here.step / (here.step * here.spread / 3).abs().amax(-1, True).clamp(min=1)
            trial = here
            for _ in range(6):
                good = converged
                with contextlib.suppress(DivergenceError, UnsupportedProblemError):
                    trial = self.at(here.field + step, here.spread)
                    left = dot(trial.miss, mv(inverse(here.hessian), trial.miss))
                    good = (trial.dual < here.dual) | (left < here.size / 2) | converged
                if good.all():
                    break
                step = torch.where(good[..., None], step, step / 3)
            else:
                break
            here = trial
        return here, converged


class _History(Mixture, Paths):
    """The process under the field, conditioned on the observations as if it were Gaussian."""

    def __init__(self, fields: _Fields, here: _Point, times: Tensor) -> None:
        super().__init__(fields.model, times, (), 1, torch.ones_like(here.dual)[None])
        self._fields, self._here = fields, here
        self._picks = torch.searchsorted(fields.times, times.contiguous())
        self._post = fields.solve(here.field[None], here.post.method, here.post.dt)
        self._response = here.response[self._picks]

    @cached_property
    def _centres(self) -> Tensor:
        return (self._here.mean[self._picks] + mv(self._response, self._here.step))[:, None]

    @cached_property
    def _spreads(self) -> Tensor:
        explained = sandwich(self._response, inverse(self._here.hessian))
        return self._post.cov[self._picks] - explained[:, None]

    def _sample(self, n: int, generator: torch.Generator) -> Tensor:
        fields = self._fields
        paths = self._post.smoothed._sample(n, generator)[:, :, 0] - self._post.mean
        seen = fields.observed(paths)
        seen = seen + mv(root(fields.noise), torch.empty_like(seen).normal_(generator=generator))
        explained = mv(self._response[:, None], mv(inverse(self._here.hessian), seen))
        return self._recorded(self._centres + paths[self._picks] - explained)
