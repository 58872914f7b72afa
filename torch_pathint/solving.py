"""The entry point, and the default's choice of method."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, overload

import torch
from torch import Tensor

from torch_pathint.errors import NonFiniteError, ReliabilityWarning, UnsupportedProblemError
from torch_pathint.gaussian.kalman import Kalman
from torch_pathint.gaussian.method import Gaussian
from torch_pathint.grid.fronts import placed
from torch_pathint.grid.method import Grid
from torch_pathint.model.model import Model
from torch_pathint.model.problem import Problem
from torch_pathint.model.rounding import precise
from torch_pathint.numerics.arrays import as_finite, one_of, positive
from torch_pathint.numerics.derivatives import autograd_available
from torch_pathint.numerics.noise import derive_seed
from torch_pathint.numerics.processes import Processes
from torch_pathint.particles.method import Particles
from torch_pathint.posterior import Method, Posterior, Posteriors, Settings

GRID_WORK = 6e9


@overload
def solve(problem: Problem, method: Method | None = None, **options: Any) -> Posterior: ...
@overload
def solve(
    problem: Sequence[Problem], method: Method | None = None, **options: Any
) -> Posteriors: ...
def solve(  # type: ignore[misc]
    problem: Problem | Sequence[Problem],
    method: Method | None = None,
    *,
    times: Any = None,
    dt: float | None = None,
    scheme: str | None = None,
    tol: float = 0.01,
    seed: int | None = None,
    record: Callable[..., Tensor] | None = None,
    compile: bool | None = None,
    progress: bool | None = None,
    distributed: bool = False,
) -> Posterior | Posteriors:
    """log Z, with the filtered and smoothed paths.

    Args:
        problem: a `Problem`, or a list of them, which gives a tuple of results.
        method: None is `Kalman()` where that is exact, `Grid()` where that is cheap, and
            `Particles()` elsewhere.
        times: the output times. By default the ends, the observation times, and some between.
        dt: the longest step. With None the answer is for continuous time; otherwise it is for
            that discrete chain, and the error leaves out the step.
        scheme: "euler" is the papers' chain, and "heun" is second order for additive noise. None
            takes the best that the method and the problem allow.
        tol: whatever was left open is refined until the error in log Z is at most this.
        seed: None follows `torch.manual_seed`.
        record: a function `(t, x)` whose values are reported in place of the state.
        compile: whether particle steps and Newton steps are compiled. None compiles large
            particle jobs only.
        progress: whether to show a bar. None shows one on a terminal, for long jobs.
        distributed: whether the processes of a `torchrun` share the particles or the chains. Each
            must make the same call.

    >>> from torch_pathint import systems
    >>> round(float(solve(systems.harmonic()).log_z), 5)
    -3.64406
    """
    one_of("scheme", scheme, (None, "euler", "heun"))
    if not isinstance(method, Method | None):
        raise TypeError(
            f"`method` must be None or an instance such as `Particles()`, not {method!r}"
        )

    processes = Processes.of(distributed)
    progress = processes.only_first(progress, False)

    @autograd_available()
    def one(problem: Any, seed: int | None) -> Posterior:
        with torch.set_grad_enabled(torch.is_grad_enabled() and (method or Default).gradients):
            model = Model(problem, times, record)
            model = precise(model, step := model.schedule.step_length(dt))
        model.require_shared(processes)
        accuracy = positive("tol", tol)
        settings = Settings(step, scheme, accuracy, seed, compile, progress, processes)
        with torch.set_grad_enabled(model.differentiable):
            post = (method or Default()).run(model, settings)
            model.remember()
        if model.record is not None and not model.record.traits.whole:  # it cannot be recalled
            for law in filter(None, (post.smoothed, post.filtered)):
                _ = law.mean, law.std
        if post.trouble is not None:
            warnings.warn(post.trouble, ReliabilityWarning, stacklevel=4)
        return post

    if not isinstance(problem, list | tuple):
        return one(problem, seed)
    seeds = (None if seed is None else derive_seed(seed, k) for k in range(len(problem)))
    return Posteriors(map(one, problem, seeds))


@dataclass(frozen=True, repr=False)
class Default(Method):
    """The first of `Kalman`, `Grid` and `Particles` that suits the problem and meets `tol`."""

    def run(self, model: Model, settings: Settings) -> Posterior:
        if model.linear and settings.scheme != "heun":
            post = Kalman().run(model, settings)
            post.reason = "The problem is linear and Gaussian, so the Kalman smoother is exact"
            return post
        if (obstacle := grid_obstacle(model, settings)) is None:
            if model.pinned:
                post = Grid().run(model, settings)
                post.reason = "Only a grid can weigh exact observations of a nonlinear problem"
                return post
            try:
                post = Grid(max_work=GRID_WORK).run(model, settings)
                if post.trouble is None:
                    post.reason = "The problem has few enough dimensions for a grid"
                    return post
                obstacle = "No affordable grid met `tol`"
            except (UnsupportedProblemError, NonFiniteError):  # a mesh reaches where paths may not
                obstacle = "No affordable grid fits the problem"
        post = Particles().run(model, settings)
        post.reason = f"{obstacle}, so paths were sampled"
        return post


def grid_obstacle(model: Model, settings: Settings) -> str | None:
    """Why the default does not try `Grid`, if it does not."""
    if settings.dt is not None and model.period is None:
        return "`dt` asks for a discrete chain"
    if model.deterministic:
        return "The problem has no noise"
    if model.bounds is not None and not model.pinned:
        return "The problem has `bounds`"
    if model.random:
        return "A function draws random numbers"
    if model.dynamics_jump and not placed(model, model.period is not None):
        return "The dynamics jumps in a way that a grid resolves slowly"
    if model.dim == 2 and model.weight_jumps:
        return "The weight jumps, which a grid resolves slowly"
    return f"The problem has {model.dim} dimensions" if model.dim > 2 else None


@autograd_available()
def velocity(problem: Problem, t: float, x: Any, *, tol: float = 1e-3) -> Tensor:
    """The field beta(t, x) = b + nu p: the velocity of the most probable path from (t, x).

    This is Wiegerinck and Kappen's eq. 20. `x` is `(..., *batch, d)`, and so is the result.

    >>> from torch_pathint import systems
    >>> velocity(systems.harmonic(), 0.0, [[1.0], [2.0]])
    tensor([[-0.7616],
            [-1.5232]])
    """
    origin, (t0, tf), seen = Model(problem).origin, problem.t_span, problem.observations
    if not t0 <= t < tf:
        raise ValueError(f"`t` must satisfy {t0:g} <= t < {tf:g}, not {t!r}")
    x = torch.atleast_1d(as_finite("x", x)).to(origin)
    if x.shape[-1] != origin.shape[-1]:
        raise ValueError(
            f"`x` has shape {tuple(x.shape)}; its last axis must be {origin.shape[-1]}"
        )
    seen = None if seen is None else seen.between(t, tf)
    rest = problem.replace(start=x, start_std=None, t_span=(t, tf), observations=seen)
    rest.fixed |= problem.fixed
    return solve(rest, Gaussian("mode"), times=[t], tol=tol).mode.velocity[0]
