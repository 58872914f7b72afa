"""A model as a linear-Gaussian chain, by expanding its functions about a path."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from torch_pathint.chain import step_times
from torch_pathint.errors import DivergenceError, NonFiniteError
from torch_pathint.gaussian.action import before
from torch_pathint.gaussian.opening import Opening, pinned_start, split_start
from torch_pathint.gaussian.sights import Sight, refuse
from torch_pathint.model.model import Model, check_finite
from torch_pathint.model.term import Term
from torch_pathint.numerics import flows, links
from torch_pathint.numerics.augmented import entry
from torch_pathint.numerics.derivatives import linearise, taylor
from torch_pathint.numerics.linear_chain import Split
from torch_pathint.numerics.links import Link, Observed, Scaled, Weight
from torch_pathint.numerics.matrices import diagonal, mv, negative_part, plus_identity, total
from torch_pathint.numerics.scan import each, rows
from torch_pathint.numerics.timegrid import TimeGrid


class Linearisation:
    """Links for the deviation from a reference path `(nodes, 1, *batch, d)`.

    Link k leads to node k and holds every weight up to it. Within a step the linearised model is
    solved exactly, unless the Euler chain is asked for.
    """

    def __init__(self, model: Model, grid: TimeGrid, euler: bool) -> None:
        self.model, self.grid, self.euler, self.check = model, grid, euler, True
        self.times = step_times(model, grid, euler)

    def average(
        self, expand: Callable[[Tensor], tuple[Tensor, ...]], x: Tensor
    ) -> tuple[Tensor, ...]:
        """The values and derivatives that stand for a function near `x`: here, those at `x`."""
        return expand(x)

    def moves(self, x: Tensor) -> Scaled:
        """All links at once, without the observations and the terminal cost."""
        link, log_scale = self._move(slice(None), x[:-1])
        link = link._replace(offset=link.offset + x[:-1] - x[1:])
        link = each(lambda a, b: torch.cat([a, b]), self._start(x[:1]), link)
        return link, before(x.new_zeros(()), log_scale)

    def about(self, x: Tensor) -> Observed:
        """All links at once, for a linear model. Any `x` will do, but a close one rounds less."""
        found = self._observed(self.moves(x), x, 0)
        if self.model.terminal is None:
            return found
        last = torch.tensor([self.grid.steps], device=x.device)
        link, gain = self._finish(rows(found.link, last), x[-1:])
        link = each(partial(_merged, last), found.link, link)
        return found._replace(link=link, log_scale=found.log_scale.index_add(0, last, gain))

    @property
    def costs(self) -> bool:
        """Whether anything but Gaussian observations weighs the paths."""
        model, seen = self.model, self.model.likelihood
        return bool(model.potential or model.terminal or (seen and not seen.gaussian))

    def opening(self, x: Tensor) -> Opening:
        """The first link, with the start's spread left out as `Augmented` wants it.

        An exact observation at t0 acts on the start itself, as the link has no noise to explain it.
        """
        law = split_start(self.model)
        law = Split(law.mean - x, _widened(law.cov, x), _widened(law.root, x))
        sight = self._first_sight(x)
        if sight is None or sight.spread(torch.zeros_like(law.cov))[0].all():
            link, source = entry(law)
            return Opening(self._observed((link, x.new_zeros(())), x, 0), source)
        law, log_z = pinned_start(law, sight, x, self.model.t_span[0])
        link, source = entry(law)
        return Opening(
            Observed.nowhere(link, sight.cov.shape[-1])._replace(log_scale=log_z), source
        )

    def start_strain(self, x: Tensor, curvature: Tensor) -> Tensor:
        """Of the start's covariance, under the observation at t0 and a later `curvature`."""
        cov = self.model.start.cov
        strain = links.strain(cov, curvature)
        if (sight := self._first_sight(x)) is None:
            return strain
        errors = diagonal(sight.cov.detach())
        ratios = links.reach(cov, sight.operator, sight.cov) ** 2 / errors
        return strain + total(torch.where(errors > 0, ratios, 0))

    def _first_sight(self, x: Tensor) -> Sight | None:
        seen = self.model.likelihood
        return (
            self._sight(x, slice(1)) if seen and seen.gaussian and self._rows(0, 1).stop else None
        )

    def _rows(self, first: int, stop: int) -> slice:
        """The observations on a range of nodes."""
        return slice(*self.grid.observed.numpy().searchsorted([first, stop]).tolist())

    def _observed(self, moves: Scaled, x: Tensor, first: int) -> Observed:
        """The links to the nodes from `first` on, times their observations expanded about `x`."""
        (link, log_scale), seen = moves, self.model.likelihood
        which = self._rows(first, first + len(x))
        places = self.grid.observed[which] - first
        if len(places) == len(x):
            found = self._observe(link, x, which)
        else:
            p = seen.values.shape[-1] if seen is not None and seen.gaussian else 0
            found = Observed.nowhere(link, p)
            if len(places):
                part = self._observe(rows(link, places), x[places], which)
                found = each(partial(_merged, places.to(x.device)), found, part)
        return found._replace(log_scale=found.log_scale + log_scale)

    def _start(self, x: Tensor) -> Link:
        cov = _widened(self.model.start.cov, x)
        cov = cov.expand(torch.broadcast_shapes(cov.shape, (*x.shape, 1)))
        zero = torch.zeros_like(cov)
        return Link(zero, self.model.start.mean - x, cov, torch.zeros_like(x), zero)

    def _linearise(self, function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
        """A linear model in float32 is read at zero, where the state swallows no small term."""
        if self.model.resolution == torch.float64 or not self.model.linear:
            return linearise(function, x)
        level, jacobian = linearise(function, torch.zeros_like(x))
        return level + mv(jacobian, x), jacobian

    def _move(self, steps: slice, x: Tensor) -> Scaled:
        """The dynamics and the potential over some steps, about `x` at both ends."""
        model, (t, t_potential, dt) = self.model, self.times[steps].unbind(-1)
        dt, drift = dt.view(-1, *[1] * (x.ndim - 1)), model.drift
        b, jacobian = torch.zeros_like(x), x.new_zeros(*x.shape, x.shape[-1])
        if drift is not None:
            b, jacobian = self.average(partial(self._linearise, partial(drift.along, t)), x)
            self._check("drift", t, x, b, jacobian)
        nu = model.diffusion.covariance(model.diffusion.along(t, x)).expand_as(jacobian)
        self._check("diffusion", t, x, nu)
        b, jacobian, nu = b * dt, jacobian * dt[..., None], nu * dt[..., None]
        plain = links.unweighted(plus_identity(jacobian), b, nu)
        if model.potential is None:
            return plain if self.euler else flows.free(b, jacobian, nu), torch.zeros_like(b[..., 0])
        level, killing = self._cost(model.potential, t_potential, x)
        killing = Weight(killing.slope * dt, killing.curvature * dt[..., None])
        link, log_scale = (
            links.weigh(plain, killing) if self.euler else flows.exact(b, jacobian, nu, killing)
        )
        return link, log_scale + level * dt[..., 0]

    def _sight(self, x: Tensor, which: slice) -> Sight:
        seen = self.model.likelihood
        assert seen is not None
        if seen.term is None:
            residual = seen.residual(x, which)
            operator = None if seen.complete else torch.diag_embed(seen.seen[which].to(x.dtype))
        else:
            residual, jacobian = self._linearise(lambda x: seen.residual(x, which), x)
            self._check(seen.name, seen.clock[which], x, residual, operator := -jacobian)
        present = None if seen.complete else seen.seen[which]
        return Sight(operator, residual, seen.values[which], seen.cov(which), present)

    def _observe(self, link: Link, x: Tensor, which: slice) -> Observed:
        seen = self.model.likelihood
        assert seen is not None
        if seen.gaussian:
            sight = self._sight(x, which)
            found = links.observe(link, sight.operator, sight.residual, sight.cov)
            if self.check and not found.values.sum().isfinite():
                variances, axes, scale = sight.spread(link.noise)
                later = (self.grid.observed[which] > 0).to(x.device)  # t0 is left to `opening`
                fixed = (variances[..., 0] == 0) & later.view(-1, *[1] * (x.ndim - 2))
                refuse(sight, fixed, axes[..., 0], scale, seen.times[which])
            return found._replace(log_scale=sight.without_gaps(found.log_scale))
        level, slope, hessian = taylor(lambda x: seen(x, which), x)
        self._check(seen.name, seen.clock[which], x, level, slope, hessian)
        weight = Weight(slope, -hessian if seen.quadratic else negative_part(-hessian) - hessian)
        link, gain = links.weigh(link, weight)
        return Observed.nowhere(link, 0)._replace(log_scale=level + gain)

    def _finish(self, link: Link, x: Tensor) -> Scaled:
        assert self.model.terminal is not None
        level, weight = self._cost(self.model.terminal, self.times[-1:, 1], x)
        link, gain = links.weigh(link, weight)
        return link, level + gain

    def _cost(self, term: Term, t: Tensor, x: Tensor) -> tuple[Tensor, Weight]:
        """The log-weight -term to second order, made concave unless it is exactly quadratic."""
        value, gradient, hessian = self.average(partial(taylor, partial(term.along, t)), x)
        self._check(term.name, t, x, value, gradient, hessian)
        convex = hessian if term.traits.degree <= 2 else hessian + negative_part(hessian)
        return -value, Weight(-gradient, convex)

    def _check(self, name: str, t: Tensor, x: Tensor, *values: Tensor) -> None:
        if not self.check or all(value.sum().isfinite() for value in values):
            return
        good = torch.stack([value.isfinite().flatten(1).all(1) for value in values]).all(0)
        k = int(good.int().argmin())
        if not x[k].abs().max() < 1e30:
            raise DivergenceError(f"The filter overflowed by t = {t[k]:.10g}; use a shorter `dt`")
        check_finite(name, values[0][k], float(t[k]), x[k])
        raise NonFiniteError(
            f"`{name}` has no finite derivative at t = {t[k]:.10g}; use `Particles()`"
        )


def _widened(matrix: Tensor, x: Tensor) -> Tensor:
    """With as many leading axes as the states `x`."""
    return matrix[(None,) * (x.ndim + 1 - matrix.ndim)]


def _merged(places: Tensor, old: Tensor, new: Tensor) -> Tensor:
    """With some times replaced."""
    shape = torch.broadcast_shapes(old.shape[1:], new.shape[1:])
    return old.expand(-1, *shape).index_copy(0, places, new.expand(len(places), *shape))
