"""The choice of step and number of particles."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torch_pathint.chain import Chain
from torch_pathint.errors import DivergenceError, ExtinctionError
from torch_pathint.model.model import Model
from torch_pathint.particles.history import Filter
from torch_pathint.particles.smc import Run
from torch_pathint.posterior import Settings

FEWEST = 2**14  # in a final run at tol = 0.01, so that moments are good to about tol spreads
EXPLORING = 2**11  # while a guided run looks for its step
FIRST_STEPS = 16
MAX_STEPS = 2**17  # beyond those that the observations force
MAX_STATE = 2**22  # particles x batch x coordinates
MAX_WORK = 4 * 10**9  # the same, times plain steps


def refine(
    attempt: Callable[[float, int], Run],
    model: Model,
    given: int | None,
    hint: float | None,
    settings: Settings,
) -> tuple[Run, Tensor]:
    """A run that meets `tol` or the work limit, and the bias in log Z that its step leaves.

    The bias is read from a second run on a coarser grid. Where that bias, or the like for the
    moments, stands clear of the noise and matters, the step shrinks. Otherwise n grows. `hint` is a
    step at which the guide is known to work.
    """
    tol, processes = settings.tol, settings.processes
    size = model.origin.numel() / processes.size  # for each particle, in one process
    usual = min(round(FEWEST * (0.01 / max(tol, 0.01)) ** 2), int(MAX_STATE / (4 * size)))
    fewest = given or (2 if model.deterministic else max(256, usual))
    n = fewest if given or hint is None else min(fewest, EXPLORING)
    coarse_dt = settings.dt or hint or model.schedule.first_step(FIRST_STEPS)
    compare = settings.dt is None and not (model.exact_steps and (hint is None or model.linear))
    cost = 1 if hint is None else 5 if model.event is None else 25  # of a step, beside a plain one
    coarse: Run | None = None
    # Two runs may agree by chance, so the pair before them sets a floor under the bias.
    least = torch.zeros_like(model.origin[..., 0])
    while True:
        dt, ratio = _finer(model, coarse_dt, settings.scheme) if compare else (coarse_dt, 1.0)
        spare = MAX_WORK / (cost * n * size * model.schedule.grid(dt).steps)
        may_shrink = compare and model.span / dt < MAX_STEPS
        may_shrink = may_shrink and (spare >= 4 or (not given and n > EXPLORING))
        try:
            if compare and (coarse is None or (coarse.n < n and _noisy(coarse, tol))):
                coarse = attempt(coarse_dt, n)
            fine = attempt(dt, n)
        except DivergenceError:
            if not may_shrink:
                raise
            coarse, coarse_dt = None, dt
            continue
        except ExtinctionError:
            if given or min(spare, MAX_STATE / (n * size)) < 8:
                raise
            coarse, n = None, 8 * n
            continue
        bias = 0 * fine.variance if coarse is None else (coarse.log_z - fine.log_z) / (ratio - 1)
        bias = bias.abs().maximum(least) * (not model.exact_steps)  # else only variances differ
        if (
            coarse
            and may_shrink
            and all(processes.collect(_too_coarse(coarse, fine, ratio, tol, least)))
        ):
            least = _clear_gap(coarse, fine) / (ratio - 1) / ratio**2
            coarse, coarse_dt, n = fine, dt, n if spare >= 4 else max(2, n // 4)
            continue
        excess = float(((fine.variance + bias.square()) / tol**2).max())
        if given or not fine.complete or (excess <= 1 and fine.reliable.all() and n >= fewest):
            return fine, bias
        wanted = min(16.0, max(2.0, 1.3 * excess)) if fine.reliable.all() else 16.0
        growth = min(max(wanted, fewest / n), spare, MAX_STATE / (n * size))
        if growth < 1.5:
            return fine, bias
        n = 256 * math.ceil(n * growth / 256)


def _noisy(run: Run, tol: float) -> bool:
    return bool(((run.variance > tol**2) | ~run.reliable).any())


def _clear_gap(coarse: Run, fine: Run) -> Tensor:
    """How much of the difference in log Z noise cannot explain."""
    excess = (coarse.log_z - fine.log_z).abs() - 4 * (coarse.variance + fine.variance).sqrt()
    return excess.clamp(min=0) * (coarse.reliable & fine.reliable)


def _too_coarse(coarse: Run, fine: Run, ratio: float, tol: float, least: Tensor) -> bool:
    """Whether two runs, whose biases are in the given ratio, call for a shorter step."""
    # A guide follows psi better in shorter steps, which can pay for themselves.
    costs = [run.variance.max() * run.rollout.n * run.rollout.grid.steps for run in (coarse, fine)]
    if fine.rollout.guide is not None and _noisy(fine, tol) and costs[1] < costs[0]:
        return True
    if fine.rollout.model.exact_steps:
        return False
    if (least > tol / 2).any():
        return True
    gap, noise = (
        (coarse.log_z - fine.log_z) * fine.reliable,
        (coarse.variance + fine.variance).sqrt(),
    )
    shift, shift_noise = _moment_shift(coarse, fine)
    limit = tol * (ratio - 1)
    return _clear(gap, noise, limit / 2) or _clear(
        shift * fine.reliable[..., None], shift_noise, limit
    )


def _finer(model: Model, dt: float, scheme: str | None) -> tuple[float, float]:
    """A step that leaves about a quarter of the bias, and the ratio of the two biases.

    Halving `dt` may not be enough, since it does nothing where observations are closer still.
    """

    def bias(dt: float) -> float:
        chain = Chain(model, dt, scheme)
        return float((chain.grid.lengths ** (1 + chain.order)).sum())

    coarse = bias(dt)
    while (ratio := coarse / bias(dt := dt / 2)) < 3:
        pass
    return dt, ratio


def _moment_shift(coarse: Run, fine: Run) -> tuple[Tensor, Tensor]:
    """How far the filter's mean and spread differ, in units of its spread; and the noise."""
    model = fine.rollout.model
    shared = fine.rollout.grid.times[-1:]
    if (
        model.schedule.outputs is not None
        and fine.kept
        and coarse.kept
        and fine.rollout.guide is None
    ):
        shared = torch.cat([model.schedule.outputs, shared])

    def moments(run: Run) -> Tensor:
        found = Filter(model, run.rollout.grid.nodes(shared).tolist(), lambda: run)
        return torch.stack([found.mean, found.std]).reshape(2, len(shared), *model.batch, -1)

    before, after = moments(coarse), moments(fine)
    scale = after[1] + 0.1 * after[0].abs() + torch.finfo(after.dtype).tiny
    noise = (1 / coarse.least_ess + 1 / fine.least_ess + coarse.variance + fine.variance).sqrt()
    noise = noise * math.sqrt(fine.n / fine.rollout.n)  # the moments are of one process's share
    return (before - after) / scale, 2 * noise[..., None] * after[1] / scale


def _clear(values: Tensor, noise: Tensor, limit: float) -> bool:
    """Whether any value exceeds both the limit and what noise would give among so many."""
    chance = 2 + math.sqrt(2 * math.log(values.numel()))
    return bool(((values.abs() > limit) & (values.abs() > chance * noise)).any())
