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
from torch_pathint.numerics import links
from torch_pathint.numerics.derivatives import linearise, taylor
from torch_pathint.numerics.linear_chain import LinearChain
from torch_pathint.numerics.links import Link, Scaled, Weight
from torch_pathint.numerics.matrices import diagonal, negative_part, plus_identity
from torch_pathint.numerics.scan import each, rows
from torch_pathint.numerics.timegrid import TimeGrid

_ROUNDS = 25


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
        link, log_scale = self.moves(x)
        for nodes, weigh in (
            (self.grid.observed, self._observe),
            (torch.tensor([-1]), self._finish),
        ):
            if len(nodes):
                weighed, gain = weigh(rows(link, nodes), x[nodes], slice(None))
                link, log_scale = each(torch.clone, link), log_scale.clone()
                for field, value in zip(link, weighed, strict=True):
                    field[nodes] = value
                log_scale[nodes] += gain
        return link, log_scale

    def iterate(self) -> tuple[Tensor, Link, Tensor] | None:
        """What `track` gives, found in parallel by filtering about the last filter's mean.

        None where that would not pay, or does not settle soon.
        """
        model, seen, terminal = self.model, self.model.likelihood, self.model.terminal
        simple = (not seen or seen.quadratic) and (not terminal or terminal.traits.degree <= 2)
        rounds = min(_ROUNDS, self.grid.steps // (5 + model.origin.numel() * model.dim // 2))
        x, self.check = (
            model.origin.double().expand(len(self.times) + 1, 1, *model.origin.shape),
            False,
        )
        settled = 0
        for _ in range(rounds if simple and rounds > 4 else 0):
            link, log_scale = self.about(x)
            change, cov = LinearChain(link).filtered
            if not change.sum().isfinite():
                break
            scale = diagonal(cov).amax(0).sqrt() + 1e-4 * x.abs().amax(0)
            settled += bool((change.abs() <= 1e-8 * scale).all())
            if settled > change.requires_grad:  # derivatives settle one round after values
                return x, link, log_scale
            x = x + change
        return None

    def track(self, check: bool = True) -> tuple[Tensor, Link, Tensor]:
        """The extended filter: each step is expanded about the filter's mean before it.

        Returns that mean, and the links about it with their log constants.
        """
        self.check = check
        observed = {node: row for row, node in enumerate(self.grid.observed.tolist())}
        x = self.model.start.mean.double().expand(1, 1, *self.model.origin.shape)
        link, log_scale = self._start(x), x.new_zeros(x.shape[:-1])
        past, found = None, []

        def recentre(link: Link, x: Tensor) -> tuple[Link, Tensor, Link]:
            law = link if past is None else links.compose(past, link)
            return link._replace(offset=link.offset - law.offset), x + law.offset, law

        for node in range(self.grid.steps + 1):
            if node:
                link, log_scale = self._move(slice(node - 1, node), x)
            link, x, law = recentre(link, x)
            for weigh, due in (
                (self._observe, node in observed),
                (self._finish, node == self.grid.steps),
            ):
                if due:
                    row = observed.get(node, 0)
                    link, gain = weigh(link, x, slice(row, row + 1))
                    (link, x, law), log_scale = recentre(link, x), log_scale + gain
            past = law._replace(offset=torch.zeros_like(x))
            found.append((x, *link, log_scale))
        x, *fields, log_scale = map(torch.cat, zip(*found, strict=True))
        return x, Link(*fields), log_scale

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
        level, killing = self._cost(model.potential, t_potential, x)
        killing = Weight(killing.slope * dt, killing.curvature * dt[..., None])
        if self.euler:
            plain = Link(plus_identity(jacobian), b, nu, 0 * b, 0 * nu)
            link, log_scale = links.tilt(plain, killing), links.log_tilt(plain, killing)
        else:
            link, log_scale = links.exact(b, jacobian, nu, killing)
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
            return links.tilt(link, weight), level + links.log_tilt(link, weight)
        residual, jacobian = linearise(lambda x: seen.residual(x, which), x)
        self._check(name, t, x, residual, jacobian)
        link, log_scale = links.observe(link, -jacobian, residual, seen.cov(which))
        return link, log_scale + (~seen.seen[which]).sum(-1).double() * math.log(2 * math.pi) / 2

    def _finish(self, link: Link, x: Tensor, _: slice) -> Scaled:
        level, weight = self._cost(self.model.terminal, self.times[-1:, 1], x)
        return links.tilt(link, weight), level + links.log_tilt(link, weight)

    def _cost(self, term: Term | None, t: Tensor, x: Tensor) -> tuple[Tensor, Weight]:
        """The log-weight -term to second order, made concave unless it is exactly quadratic."""
        if term is None:
            return 0 * x[..., 0], Weight(0 * x, x.new_zeros(*x.shape, x.shape[-1]))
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
