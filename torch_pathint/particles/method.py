"""`Particles`: sequential Monte Carlo, refined until its error meets the tolerance."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torch_pathint.chain import Chain
from torch_pathint.errors import DivergenceError, ExtinctionError
from torch_pathint.model.model import Model
from torch_pathint.numerics.arrays import check_size, count
from torch_pathint.numerics.noise import derive_seed, resolve_seed
from torch_pathint.particles import pilot, smc
from torch_pathint.particles.guides import Guide
from torch_pathint.particles.history import Filter, Smoother
from torch_pathint.particles.limits import limits
from torch_pathint.particles.plans import Plan
from torch_pathint.particles.refinement import refine
from torch_pathint.particles.rollout import Rollout
from torch_pathint.posterior import Method, Posterior, Settings

_KEPT_NUMBERS = 2**24  # a longer history is made only when it is read, by running again
_HISTORY_NUMBERS = 2**26  # that run uses fewer particles if it would store more than this
_FEWEST = 256


@dataclass(frozen=True, repr=False)
class Particles(Method):
    """Sequential Monte Carlo with adaptive, systematic resampling. Z is unbiased for the chain.

    Args:
        n: particles for each batch member. None grows n until `log_z_error <= tol`.
        guide: what steers the particles. "auto" lets pilot runs choose among a grid solution, the
            Gaussian approximation, its refinement, and none. Also None, a `Posterior` of the same
            problem, or a function `(t, x) -> (..., m)` that gives the drift of the unit noise.
        threshold: resample when the effective sample size falls below this fraction of n.

    >>> from torch_pathint import solve, systems
    >>> post = solve(systems.harmonic(), Particles(10_000), dt=0.02, seed=0)
    >>> bool(abs(post.log_z + 3.644) < 4 * post.log_z_error)
    True
    """

    n: int | None = None
    guide: Any = "auto"
    threshold: float = 0.5

    def __post_init__(self) -> None:
        if self.n is not None:
            object.__setattr__(self, "n", count("n", self.n, least=2))
        if not (
            isinstance(self.guide, Plan | Posterior | None)
            or callable(self.guide)
            or self.guide == "auto"
        ):
            raise ValueError('`guide` must be "auto", None, a Posterior or a function of (t, x)')
        if not 0 <= self.threshold <= 1:
            raise ValueError(f"`threshold` must be a fraction from 0 to 1, not {self.threshold!r}")

    def run(self, model: Model, settings: Settings) -> Posterior:
        seed, processes = resolve_seed(settings.seed), settings.processes
        model.require_density("`Particles`")
        model.limits = limits(model, settings.scheme)

        @functools.lru_cache(2)
        def prepare(plan: Plan | None, dt: float) -> tuple[Chain, Guide | None]:
            chain = Chain(model, dt, settings.scheme)
            with torch.no_grad():
                return chain, None if plan is None else plan.guide(chain)

        def own_share(plan: Plan | None, dt: float, n: int, seed: int, keep: bool) -> smc.Run:
            chain, guide = prepare(plan, dt)
            share = processes.share(n, least=2), processes.seed(seed)
            rollout = Rollout(chain, *share, settings.compile, guide)
            keep = keep or _history(rollout) <= _KEPT_NUMBERS
            return smc.run(rollout, self.threshold, keep, settings.progress)

        def attempt(plan: Plan | None, dt: float, n: int, seed: int = seed) -> smc.Run:
            with processes.together():
                run = own_share(plan, dt, n, seed, False)
            return run.joined(processes)

        fixed, bias = self.n is not None and settings.dt is not None, torch.zeros(())
        with torch.no_grad():
            if isinstance(self.guide, str):
                trial = functools.partial(attempt, seed=derive_seed(seed, 4))
                plan, hint = pilot.choose(trial, model, self.n, settings)
            else:
                plan, hint = pilot.given_plan(self.guide), None
            dt, n = settings.dt or 0.0, self.n or 0
            if not fixed:
                run, bias = refine(functools.partial(attempt, plan), model, self.n, hint, settings)
                dt, n = run.rollout.chain.dt, run.n
        if fixed or model.differentiable:
            run = attempt(plan, dt, n)
        rollout, error = run.rollout, (run.variance + bias.square()).sqrt()

        @functools.cache
        def with_history(wanted: Plan | None) -> smc.Run:
            if run.kept and wanted is plan:
                return run
            fewer = min(n, max(_FEWEST, n * _HISTORY_NUMBERS // _history(rollout)))
            check_size("The history", _history(rollout) * fewer // n, "Ask for fewer `times`.")
            return own_share(wanted, dt, fewer, seed, True)

        def unguided() -> smc.Run | None:
            try:
                return with_history(None) if plan is not None and model.recall() else None
            except (ExtinctionError, DivergenceError):
                return None

        nodes, own = rollout.grid.nodes(rollout.times).tolist(), lambda: with_history(plan)
        return Posterior(
            run.log_z,
            error,
            run.reliable,
            rollout.times,
            replace(self, n=n, guide=plan),
            dt,
            smoothed=Smoother(model, nodes, own),
            filtered=Filter(model, nodes, own, unguided),
            diagnostics={
                "least_ess": run.least_ess,
                "pareto_k": run.pareto_k,
                "resamplings": run.resamplings,
                "step_error": bias,
                "steps": rollout.grid.steps,
                "scheme": rollout.chain.scheme,
                "compiled": rollout.kernel.compiled,
            },
            trouble=_trouble(run, error, settings.tol if self.n is None else math.inf),
        )


def _history(rollout: Rollout) -> int:
    """About how many numbers a run's snapshots and resamplings take."""
    return rollout.stored + len(rollout.chain.rows) * rollout.size * 2


def _trouble(run: smc.Run, error: Tensor, tol: float) -> str | None:
    if not run.complete:
        return (
            f"The problem has more than {pilot.MAX_MODES} routes, and the guide follows only some, "
            "so log Z may be too low. Split the problem, or give a `guide` of your own"
        )
    if not run.reliable.all():
        return (
            f"The error bar cannot be trusted: the weight fell on {run.least_ess.min():.3g} of "
            f"{run.n} particles, with Pareto k = {run.pareto_k.max():.2f}. Use more, or a "
            "better `guide`"
        )
    if (error > tol).any():
        return f"The work limit came first: the error is {error.max():.3g}, above tol = {tol:g}"
    return None
