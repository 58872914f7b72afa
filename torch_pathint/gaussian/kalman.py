"""`Kalman`: the filter and smoother, exact for linear problems and extended for others."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from torch_pathint.errors import DivergenceError, UnsupportedProblemError
from torch_pathint.gaussian.linearisation import Linearisation
from torch_pathint.gaussian.paths import Fit, Mixture, Smoother
from torch_pathint.model.model import Model
from torch_pathint.numerics.arrays import check_size, count
from torch_pathint.numerics.extrapolation import GRIDS, extrapolate, extrapolation_error, path_error
from torch_pathint.numerics.linear_chain import LinearChain
from torch_pathint.numerics.timegrid import TimeGrid
from torch_pathint.posterior import Method, Posterior, Settings

MAX_NUMBERS = 2**27  # nodes x batch x d^2
_MAX_HALVINGS = 9
_LINEAR_TOL = 1e-7  # a linear problem refines in parallel, so accuracy is cheap


class _Pass(NamedTuple):
    grid: TimeGrid
    x: Tensor
    chain: LinearChain
    log_z: Tensor


@dataclass(frozen=True, repr=False)
class Kalman(Method):
    """The Kalman filter and smoother, in continuous time.

    It is exact, and parallel in time, when the drift and the operator are linear, the noise does
    not depend on x, and the costs are quadratic. A quadratic potential is a continuous observation
    (Kalman-Bucy). Other problems get the extended filter, whose `log_z_error` is None.

    Args:
        halvings: as for `Gaussian`.

    >>> from torch_pathint import Observations, Problem, solve
    >>> seen = Observations([1.0], [1.0], std=1.0)
    >>> post = solve(Problem(None, 1.0, [0.0], (0, 1), observations=seen), Kalman())
    >>> round(float(post.log_z), 5), round(float(post.mean[-1]), 5)
    (-1.51551, 0.5)
    """

    halvings: int | None = None

    def __post_init__(self) -> None:
        if self.halvings is not None:
            object.__setattr__(self, "halvings", count("halvings", self.halvings, least=0))

    def run(self, model: Model, settings: Settings) -> Posterior:
        model.require_smooth("`Kalman`", settings.scheme)
        if model.start.law is not None:
            raise UnsupportedProblemError(
                "`Kalman` needs a fixed or Gaussian `start`. Use `Gaussian()` or `Particles()`"
            )
        euler = settings.scheme == "euler" or model.period is not None
        order = 2 if model.linear and not euler else 1
        fixed = settings.dt is not None or (order == 2 and not model.timed)
        halvings = 0 if model.period or (fixed and not self.halvings) else self.halvings
        tol = settings.tol
        if order == 2 and model.dtype == torch.float64:
            tol = min(tol, _LINEAR_TOL)

        dt = settings.dt or model.schedule.first_step(64 if model.linear else 16)
        grid, done = model.schedule.grid(dt), 0
        passes: list[_Pass] = []
        error = worst = torch.zeros(model.batch, dtype=torch.float64, device=model.device)
        while True:
            size = (grid.steps + 1) * model.origin.numel() * model.dim
            check_size("The Kalman smoother", size, "Use a longer `dt`.", MAX_NUMBERS)
            last = (
                done == (_MAX_HALVINGS if halvings is None else halvings) or 8 * size > MAX_NUMBERS
            )
            try:
                passes = [*passes[1 - GRIDS :], _filter(model, grid, euler)]
            except DivergenceError:
                if last or model.linear:
                    raise
                passes = []
            if halvings is None and len(passes) == GRIDS:
                error = extrapolation_error([one.log_z[0].detach() for one in passes], order)
                means = [(one.x + one.chain.mean).detach()[:: 2**k] for k, one in enumerate(passes)]
                covs = [one.chain.cov.detach()[:: 2**k].flatten(-2) for k, one in enumerate(passes)]
                worst = error.maximum(path_error(means, order)[0]).maximum(
                    path_error(covs, order)[0]
                )
                last = last or bool((worst <= tol).all())
            if last:
                break
            grid, done = grid.halved(), done + 1

        reliable = worst <= settings.tol
        missed = f"The work limit came first: the step's error is {worst.max():.3g}, above `tol`"
        times = (
            passes[0].grid.plot_times(127)
            if model.schedule.outputs is None
            else model.schedule.outputs
        )
        fits = [Fit(one.x, one.chain, one.grid.nodes(times)) for one in passes]
        log_z = extrapolate([one.log_z for one in passes], order)
        law = model, times, fits, order, torch.ones_like(log_z)
        return Posterior(
            log_z[0].to(model.dtype),
            (error + torch.finfo(model.dtype).eps * log_z[0].detach().abs()).to(model.dtype)
            if model.linear
            else None,
            reliable,
            times,
            replace(self, halvings=done),
            dt,
            smoothed=Smoother(*law),
            filtered=Mixture(*law),
            diagnostics={"extended": not model.linear, "steps": grid.steps},
            trouble=None if reliable.all() else missed,
        )


def _filter(model: Model, grid: TimeGrid, euler: bool) -> _Pass:
    linearisation = Linearisation(model, grid, euler)
    if model.linear:
        x = model.origin.double().expand(grid.steps + 1, 1, *model.origin.shape)
        links, log_scale = linearisation.about(x)
        if log_scale.abs().sum(0).max() > 1e6:  # terms this large would cancel to too few digits
            x = x + LinearChain(links).mean.detach()
            links, log_scale = linearisation.about(x)
    else:
        x, links, log_scale = linearisation.track()
    chain = LinearChain(links)
    log_z = log_scale.sum(0) + chain.log_z
    if not (log_z.isfinite().all() and (not model.linear or chain.definite.all())):
        raise DivergenceError(
            "Z is not finite. Either a negative `potential` or `terminal` outgrows the noise, or "
            "an exact observation fixes something that has no noise; give it a positive `std`"
        )
    return _Pass(grid, x, chain, log_z)
