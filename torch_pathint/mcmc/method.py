"""`PathMCMC`: Markov chains on whole paths."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_pathint.chain import resolving_step
from torch_pathint.errors import UnsupportedProblemError
from torch_pathint.mcmc import run as runs
from torch_pathint.mcmc.action import Action
from torch_pathint.mcmc.defaults import default_kernels
from torch_pathint.mcmc.kernel import Kernel
from torch_pathint.mcmc.result import Draws, SampledPosterior, Verdict
from torch_pathint.mcmc.starts import dispersed
from torch_pathint.mcmc.tally import Observable, Tally
from torch_pathint.model.model import Model
from torch_pathint.numerics.arrays import check_size, count
from torch_pathint.numerics.noise import derive_seed, generator, resolve_seed
from torch_pathint.posterior import Method, Posterior, Settings
from torch_pathint.reporting import checkpoints

MAX_SITES = 2**26  # nodes x chains x batch x d
_REFINED_SITES = 2**22
_RATIO = 4  # of successive steps


@dataclass(frozen=True, repr=False)
class PathMCMC(Method):
    """Alexander's path-integral Monte Carlo: draws of whole paths of the Euler chain.

    The result has no `log_z` and no gradients. It has `mean_error`, `draws` and `observables`.

    Args:
        kernel: one of, or a list of, those in `tp.mcmc`, which then take turns. None chooses.
        chains: run as one batch, from dispersed starts. None is 8 to 64, by the size of a path.
        draws: from each chain. None goes on until means are known to `tol` times their spread.
        warmup: sweeps that tune the kernels, and are dropped.
        observables: functions of whole paths `(nodes, chains, *batch, d)`, by name.
        log_dir, checkpoint_dir: for TensorBoard, and to resume from.

    >>> from torch_pathint import solve, systems
    >>> method = PathMCMC(draws=200, observables={"lowest": lambda x: x.amin(0)})
    >>> post = solve(systems.harmonic(), method, dt=0.05, seed=0)
    >>> round(float(post.mean[-1]), 1), post.observables["lowest"].draws.shape
    (1.9, torch.Size([200, 64, 1]))
    """

    gradients: ClassVar[bool] = False
    kernel: Kernel | Sequence[Kernel] | None = None
    chains: int | None = None
    draws: int | None = None
    warmup: int = 120
    observables: Mapping[str, Observable] | None = None
    log_dir: str | os.PathLike[str] | None = None
    checkpoint_dir: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if self.kernel is not None:
            kernels = tuple(self.kernel) if isinstance(self.kernel, Sequence) else (self.kernel,)
            if not kernels or not all(isinstance(kernel, Kernel) for kernel in kernels):
                raise TypeError("`kernel` must be None, or instances such as `tp.mcmc.HMC()`")
            object.__setattr__(self, "kernel", kernels)
        for name, least in (("chains", 2), ("draws", 8)):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, count(name, getattr(self, name), least))
        object.__setattr__(self, "warmup", count("warmup", self.warmup, least=0))
        given = self.observables or {}
        if not isinstance(given, Mapping) or not all(map(callable, given.values())):
            raise TypeError('`observables` must map names to functions: {"M": lambda x: ...}')

    @torch.no_grad()
    def run(self, model: Model, settings: Settings) -> Posterior:
        if settings.scheme == "heun":
            raise UnsupportedProblemError("`PathMCMC` samples the Euler chain; leave out `scheme`")
        model.require_steady("`PathMCMC`")
        if not model.start.dense:
            raise UnsupportedProblemError(
                "`PathMCMC` needs a `start` with a density. Use `Particles()`"
            )
        dt, coarse = settings.dt or resolving_step(model), None
        if model.schedule.outputs is None:
            model.schedule.outputs = model.schedule.grid(dt).plot_times(127)
        while True:
            fine_sites = _RATIO * 8 * model.schedule.grid(dt).steps * model.origin.numel()
            may_shrink = settings.dt is None and fine_sites <= _REFINED_SITES
            run, verdict, method = self._sample(Action(model, dt), settings)
            draws = Draws(run.whole, verdict)
            bias, excess = _step_error(coarse, draws, verdict)
            if settings.dt is not None or model.exact_steps:
                excess = 0.0
            if excess <= 2 * settings.tol or not may_shrink or run.work > runs.MAX_WORK / 2:
                return _result(
                    run, verdict, method, dt, draws, bias, excess, settings.tol, self.draws
                )
            coarse = (draws, verdict) if verdict.converged.all() else None
            dt = float(run.action.grid.lengths.max()) / _RATIO

    def _sample(self, action: Action, settings: Settings) -> tuple[runs.Run, Verdict, "PathMCMC"]:
        model, sites, processes = action.model, action.free.numel(), settings.processes
        chains = processes.share(self.chains or min(64, max(8, 2**19 // sites)), least=2)
        check_size("The paths", chains * sites, "Use fewer `chains` or a longer `dt`.", MAX_SITES)
        # Where the step is left open, each one that is tried has a folder of its own.
        folder = "" if settings.dt else f"{action.grid.steps}-steps"
        path = (
            None
            if self.checkpoint_dir is None
            else checkpoints.locate(Path(self.checkpoint_dir, folder))
        )
        stored = processes.from_first(lambda: checkpoints.read_any(path, runs.KIND))
        seed = (
            int(stored["settings"]["seed"])
            if stored and settings.seed is None
            else processes.collect(resolve_seed(settings.seed))[0]
        )
        stream = generator(derive_seed(processes.seed(seed), action.grid.steps), model.device)
        state, spread = dispersed(action, chains, stream)
        kernels: Any = self.kernel or processes.from_first(
            lambda: default_kernels(action, state.x, spread)
        )
        moves = [kernel.bind(action, stream, bool(settings.compile)) for kernel in kernels]
        assert model.schedule.outputs is not None
        tally = Tally(action, model.schedule.outputs, self.observables or {})
        run, chains = runs.Run(moves, state, tally, self.warmup, processes), chains * processes.size
        described = {
            "kernel": repr(kernels),
            "chains": chains,
            "processes": processes.size,
            "dtype": str(model.dtype),
            "warmup": self.warmup,
            "steps": action.grid.steps,
            "seed": str(seed),
            "outputs": f"{len(run.tally.nodes)} at nodes that sum to {int(run.tally.nodes.sum())}",
            "observables": ", ".join(run.tally.observables),
        }
        if stored and path:
            run.resume(stored, path, described)
        log_dir = None if self.log_dir is None else Path(self.log_dir, folder)
        verdict = run.complete(
            self.draws, settings.tol**-2, settings.progress, log_dir, path, described
        )
        return (
            run,
            verdict,
            dataclasses.replace(self, kernel=kernels, chains=chains, draws=len(run.tally)),
        )


def _step_error(
    coarse: tuple[Draws, Verdict] | None, fine: Draws, verdict: Verdict
) -> tuple[Tensor, float]:
    """The bias of the means, and its typical size and that of the spreads' bias, in spreads."""
    if coarse is None:
        return 0 * fine.centre, math.inf
    before = coarse[0]
    bias = (before.centre - fine.centre) / (_RATIO - 1)
    widening = (before.variance.sqrt() - fine.variance.sqrt()) / (_RATIO - 1)
    squares = bias**2 + widening**2 - 1.5 * (before.sampling + fine.sampling) / (_RATIO - 1) ** 2
    shares = (squares / fine.variance)[fine.variance > 0]
    return bias, float(shares.mean().nan_to_num(0).clamp(min=0).sqrt())


