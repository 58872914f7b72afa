"""`MomentClosure`: the filter's equations for the mean and covariance, closed on a family."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from torch_pathint.chain import resolving_step, step_times
from torch_pathint.closures.wells import Family, Law, Wells
from torch_pathint.errors import DivergenceError, UnsupportedProblemError
from torch_pathint.gaussian.kalman import Kalman
from torch_pathint.gaussian.passes import Pass, refined
from torch_pathint.model.model import Model, check_finite
from torch_pathint.numerics import links
from torch_pathint.numerics.arrays import count
from torch_pathint.numerics.derivatives import taylor
from torch_pathint.numerics.linear_chain import LinearChain
from torch_pathint.numerics.links import Link, Weight
from torch_pathint.numerics.matrices import dot, mm, mv, negative_part, range_inverse, root
from torch_pathint.numerics.quadrature import normal_rule, small_rule
from torch_pathint.numerics.timegrid import TimeGrid
from torch_pathint.posterior import Method, Posterior, Settings
from torch_pathint.reporting.progress import progress_bar

MAX_WELL_DIM = 12  # Newton's method on the moments costs d^6
_RECENTRINGS = 6


@dataclass(frozen=True, repr=False)
class MomentClosure(Method):
    """The filter and smoother, with every average taken under a law that its two moments decide.

    It is exact for a linear problem. Otherwise `log_z_error` is None.

    Args:
        wells: 1 closes on a Gaussian. More closes on a mixture, fitted to the wells of the
            unweighted process, times the exponential of a quadratic.
        halvings: as for `Gaussian`.

    >>> from torch_pathint import solve, systems
    >>> round(float(solve(systems.double_well(), MomentClosure()).mean[-1]), 1)
    -0.8
    """

    wells: int | Wells = 1
    halvings: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.wells, Wells):
            object.__setattr__(self, "wells", count("wells", self.wells))
        if self.halvings is not None:
            object.__setattr__(self, "halvings", count("halvings", self.halvings, least=0))

    def run(self, model: Model, settings: Settings) -> Posterior:
        model.require_smooth("`MomentClosure`", settings.scheme)
        if model.linear:  # the law stays Gaussian, and the closed equations are Kalman's
            post = Kalman(self.halvings).run(model, settings)
            return replace(post, method=replace(self, halvings=post.method.halvings))  # type: ignore[attr-defined]
        model.require_density("`MomentClosure`")
        model.require_gaussian_start("`MomentClosure`")
        dt = settings.dt or resolving_step(model, 0.6)
        wells = self.found_wells(model, dt)
        sweep = partial(_filter, model, wells, settings.progress)
        return refined(replace(self, wells=wells), model, settings, dt, 1, sweep)

    def found_wells(self, model: Model, dt: float) -> int | Wells:
        if self.wells != 1 and model.dim > MAX_WELL_DIM:
            raise UnsupportedProblemError(
                f"Several wells need at most {MAX_WELL_DIM} dimensions. Use `MomentClosure()`"
            )
        if isinstance(self.wells, Wells) or self.wells == 1:
            return self.wells
        return Wells.find(model, self.wells, min(dt, resolving_step(model)))


def _gaussian(mean: Tensor, cov: Tensor) -> Law:
    return Law(torch.zeros_like(mean[None, ..., 0]), mean[None], cov[None])


def _points(law: Law, rule: Callable[[int], tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Quadrature points `(q, K, *batch, d)`, and their weights within a component."""
    z, weights = (value.to(law.means) for value in rule(law.means.shape[-1]))
    z = z.view(len(z), *[1] * law.log_weights.ndim, -1)
    return law.means + mv(root(law.covs), z), weights.view(z.shape[:-1])


