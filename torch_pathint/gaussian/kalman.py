"""`Kalman`: the filter and smoother, exact for linear problems and extended for others."""

import contextlib
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from torch_pathint.errors import DivergenceError, NonFiniteError
from torch_pathint.gaussian.extended import Extended, WideExtended
from torch_pathint.gaussian.linearisation import Linearisation
from torch_pathint.gaussian.opening import Carried
from torch_pathint.gaussian.passes import Pass, refined
from torch_pathint.gaussian.series import Series
from torch_pathint.model.model import Model
from torch_pathint.numerics import links
from torch_pathint.numerics.arrays import compact, count
from torch_pathint.numerics.augmented import Augmented, Source
from torch_pathint.numerics.derivatives import refuse_gradient
from torch_pathint.numerics.linear_chain import Deferred, LinearChain
from torch_pathint.numerics.links import Observed
from torch_pathint.numerics.matrices import mv, total
from torch_pathint.numerics.rounding import ROUNDING
from torch_pathint.numerics.scan import rows
from torch_pathint.numerics.timegrid import TimeGrid
from torch_pathint.posterior import Method, Posterior, Settings

_CANCELLING = 1e9  # a doubt that would leave log Z with too few digits
_WIDE = 1e6  # a strain of the start that would leave the moments and draws with too few
_FLAT = 1e12  # a strain of the costs that would leave a gradient with too few
_MARGIN = 100  # on the doubt of the start, which a short series can do without at little cost
_BLOCK, _WIDE_BLOCK = 64, 16  # observed numbers; the blocks of `Augmented` share no matrices


