"""Minus the log-density of a path of the Euler chain, in the parts that kernels need.

Paths are `(nodes, chains, *batch, d)`. Whatever belongs to a step is stored at the node that it
leads to, so node 0 has none, unless time is periodic.
"""

import math

import torch
from torch import Tensor

from torch_pathint.chain import Chain
from torch_pathint.errors import UnsupportedProblemError
from torch_pathint.model.model import Model, check_finite
from torch_pathint.numerics.derivatives import gradients
from torch_pathint.numerics.matrices import dot, inverse, log_det, mv, total
from torch_pathint.numerics.timegrid import TimeGrid

_RARE = 3.0  # a path this unlikely, in the log, to touch a set between its nodes counts as outside


class Action:
    """`step_costs` + `site_costs` + `slice_costs` + `event_cost`, up to a constant.

    A site is one coordinate at one node. `free` is 0 at sites whose value is `fixed`, by the start
    or by an exact observation, and 1 elsewhere.
    """

    def __init__(self, model: Model, dt: float, periodic: bool = False) -> None:
        self.model, self.periodic, grid = model, periodic, model.schedule.grid(dt)
        self.plain = Model(model.problem.replace(event=None)) if model.event else model
        times = grid.times.unique()
        self.grid = TimeGrid(times, torch.searchsorted(times, grid.times[grid.observed]))
        self.chain, self.nodes = Chain(model, self.grid, "euler"), len(times)
        self.clock = torch.cat([self.chain.times[:1], self.chain.times])
        self.dt = self.clock[:, 2].to(model.dtype).view(-1, 1, *[1] * model.origin.ndim)
        self.linked = torch.ones_like(self.dt)
        self.linked[0] = periodic
        self.observed = self.grid.observed.to(model.device)
        self.has_density = model.full_rank and model.bounds is None
        self.whiten: Tensor | None = None  # of a step, where the noise is diagonal and additive
        if self.has_density and model.diffusion.diagonal and model.diffusion.traits.degree == 0:
            x = model.origin.expand(self.nodes, 1, *model.origin.shape)
            amplitude = model.diffusion.along(self.clock[:, 0], x).detach()
            self.whiten = self.linked / (amplitude * self.dt.sqrt())
        self._gather_sites()
        plain, start = self.plain, model.start
        parts = self.likelihood, plain.terminal, plain.potential, start.law, start.correlated
        self.has_slices = any(part is not None for part in parts)

    def _gather_sites(self) -> None:
        """Sum the Gaussian terms on single sites into one `precision` and `centre`."""
        model, start, seen = self.model, self.model.start, self.model.likelihood
        shape = (self.nodes, 1, *model.origin.shape)
        precision, pull, fixed = model.origin.new_zeros(3, *shape, dtype=torch.float64)
        pinned = torch.zeros_like(precision, dtype=torch.bool)

        def add(nodes: Tensor, value: Tensor, std: Tensor, given: Tensor) -> None:
            full = (len(nodes), *shape[1:])
            weight = torch.where(given & (std > 0), std.double() ** -2, 0).expand(full)
            precision.index_add_(0, nodes, weight)
            pull.index_add_(0, nodes, weight * value)
            exact = (given & (std == 0)).expand(full)
            places = (nodes[exact.nonzero()[:, 0]], *exact.nonzero()[:, 1:].T)
            fixed[places], pinned[places] = value.double().expand(full)[exact], True

        if start.correlated is None and not self.periodic:
            std = torch.zeros_like(model.origin) if start.std is None else start.std
            add(self.observed.new_zeros(1), start.mean, std, torch.ones_like(std, dtype=torch.bool))
        direct = seen is not None and seen.gaussian and seen.term is None and not seen.correlated
        if seen is not None and direct:
            add(self.observed, seen.values, seen.noise, seen.seen)
        else:
            model.require_density("With an `operator` or `cov`, `PathMCMC`")
        self.likelihood = None if direct else seen
        centre = torch.where(precision > 0, pull / precision, 0)
        self.precision, self.centre, self.fixed, self.free = (
            value.to(model.dtype) for value in (precision, centre, fixed, ~pinned)
        )
        self.weighed = precision.flatten(1).any(1).nonzero()[:, 0]
        self.bridged = seen is not None and seen.exact

    def require_density(self, kernel: str) -> None:
        if not self.has_density:
            raise UnsupportedProblemError(
                f"{kernel} needs noise on every coordinate, and no `bounds`. Use "
                '`tp.mcmc.HMC("noise")` as the kernel'
            )

    def require_no_bridge(self, kernel: str) -> None:
        if self.bridged:
            raise UnsupportedProblemError(
                f"{kernel} cannot hold an exact observation. Use `Kalman()`, or a positive `std`, "
                'or with noise on every coordinate `HMC("fourier")`'
            )

    def residuals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The state before each node, and the part of the step that the noise must supply."""
        before, drift = x.roll(1, 0), self.model.drift
        if drift is None:
            return before, x - before
        return before, torch.addcmul(x - before, drift.along(self.clock[:, 0], before), -self.dt)

    def step_costs(self, x: Tensor) -> Tensor:
        """r.(nu dt)^-1.r / 2 + log det(nu) / 2 for each residual r: `(nodes, n, *batch)`."""
        (before, residual), diffusion = self.residuals(x), self.model.diffusion
        if self.whiten is not None:
            return total((residual * self.whiten).square()) / 2
        amplitude = diffusion.along(self.clock[:, 0], before)
        if diffusion.diagonal:
            cost = total((residual / amplitude).square() / self.dt + amplitude.square().log())
        else:
            nu = diffusion.covariance(amplitude)
            cost = dot(residual, mv(inverse(nu), residual) / self.dt) + log_det(nu)
        return torch.where(self.linked[..., 0] > 0, cost / 2, 0)

    def site_costs(self, x: Tensor) -> Tensor:
        """A Gaussian start and direct Gaussian observations, in the shape of `x`."""
        return (x - self.centre).square() * (self.precision / 2)

    def slice_costs(self, x: Tensor) -> Tensor | None:
        """All else that depends on one node, `(nodes, n, *batch)`; None if there is nothing."""
        model, start, parts = self.plain, self.model.start, []
        first, last = self.observed.new_zeros(1), self.observed.new_full((1,), self.nodes - 1)
        if self.likelihood is not None:
            parts.append((self.observed, -self.likelihood(model.confine(x[self.observed]))))
        if model.terminal is not None:
            parts.append((last, model.terminal(self.clock[-1, 1], x[-1:])))
        if start.law is not None:
            parts.append((first, -start.log_ratio(x[:1]).to(x)))
        if start.correlated is not None:
            y = x[:1] - start.mean
            parts.append((first, dot(y, mv(inverse(start.correlated), y)) / 2))
        costs = x.new_zeros(x.shape[:-1]) if parts else None
        if model.potential is not None:
            skip = int(not self.periodic)
            costs = model.potential.along(self.clock[skip:, 1], x[skip:]) * self.dt[skip:, ..., 0]
            costs = torch.cat([torch.zeros_like(costs[:skip]), costs])
        for nodes, cost in parts:
            costs = None if costs is None else costs.index_add(0, nodes, cost)
        return costs

    def _weighed_costs(self, x: Tensor) -> Tensor:
        """`site_costs` of the `weighed` nodes, which are often few."""
        nodes = self.weighed
        return total((x[nodes] - self.centre[nodes]).square() * self.precision[nodes]) / 2

    def node_costs(self, x: Tensor) -> Tensor:
        sites = x.new_zeros(x.shape[:-1]).index_add(0, self.weighed, self._weighed_costs(x))
        return sites if (slices := self.slice_costs(x)) is None else sites + slices

    def energy(self, x: Tensor) -> Tensor:
        """The action without the event, `(n, *batch)`."""
        return (self.step_costs(x) + self.node_costs(x)).sum(0)

    def energy_and_gradient(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """With additive noise the squares are differentiated by hand, which spares many passes."""
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            if self.whiten is None:
                energy = self.energy(x)
                return energy.detach(), gradients(energy, [x], False)[0].nan_to_num(0, 0, 0)
            residual, rest = self.residuals(x)[1], self._weighed_costs(x).sum(0)
            rest = rest if (slices := self.slice_costs(x)) is None else rest + slices.sum(0)
            pull = residual.detach() * self.whiten.square()
            (gradient,) = torch.autograd.grad([residual, rest], x, [pull, torch.ones_like(rest)])
        energy = rest.detach() + dot(residual.detach(), pull).sum(0) / 2
        return energy, gradient.nan_to_num(0, 0, 0)

    def margin(self, x: Tensor) -> Tensor:
        """A smooth measure of a path, `(n, *batch)`, that is negative where it misses the event."""
        model, event = self.model, self.model.event
        assert event is not None
        if model.reach is None:
            return event(self.clock[-1, 1], x[-1])
        if model.period is not None:
            return event(self.clock[0, 0], x).amax(0)
        amplitude = model.diffusion.along(self.clock[1:, 0], x[:-1])
        logs = self.chain.log_crossing(self.clock[0, 0], x[:-1], x[1:], amplitude)
        logs = (logs / self.dt[1:, ..., 0]).double()
        few = logs.logsumexp(0)
        missed = (-logs.exp().clamp(max=1 - 1e-12)).log1p().sum(0).clamp(max=-1e-12)
        return torch.where(few < -20, few, (-missed.expm1()).log()).to(x.dtype) + _RARE

    def event_cost(self, x: Tensor) -> Tensor | float:
        """Minus the log of the event's probability, given the path at the nodes."""
        if self.model.event is None:
            return 0.0
        if self.model.reach is None or self.model.period is not None:
            return torch.where(self.margin(x) >= 0, 0.0, math.inf).to(x)
        return _RARE - self.margin(x)

    def check(self, proposal: Tensor, x: Tensor, change: Tensor) -> None:
        """Raise if a change of cost is NaN because a function is, near the present paths."""
        if not change.sum().isnan():
            return
        low, high = x.amin((0, 1)), x.amax((0, 1))
        near = ((proposal - (low + high) / 2).abs() <= high - low).all(-1, keepdim=True)
        y, model = torch.where(near, proposal, x), self.plain
        values = [(term.name, term.along(self.clock[:, 1], y), y, 0) for term in model.moving]
        if model.terminal is not None:
            values += [(model.terminal.name, model.terminal(self.clock[-1, 1], y[-1:]), y[-1:], -1)]
        if self.likelihood is not None:
            seen = y[self.observed]
            values += [(self.likelihood.name, self.likelihood(seen), seen, 1)]
        times = {
            0: self.grid.times,
            -1: self.grid.times[-1:],
            1: self.grid.times[self.grid.observed],
        }
        for name, value, states, kind in values:
            for k in value.isnan().flatten(1).any(1).nonzero()[:1, 0].tolist():
                check_finite(
                    name, value[k].nan_to_num(math.nan, 0, 0), float(times[kind][k]), states[k]
                )
