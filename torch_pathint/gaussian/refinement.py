"""Minima of the action on grids that halve, until their limit is known to the tolerance."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_pathint.gaussian.action import Action, StepExpansion
from torch_pathint.gaussian.newton import minimise
from torch_pathint.gaussian.search import (
    MAX_NUMBERS,
    duplicates,
    misfits,
    path_numbers,
    resting,
    search,
    select,
)
from torch_pathint.model.model import Model
from torch_pathint.numerics.arrays import check_size
from torch_pathint.numerics.extrapolation import GRIDS, extrapolation_error, path_error
from torch_pathint.numerics.matrices import diagonal
from torch_pathint.numerics.resampling import identity
from torch_pathint.numerics.scan import interleave
from torch_pathint.posterior import Settings

_RESOLVED = 2.0  # the most that a step may be, in units of the fastest time scale
_SEARCHES = 4
_REFINED_NUMBERS = 2**24


@dataclass
class Minima:
    """The same minima on the last few grids, coarsest first. `real` is `(n, *batch)`."""

    levels: list[tuple[Action, StepExpansion]]
    real: Tensor
    dt: float
    halvings: int = 0
    error: float = 0.0

    def halve(self) -> None:
        action, here = self.levels[-1]
        early, late = here.ends.force.chunk(2)
        x = interleave(here.x, (here.x[:-1] + here.x[1:]) / 2)
        p = torch.cat([here.p[:1], interleave(here.p[1:] + early / 2, here.p[1:] - late / 2)])
        action = action.halved()
        here, done = minimise(action, x, p)
        self.real = self.real & done & ~duplicates(here, self.real & done)
        self.levels = [*self.levels[1 - GRIDS :], (action, here)]
        self.halvings += 1
        if len(done) > 1 and not (done.all() and self.real[0].all()):
            order = torch.where(self.real, identity(done), self.real.int().argmax(0))
            self.real = self.real & (order == identity(done))
            self.levels = [(action, select(action, here, order)) for action, here in self.levels]

    @property
    def found(self) -> Tensor:
        """Whether each batch member has a minimum."""
        return self.real.any(0)


def find_minima(
    model: Model,
    settings: Settings,
    starts: int | None,
    halvings: int | None,
    estimate: Callable[[Action, StepExpansion], Tensor],
) -> Minima:
    """Search on a grid that resolves the dynamics, and follow the minima to finer ones."""
    euler = settings.scheme == "euler" or model.period is not None
    free = settings.dt is None
    dt = settings.dt or model.schedule.first_step(
        32 if model.origin.numel() * model.dim <= 64 else 8
    )
    searches = 0
    while True:
        action = Action(
            model, model.schedule.grid(dt), euler, bool(settings.compile), settings.slack
        )
        remedy = "Use a longer `dt` or a smaller batch, or `Particles()`."
        check_size("The Gaussian approximation", path_numbers(action), remedy, MAX_NUMBERS)
        may_shrink = free and path_numbers(action) * 8 <= _REFINED_NUMBERS
        stiffest = (_RESOLVED / 4 if euler else _RESOLVED) if may_shrink else math.inf
        rest = resting(action)
        excess = float(rest.stiffness.max()) / stiffest
        if excess <= 1:
            here, real = search(action, rest, starts, stiffest)
            excess = float((here.stiffness * real).max()) / stiffest
        if excess <= 1:
            minima = Minima([(action, here)], real, dt)
            _follow(minima, settings.tol, halvings if free or halvings else 0, estimate)
            searches += 1
            # A grid that had to be halved often may have hidden the best minimum from the search.
            excess = 2.0 ** (minima.halvings + 1 - GRIDS)
            doubt = searches == 1 and excess > 1 and misfits(*minima.levels[-1])
            settled = minima.found.all() and not doubt
            if settled or not may_shrink or searches == _SEARCHES or model.linear:
                return minima
        shrink = 2 ** math.ceil(math.log2(min(16, max(2, excess))))
        dt = float(action.grid.lengths.max()) / shrink


def _follow(
    minima: Minima,
    tol: float,
    halvings: int | None,
    estimate: Callable[[Action, StepExpansion], Tensor],
) -> None:
    if halvings is not None:
        for _ in range(halvings):
            minima.halve()
        return
    order = 1 if minima.levels[0][0].euler else 2
    known: dict[int, Tensor] = {}
    while minima.found.any():
        minima.halve()
        if len(minima.levels) < GRIDS:
            continue
        for action, here in minima.levels:
            if action.grid.steps not in known:
                known[action.grid.steps] = estimate(action, here)
        log_z = [known[action.grid.steps] for action, _ in minima.levels]
        paths = [here for _, here in minima.levels]
        # A momentum this small moves the path by a tenth of the noise's own spread.
        slight = 0.1 * diagonal(paths[0].noise).sum(0).amax(-1).rsqrt()
        errors = [
            extrapolation_error(log_z, order),
            extrapolation_error([here.action for here in paths], order),
            path_error([here.x[:: 2**k] for k, here in enumerate(paths)], order),
            path_error([here.departure[:: 2**k] for k, here in enumerate(paths)], order, slight),
        ]
        if minima.levels[0][0].model.timed:  # otherwise resolving the mode resolves its width too
            covs = [here.solved.cov[:: 2**k].flatten(-2) for k, here in enumerate(paths)]
            errors.append(path_error(covs, order))
        share = torch.where(minima.real, log_z[-1], -torch.inf).softmax(0)
        minima.error = float((torch.stack(errors).amax(0) * share).nansum(0).max())
        too_large = 2 * len(share) * path_numbers(minima.levels[-1][0]) > _REFINED_NUMBERS
        if minima.error <= tol or too_large or minima.halvings >= 12:
            return