def _result(
    run: runs.Run,
    verdict: Verdict,
    method: PathMCMC,
    dt: float,
    draws: Draws,
    bias: Tensor,
    excess: float,
    tol: float,
    given: int | None,
) -> SampledPosterior:
    model, good, trouble = run.action.model, verdict.converged, None
    if not good.all():
        trouble = (
            f"The chains have not converged: R-hat is {verdict.r_hat.max():.3g} and the effective "
            f"sample size {verdict.ess.min():.0f}. Raise `draws` or `warmup`, or change `kernel`"
        )
    elif excess > 2 * tol:
        size = "unknown" if math.isinf(excess) else f"about {excess:.0%} of the spread"
        trouble = (
            f"The work limit came first: the step's error is {size}. Give `dt`, or a looser `tol`"
        )
    elif not given and 1.2 * verdict.ess.min() < tol**-2:
        trouble = f"The work limit came first: the effective sample size is {verdict.ess.min():.0f}"

    def masked(error: Tensor, lead: int = 0) -> Tensor:
        return torch.where(
            good.view(good.shape + (1,) * (error.ndim - good.ndim - lead)), error, math.inf
        )

    diagnostics = {
        "ess": verdict.ess,
        "r_hat": verdict.r_hat,
        "autocorrelation_time": len(run.tally) * draws.kept.shape[2] / (2 * verdict.ess),
        "acceptance": [move.report()["acceptance"] for move in run.moves],
        "draws": len(run.tally),
        "steps": run.action.grid.steps,
        "last_paths": model.confine(run.state.x),
    }
    for move in run.moves:
        diagnostics |= {
            name: value for name, value in move.report().items() if name != "acceptance"
        }
    return SampledPosterior(
        None,  # type: ignore[arg-type]
        None,
        good,
        run.tally.times.cpu(),
        method,
        dt,
        smoothed=draws,
        diagnostics=diagnostics,
        trouble=trouble,
        mean_error=draws.shaped(masked((draws.sampling + bias**2).sqrt(), 1)),
        draws=draws.shaped(draws.kept),
        observables={
            name: dataclasses.replace(value, error=masked(value.error))
            for name, value in verdict.observables.items()
        },
    )