@dataclass(frozen=True, repr=False)
class Kalman(Method):
    """The Kalman filter and smoother, in continuous time.

    It is exact, and parallel in time, when the drift and the operator are linear, the noise does
    not depend on x, and the costs are quadratic. A quadratic potential is a continuous observation
    (Kalman-Bucy). Other problems get the extended filter, whose `log_z_error` is None.
    The start may be as wide as one likes, and `log_z_error` includes rounding.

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
        return self._run(model, settings, measure=True)

    def log_z(self, model: Model, settings: Settings) -> Tensor:
        return self._run(model, settings, measure=False).log_z

    def _run(self, model: Model, settings: Settings, measure: bool) -> Posterior:
        model.require_smooth("`Kalman`", settings.scheme)
        model.require_gaussian_start("`Kalman`")
        euler = settings.scheme == "euler" or model.period is not None
        order = 2 if model.linear and not euler else 1
        dt = settings.dt or model.schedule.first_step(64 if model.linear else 16)
        sweep = _extended if not model.linear else _series if Series.suits(model) else _exact
        return refined(self, model, settings, dt, order, partial(sweep, model, euler, measure))


# Each pass first tries covariances, which are quick. If it finds that they lose digits, it takes
# the augmented filter, whose rounding it may then `measure`.


def _series(model: Model, euler: bool, measure: bool, grid: TimeGrid, _: Pass | None) -> Pass:
    series = Series(model, grid, euler)
    x = series.x.expand(grid.steps + 1, 1, *model.origin.shape)
    first, *parts = series.parts(_BLOCK)
    (rest, log_scale), doubt = links.reduce_parts([part.scaled() for part in parts])
    whole, own = links.doubted_join(first.scaled(), (rest, log_scale))
    if _holds(series, series.x, rest.curvature, doubt + own + first.strain[0], whole[1]):
        chain: LinearChain = Deferred(lambda: series.links().scaled()[0], x.shape)
        return _pass(grid, x, chain, whole[1][0], [first, *parts], ROUNDING * (doubt + own))

    opening = series.opening(series.x)
    chain = Augmented(lambda: [opening.before(series.links())], opening.source, costs=False)
    # If the data narrow the start in all directions, one link can still stand for all the rest.
    summary = Observed.nowhere(rest, 0)._replace(log_scale=log_scale)
    short = Augmented(lambda: [opening.link, summary], opening.source, costs=True)
    strain = short.cost_strain + links.strain(opening.link.link.noise, rest.curvature)[0]
    own = (1 + strain) * (1 + (short.log_z - log_scale[0]).detach().abs())
    if (doubt + _MARGIN * own < _CANCELLING).all():
        return _pass(grid, x, chain, short.log_z, [opening.link, *parts], ROUNDING * (doubt + own))

    parts = [opening.link, *series.parts(_WIDE_BLOCK)[1:]]
    if not all(part.values.sum().isfinite() for part in parts):
        series.links()  # raises, and names the observation
    return _augmented(series, x, parts, opening.source, measure)._replace(chain=chain)


def _exact(model: Model, euler: bool, measure: bool, grid: TimeGrid, _: Pass | None) -> Pass:
    linearisation = Linearisation(model, grid, euler)
    x = model.origin.double().expand(grid.steps + 1, 1, *model.origin.shape)
    found = linearisation.about(x)
    size = found.log_scale.abs().sum(0) + found.values.square().sum((0, -1)) / 2
    if not size.max() < _CANCELLING / 1000:
        x = x + _solved(linearisation, x, found, measure=False).chain.mean.detach()
        found = linearisation.about(x)
    solved = _solved(linearisation, x, found, measure)
    if linearisation.costs:
        _require_finite(solved.chain.definite)
    return solved


def _solved(linearisation: Linearisation, x: Tensor, found: Observed, measure: bool) -> Pass:
    link, log_scale = found.scaled()
    chain = LinearChain(link)
    log_z, curvature = log_scale.sum(0) + chain.log_z, chain.future.curvature
    doubt = links.doubt(link.noise, curvature, chain.gains).sum(0)
    if _holds(linearisation, x[:1], curvature[:1], doubt + found.strain[0], log_z):
        return _pass(linearisation.grid, x, chain, log_z, [found], ROUNDING * doubt)
    opening = linearisation.opening(x[:1])
    return _augmented(linearisation, x, [opening.before(found)], opening.source, measure)


def _extended(
    model: Model, euler: bool, measure: bool, grid: TimeGrid, coarser: Pass | None
) -> Pass:
    guess = coarser and coarser.x.repeat_interleave(2, 0)[:-1]
    if not (coarser and isinstance(coarser.chain, Augmented)):
        with contextlib.suppress(NonFiniteError):  # lost digits may be the cause
            x, found, law = (extended := Extended(model, grid, euler)).run(guess)
            link, log_scale = found.scaled()
            before, later = rows(law, slice(-1)), links.weight_of(rows(link, slice(1, None)))
            gains = links.log_tilt(links.unweighted(before.cov, before.mean, before.cov), later)
            log_z = log_scale.sum(0) + gains.sum(0)
            doubt = links.doubt(before.cov, later.curvature, gains).sum(0)
            sharpest = later.curvature.amax(0, keepdim=True)
            if _holds(extended, x[:1], sharpest, doubt + found.strain[0], log_z):
                return _pass(grid, x, LinearChain(link), log_z, [found], ROUNDING * doubt)
    x, found, _ = (wide := WideExtended(model, grid, euler)).run(guess)
    return _augmented(wide, x, [found], wide.source, measure)


def _holds(
    linearisation: Linearisation, x: Tensor, curvature: Tensor, doubt: Tensor, log_z: Tensor
) -> bool:
    """Whether covariances kept enough digits. `curvature` is what later weights put on x(t0)."""
    if isinstance(linearisation.model.start, Carried):
        return False
    mild = linearisation.start_strain(x, curvature) < _WIDE
    return bool((mild & (doubt < _CANCELLING) & log_z.isfinite()).all())


def _augmented(
    linearisation: Linearisation, x: Tensor, parts: list[Observed], source: Source, measure: bool
) -> Pass:
    chain = Augmented(lambda: parts, source, linearisation.costs)
    _require_finite((log_z := chain.log_z).isfinite())
    if linearisation.costs and log_z.requires_grad and (chain.cost_strain > _FLAT).any():
        reason = (
            "Rounding would swamp the gradient of log Z: the costs leave a very wide `start` free "
            "in some direction. Narrow it, or state them as `Observations` with `std`"
        )
        log_z = refuse_gradient(log_z, 1, reason)
    return _pass(linearisation.grid, x, chain, log_z, parts, chain.rounding if measure else 0.0)


def _pass(
    grid: TimeGrid,
    x: Tensor,
    chain: LinearChain,
    log_z: Tensor,
    parts: list[Observed],
    rounding: Tensor | float,
) -> Pass:
    """To the `rounding` of solving for log Z, this adds that of making the `parts` about `x`.

    That grows with the misfit, for which the size of log Z per observed number stands.
    """
    log_z, size = log_z.expand_as(x[0, ..., 0]), compact(x.detach()).abs().amax(0, keepdim=True)
    strain = sum((part.strain + total(mv(part.rows.detach().abs(), size))).sum(0) for part in parts)
    numbers = sum(len(part.values) * max(1, part.values.shape[-1]) for part in parts)
    rounding = rounding + ROUNDING * strain * (1 + log_z.detach().abs() / numbers)
    return Pass(grid, x, chain, log_z, rounding[0])


def _require_finite(fine: Tensor) -> None:
    if not fine.all():
        raise DivergenceError(
            "Z is not finite. Either a negative `potential` or `terminal` outgrows the noise, or "
            "the spread of the paths is too wide for float64 beside the weights"
        )
