"""`Particles`: sequential Monte Carlo, refined until its error meets the tolerance."""

import functools
import math
import warnings
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch_pathint.chain import Chain
from torch_pathint.errors import ReliabilityWarning
from torch_pathint.model.model import Model
from torch_pathint.numerics.arrays import check_size, count, one_of
from torch_pathint.numerics.noise import resolve_seed
from torch_pathint.particles import smc
from torch_pathint.particles.history import Filter, Smoother
from torch_pathint.particles.refinement import refine
from torch_pathint.particles.rollout import Rollout
from torch_pathint.posterior import Method, Posterior, Settings

_KEPT_NUMBERS = 2**25  # a longer history is made only when it is read, by running again


@dataclass(frozen=True)
class Particles(Method):
    """Sequential Monte Carlo with adaptive, systematic resampling. Z is unbiased for the chain.

    Args:
        n: particles for each batch member. None grows n until `log_z_error <= tol`.
        guide: "auto" or None. With either, particles follow the problem's own dynamics.
        threshold: resample when the effective sample size falls below this fraction of n.

    >>> from torch_pathint import solve, systems
    >>> post = solve(systems.harmonic(), Particles(10_000), dt=0.05, seed=0)
    >>> bool(abs(post.log_z + 3.644) < 4 * post.log_z_error)
    True
    """

    n: int | None = None
    guide: str | None = "auto"
    threshold: float = 0.5

    def __post_init__(self) -> None:
        if self.n is not None:
            object.__setattr__(self, "n", count("n", self.n, least=2))
        one_of("guide", self.guide, ("auto", None))
        if not 0 <= self.threshold <= 1:
            raise ValueError(f"`threshold` must be a fraction from 0 to 1, not {self.threshold!r}")

    def run(self, model: Model, settings: Settings) -> Posterior:
        seed = resolve_seed(settings.seed)

        def attempt(dt: float, n: int, keep: bool = False) -> smc.Run:
            rollout = Rollout(Chain(model, dt, settings.scheme), n, seed, settings.compile)
            if keep:
                check_size(
                    "The history", rollout.stored, "Ask for fewer `times`, or `record` less."
                )
            keep = keep or rollout.stored <= _KEPT_NUMBERS
            return smc.run(rollout, self.threshold, keep, settings.progress)

        bias = torch.zeros(())
        if self.n is not None and settings.dt is not None:
            run = attempt(settings.dt, self.n)
        else:
            with torch.no_grad():
                run, bias = refine(attempt, model, self.n, settings)
            if model.differentiable:
                run = attempt(run.rollout.chain.dt, run.rollout.n)
        rollout, error = run.rollout, (run.variance + bias.square()).sqrt().to(model.dtype)
        dt, n = rollout.chain.dt, rollout.n
        _warn(run, error, settings.tol if self.n is None else math.inf)

        @functools.cache
        def snapshots() -> dict[int, smc.Snapshot]:
            if rollout.stored <= _KEPT_NUMBERS:
                return run.snapshots
            again = attempt(dt, n, keep=True)
            if ((again.log_z - run.log_z).abs() > run.variance.sqrt() * 5 + 1e-3).any():
                raise RuntimeError(
                    "The model has changed since `solve`; read the paths before that"
                )
            return again.snapshots

        nodes = rollout.grid.nodes(rollout.times).tolist()
        return Posterior(
            run.log_z,
            error,
            run.reliable,
            rollout.times,
            replace(self, n=n, guide=None),
            dt,
            smoothed=Smoother(model, nodes, snapshots),
            filtered=Filter(model, nodes, snapshots),
            diagnostics={
                "least_ess": run.least_ess,
                "resamplings": run.resamplings,
                "step_error": bias.abs(),
                "steps": rollout.grid.steps,
                "scheme": rollout.chain.scheme,
                "compiled": rollout.kernel.compiled,
            },
        )


def _warn(run: smc.Run, error: Tensor, tol: float) -> None:
    if not run.reliable.all():
        message = (
            f"The error bar cannot be trusted: the weight fell on {run.least_ess.min():.3g} "
            f"of {run.rollout.n} particles. Use more, or `Gaussian()` for an approximation"
        )
    elif (error > tol).any():
        message = f"The work limit came first: the error is {error.max():.3g}, above tol = {tol:g}"
    else:
        return
    warnings.warn(message, ReliabilityWarning, stacklevel=5)