def _centred(x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    mean = (weights[..., None] * x).sum((0, 1))
    return mean, x - mean


def _product(a: Tensor, b: Tensor, weights: Tensor) -> Tensor:
    return torch.einsum("qk...i,qk...j->...ij", weights[..., None] * a, b)


def _checked(name: str, value: Tensor, t: Tensor, x: Tensor) -> Tensor:
    if not value.sum().isfinite():
        if not x.abs().max() < 1e10:
            raise DivergenceError(f"The moments overflowed by t = {t:.10g}; use a shorter `dt`")
        check_finite(name, value, float(t), x)
    return value


def _moved(model: Model, times: Tensor, law: Law) -> tuple[Tensor, Tensor, Tensor]:
    """The mean and covariance after an Euler step, and the covariance with the state before."""
    (x, weights), (t, _, dt) = _points(law, normal_rule), times
    weights, moved = weights * law.log_weights.exp(), x
    if model.drift is not None:
        moved = x + _checked("drift", model.drift(t, x), t, x) * dt
    nu = model.diffusion.covariance(model.diffusion(t, x))
    if model.diffusion.term is not None:
        nu = (_checked("diffusion", nu, t, x) * weights[..., None, None]).sum((0, 1))
    mean, y = _centred(moved, weights)
    return mean, _product(y, y, weights) + nu * dt, _product(y, _centred(x, weights)[1], weights)


def _weighed(
    log_weight: Callable[[Tensor], Tensor], law: Law, rounds: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The mean and covariance under a weight, and the log of its average.

    A sharp weight would fall between the law's own points. So a quadratic stands in for it, which
    is integrated exactly, and quadrature about the result corrects for the difference.
    """
    zero, near = torch.zeros_like(law.means), law
    prior = Link(0 * law.covs, zero, law.covs, zero, 0 * law.covs)
    for _ in range(rounds):
        x, weights = _points(near, small_rule)
        slope, hessian = (
            torch.tensordot(weights.flatten(), part, 1) for part in taylor(log_weight, x)[1:]
        )
        curvature = negative_part(-hessian) - hessian
        quadratic = Weight(slope + mv(curvature, near.means - law.means), curvature)
        tilted = links.tilt(prior, quadratic)
        near = Law(law.log_weights, law.means + tilted.offset, tilted.noise)
    x, weights = _points(near, normal_rule)
    y = x - law.means
    rest = log_weight(x) - dot(quadratic.slope - mv(curvature, y) / 2, y)
    logs = law.log_weights + links.log_tilt(prior, quadratic) + weights.log() + rest
    weights = (logs - (gain := logs.logsumexp((0, 1)))).exp()
    mean, y = _centred(x, weights)
    return mean, _product(y, y, weights), gain


def _log_weights(
    model: Model, grid: TimeGrid, times: Tensor, node: int, row: int | None
) -> list[tuple[Callable[[Tensor], Tensor], int]]:
    """The weights at a node, each with the number of rounds that `_weighed` needs for it."""
    (_, t, dt), seen, found = times[max(0, node - 1)], model.likelihood, []

    def add(name: str, function: Callable[[Tensor], Tensor], easy: bool) -> None:
        found.append((lambda x: _checked(name, function(x), t, x), 1 if easy else _RECENTRINGS))

    if node and (potential := model.potential):
        add(potential.name, lambda x: -potential(t, x) * dt, True)
    if seen and row is not None:
        rows = slice(row, row + 1)
        add(
            seen.name,
            lambda x: seen(x.flatten(0, 1)[None], rows).view(x.shape[:-1]),
            seen.quadratic,
        )
    if node == grid.steps and (terminal := model.terminal):
        add(terminal.name, lambda x: -terminal(t, x), terminal.traits.degree <= 2)
    return found


def _filter(
    model: Model, wells: int | Wells, progress: bool | None, grid: TimeGrid, _: Pass | None
) -> Pass:
    """The closed filter, and the linear chain that has its moments and those of its steps."""
    member = Family(wells, model) if isinstance(wells, Wells) else _gaussian
    times, rows = (
        step_times(model, grid, True),
        {n: k for k, n in enumerate(grid.observed.tolist())},
    )
    mean = model.start.mean.double().expand_as(model.origin)
    cov = model.start.cov.expand(*mean.shape, -1)
    cross, log_z, found = 0 * cov, torch.zeros_like(mean[..., 0]), []
    for node in progress_bar(range(grid.steps + 1), "moments", progress):
        if node:
            mean, cov, cross = _moved(model, times[node - 1], member(mean, cov))
        before = mean, cov, cross
        for log_weight, rounds in _log_weights(model, grid, times, node, rows.get(node)):
            mean, cov, gain = _weighed(log_weight, member(mean, cov), rounds)
            log_z = log_z + gain
        found.append((mean, cov, *before))
    x, cov, predicted, spread, cross = (
        torch.stack(part)[:, None] for part in zip(*found, strict=True)
    )
    if not (cov.isfinite().all() and log_z.isfinite().all()):
        raise DivergenceError("The moments overflowed; use a shorter `dt`")
    precision, prior, offset = range_inverse(cov), range_inverse(spread), predicted - x
    transition = mm(cross, precision.roll(1, 0))
    step = Link(transition, offset, spread - mm(transition, cross.mT), 0 * x, 0 * cov)
    chain = LinearChain(links.tilt(step, Weight(-mv(prior, offset), precision - prior)))
    return Pass(grid, x, chain, log_z[None])
