"""A model as a linear-Gaussian chain, by expanding its functions about a path."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from torch_pathint.chain import step_times
from torch_pathint.errors import DivergenceError, NonFiniteError
from torch_pathint.gaussian.action import before
from torch_pathint.model.model import Model, check_finite
from torch_pathint.model.term import Term
from torch_pathint.numerics import flows, links
from torch_pathint.numerics.derivatives import linearise, taylor
from torch_pathint.numerics.links import Link, Scaled, Weight
from torch_pathint.numerics.matrices import negative_part, plus_identity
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

    def about(self, x: Tensor) -> Scaled:
        """All links at once, for a linear model. Any `x` will do, but a close one rounds less."""
        found = self._observed(self.moves(x), x, 0)
        if self.model.terminal is None:
            return found
        last = torch.tensor([self.grid.steps])
        return _merged(found, last, self._finish(rows(found[0], last), x[-1:]))

    def _rows(self, first: int, stop: int) -> slice:
        """The observations on a range of nodes."""
        return slice(*self.grid.observed.numpy().searchsorted([first, stop]).tolist())

    def _observed(self, moves: Scaled, x: Tensor, first: int) -> Scaled:
        """The links to the nodes from `first` on, times their observations expanded about `x`."""
        which = self._rows(first, first + len(x))
        places = self.grid.observed[which] - first
        if len(places) == len(x):
            link, gain = self._observe(moves[0], x, which)
            return link, moves[1] + gain
        if len(places) == 0:
            return moves
        return _merged(moves, places, self._observe(rows(moves[0], places), x[places], which))

    def _start(self, x: Tensor) -> Link:
        cov = self.model.start.cov[(None,) * (x.ndim + 1 - self.model.start.cov.ndim)]
        cov = cov.expand(torch.broadcast_shapes(cov.shape, (*x.shape, 1)))
        zero = torch.zeros_like(cov)
        return Link(zero, self.model.start.mean - x, cov, torch.zeros_like(x), zero)

    def _move(self, steps: slice, x: Tensor) -> Scaled:
        """The dynamics and the potential over some steps, about `x` at both ends."""
        model, (t, t_potential, dt) = self.model, self.times[steps].unbind(-1)
        dt, drift = dt.view(-1, *[1] * (x.ndim - 1)), model.drift
        b, jacobian = torch.zeros_like(x), x.new_zeros(*x.shape, x.shape[-1])
        if drift is not None:
            b, jacobian = self.average(partial(linearise, partial(drift.along, t)), x)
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

    def _observe(self, link: Link, x: Tensor, which: slice) -> Scaled:
        seen = self.model.likelihood
        assert seen is not None
        name, t = seen.name, seen.clock[which]
        if not seen.gaussian:
            level, slope, hessian = taylor(lambda x: seen(x, which), x)
            self._check(name, t, x, level, slope, hessian)
            weight = Weight(
                slope, -hessian if seen.quadratic else negative_part(-hessian) - hessian
            )
            link, gain = links.weigh(link, weight)
            return link, level + gain
        if seen.term is None:
            residual = seen.residual(x, which)
            operator = None if seen.complete else torch.diag_embed(seen.seen[which].to(x.dtype))
        else:
            residual, jacobian = linearise(lambda x: seen.residual(x, which), x)
            self._check(name, t, x, residual, operator := -jacobian)
        link, log_scale = links.observe(link, operator, residual, seen.cov(which))
        if seen.complete:
            return link, log_scale
        return link, log_scale + (~seen.seen[which]).sum(-1).double() * math.log(2 * math.pi) / 2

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


def _merged(whole: Scaled, places: Tensor, part: Scaled) -> Scaled:
    """With some links replaced, and the constants that they gained."""
    places = places.to(whole[1].device)
    link = each(lambda old, new: old.index_put((places,), new), whole[0], part[0])
    return link, whole[1].index_put((places,), part[1], accumulate=True)
