"""`Kalman`: the filter and smoother, exact for linear problems and extended for others."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from torch_pathint.errors import DivergenceError
from torch_pathint.gaussian.extended import Extended
from torch_pathint.gaussian.linearisation import Linearisation
from torch_pathint.gaussian.passes import Pass, refined
from torch_pathint.gaussian.series import Series
from torch_pathint.model.model import Model
from torch_pathint.numerics.arrays import count
from torch_pathint.numerics.linear_chain import Deferred, LinearChain
from torch_pathint.numerics.timegrid import TimeGrid
from torch_pathint.posterior import Method, Posterior, Settings

_CANCELLING = 1e9  # terms that sum to more would leave log Z with too few digits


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
        model.require_gaussian_start("`Kalman`")
        euler = settings.scheme == "euler" or model.period is not None
        order = 2 if model.linear and not euler else 1
        dt = settings.dt or model.schedule.first_step(64 if model.linear else 16)
        sweep = _exact if model.linear else _extended
        return refined(self, model, settings, dt, order, partial(sweep, model, euler))


def _exact(model: Model, euler: bool, grid: TimeGrid, _: Pass | None) -> Pass:
    if Series.suits(model):
        series = Series(model, grid, euler)
        log_z, size = series.log_z()
        if (size < _CANCELLING).all() and log_z.isfinite().all():
            x = series.x.expand(grid.steps + 1, 1, *model.origin.shape)
            return Pass(
                grid, x, Deferred(lambda: series.whole[0], x.shape), log_z.expand_as(x[0, ..., 0])
            )
    linearisation = Linearisation(model, grid, euler)
    x = model.origin.double().expand(grid.steps + 1, 1, *model.origin.shape)
    links, log_scale = linearisation.about(x)
    if log_scale.abs().sum(0).max() > _CANCELLING / 1000:
        x = x + LinearChain(links).mean.detach()
        links, log_scale = linearisation.about(x)
    chain = LinearChain(links)
    log_z = log_scale.sum(0) + chain.log_z
    _require_finite(log_z.isfinite() & chain.definite)
    return Pass(grid, x, chain, log_z)


def _extended(model: Model, euler: bool, grid: TimeGrid, coarser: Pass | None) -> Pass:
    found = Extended(model, grid, euler).run(coarser and coarser.x.repeat_interleave(2, 0)[:-1])
    _require_finite((log_z := found.log_z).isfinite())
    return Pass(grid, found.x, LinearChain(found.link), log_z)


def _require_finite(fine: Tensor) -> None:
    if not fine.all():
        raise DivergenceError(
            "Z is not finite. Either a negative `potential` or `terminal` outgrows the noise, or "
            "an exact observation fixes something that has no noise; give it a positive `std`"
        )
