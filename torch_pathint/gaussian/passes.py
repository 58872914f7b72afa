"""Filtering on grids that halve, until the extrapolation to continuous time has settled."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_pathint.errors import DivergenceError
from torch_pathint.gaussian.paths import Level, Mixture, Smoother
from torch_pathint.model.model import Model
from torch_pathint.numerics.arrays import check_size
from torch_pathint.numerics.extrapolation import GRIDS, extrapolate, extrapolation_error, path_error
from torch_pathint.numerics.linear_chain import LinearChain
from torch_pathint.numerics.timegrid import TimeGrid
from torch_pathint.posterior import Posterior, Settings

MAX_NUMBERS = 2**27  # nodes x batch x d^2
_MAX_HALVINGS = 9
_LINEAR_TOL = 1e-7  # a linear problem refines in parallel, so accuracy is cheap


class Pass(NamedTuple):
    """On one grid: a reference path, the chain of deviations from it, and log Z `(1, *batch)`."""

    grid: TimeGrid
    x: Tensor
    chain: LinearChain
    log_z: Tensor
    rounding: Tensor | float = 0.0  # the error of log Z, `(*batch,)`


def refined(
    method: Any,
    model: Model,
    settings: Settings,
    dt: float,
    order: int,
    sweep: Callable[[TimeGrid, Pass | None], Pass],
) -> Posterior:
    """The result of a method that has `halvings`, and whose error falls as dt^order.

    `sweep` is given a grid, and the pass on the one before it if there was any.
    """
    fixed = settings.dt is not None or (order == 2 and not model.timed)
    halvings = 0 if model.period or (fixed and not method.halvings) else method.halvings
    tol = settings.tol
    if order == 2 and model.resolution == torch.float64:
        tol = min(tol, _LINEAR_TOL)
    grid, done = model.schedule.grid(dt), 0
    passes: list[Pass] = []
    error = worst = torch.zeros(model.batch, dtype=torch.float64, device=model.device)
    while True:
        size = (grid.steps + 1) * model.origin.numel() * model.dim
        check_size("The smoother", size, "Use a longer `dt`.", MAX_NUMBERS)
        last = done == (_MAX_HALVINGS if halvings is None else halvings) or 8 * size > MAX_NUMBERS
        try:
            if halvings is None or halvings - done < GRIDS or 2**GRIDS * 8 * size > MAX_NUMBERS:
                passes = [*passes[1 - GRIDS :], sweep(grid, passes[-1] if passes else None)]
        except DivergenceError:
            if last or model.linear:
                raise
            passes = []
        if halvings is None and len(passes) == GRIDS:
            error = extrapolation_error([one.log_z[0].detach() for one in passes], order)
            means = [(one.x + one.chain.mean).detach()[:: 2**k] for k, one in enumerate(passes)]
            covs = [one.chain.cov.detach()[:: 2**k].flatten(-2) for k, one in enumerate(passes)]
            worst = error.maximum(path_error(means, order)[0]).maximum(path_error(covs, order)[0])
            last = last or bool((worst <= tol).all())
        if last:
            break
        grid, done = grid.halved(), done + 1

    rounding = torch.zeros_like(error) + sum(one.rounding for one in passes)
    reliable = worst.maximum(rounding) <= settings.tol
    missed = f"The work limit came first: the step's error is {worst.max():.3g}, above `tol`"
    if rounding.max() > worst.max():
        missed = (
            f"Rounding leaves an error of {rounding.max():.3g} in log Z, above `tol`: the spreads "
            "or the values differ too much in size. Narrow the widest, or widen the narrowest"
        )
    times = (
        passes[0].grid.plot_times(127) if model.schedule.outputs is None else model.schedule.outputs
    )
    levels = [Level(one.grid, one.x, one.chain) for one in passes]
    log_z = extrapolate([one.log_z for one in passes], order)
    law = model, times, levels, order, torch.ones_like(log_z)
    return Posterior(
        log_z[0],
        (error + rounding + torch.finfo(model.stated).eps * log_z[0].detach().abs())
        if model.linear
        else None,
        reliable,
        times,
        replace(method, halvings=done),
        dt,
        smoothed=Smoother(*law),
        filtered=Mixture(*law),
        diagnostics={"extended": not model.linear, "steps": grid.steps},
        trouble=None if reliable.all() else missed,
    )
