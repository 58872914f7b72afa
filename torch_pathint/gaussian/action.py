"""The action of a discrete path, and its expansion to second order.

Paths are float64 and `(nodes, n, *batch, d)`, where n counts candidate paths. `p[k]` is the
momentum of the step into node k. The start is such a step too, x[0] = mean + cov p[0], which makes
fixed and random starts alike. The action is written as

    sum p.(x' - x) - dt H(x, p)  +  costs at the nodes,

which needs no inverse of the noise: where there is none, p is a Lagrange multiplier.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_pathint.chain import step_times
from torch_pathint.gaussian.hamiltonian import Hamiltonian, Local
from torch_pathint.model.model import Model
from torch_pathint.numerics.derivatives import taylor
from torch_pathint.numerics.flows import rate
from torch_pathint.numerics.lazy import lazy
from torch_pathint.numerics.linear_chain import LinearChain
from torch_pathint.numerics.links import Link, Weight
from torch_pathint.numerics.matrices import dot, eye, inverse, mm, mv, plus_identity, sandwich
from torch_pathint.numerics.timegrid import TimeGrid


def before(first: Tensor, rest: Tensor) -> Tensor:
    """Put one row, given by broadcasting, in front of the others."""
    return torch.cat([first.expand(1, *rest.shape[1:]), rest])


def on_nodes(starts: Tensor, ends: Tensor) -> Tensor:
    """Add up, for each node, the values at the start and end of the steps that touch it."""
    return torch.cat([starts[:1], starts[1:] + ends[:-1], ends[-1:]])


@dataclass
class Expansion:
    """The action about a path, as a linear-Gaussian chain for the deviation from it."""

    x: Tensor
    p: Tensor
    cost: Tensor  # (n, *batch): the action, if the path obeyed the equation for x
    defect: Tensor  # how far each step misses that equation
    gradient: Tensor  # of the action by x: how far each node misses the equation for p
    curvature: Tensor
    transition: Tensor  # these three describe the step into each node
    offset: Tensor
    noise: Tensor

    def chain(self, curvature: Tensor | None = None) -> LinearChain:
        """The chain, with another curvature if one is given."""
        slope, curvature = -self.gradient, self.curvature if curvature is None else curvature
        zero = slope.new_zeros(())
        weights = before(zero, slope[:-1]), before(zero, curvature[:-1])
        links = Link(self.transition, self.offset, self.noise, *weights)
        return LinearChain(links, Weight(slope[-1:], curvature[-1:]))

    @lazy
    def solved(self) -> LinearChain:
        return self.chain()

    @property
    def action(self) -> Tensor:
        """Without the start's normalising constant."""
        return self.cost - dot(self.multiplier, self.defect).sum(0)

    @property
    def multiplier(self) -> Tensor:
        """The momentum on arrival at each node."""
        return self.p

    @property
    def log_volume(self) -> Tensor:
        """The fluctuations' share of the Laplace estimate: -integral tr(nu S) / 2 dt."""
        return self.solved.log_volume

    @property
    def departure(self) -> Tensor:
        """The momentum just after each node but the last."""
        return self.p[1:]


@dataclass
class StepExpansion(Expansion):
    """An `Expansion` of the discrete action, with the parts that it was made from."""

    implicit: Tensor  # turns a step's defect into the deviation at its end
    ends: Local  # at the starts of all steps, then at their ends
    node_curvature: Tensor  # the share of the observations, the terminal cost and the prior

    def step(self, chain: LinearChain) -> tuple[Tensor, Tensor]:
        """Newton's change of x and p."""
        return chain.mean, mv(self.implicit.mT, chain.momentum)

    @property
    def departure(self) -> Tensor:
        return self.p[1:] + self.ends.force.chunk(2)[0]

    @property
    def stiffness(self) -> Tensor:
        """The longest step in units of the fastest time scale there, `(n, *batch)`."""
        fields = self.ends.jacobian, self.ends.noise, self.ends.curvature
        return rate(*(torch.add(*field.chunk(2)) for field in fields)).amax(0).nan_to_num(0, 0)


class Action:
    """The action on one grid, by Euler's rule or the trapezoidal rule.

    Euler's gives the papers' chain. The trapezoidal rule is stable for any step and symmetric in
    time, so its error is a series in dt^2 whatever the noise.
    """

    def __init__(
        self, model: Model, grid: TimeGrid, euler: bool, compile: bool = False, slack: float = 0
    ) -> None:
        self.model, self.grid, self.euler, self.compile = model, grid, euler, compile
        self.slack = slack  # as in `Settings`
        t, t_potential, dt = step_times(model, grid, euler).unbind(-1)
        first = dt if euler else dt / 2
        killing = t_potential.repeat(2), torch.cat([dt - first, first])
        self.hamiltonian = Hamiltonian(model, t.repeat(2), torch.cat([first, dt - first]), killing)
        self.times = grid.times.to(model.device)

    def halved(self) -> "Action":
        return Action(self.model, self.grid.halved(), self.euler, self.compile, self.slack)

    def _costs(self, x: Tensor) -> Iterator[tuple[Any, Tensor]]:
        model, observed = self.model, self.grid.observed
        if model.likelihood is not None:
            yield observed, -model.likelihood(model.confine(x[observed]))
        if model.terminal is not None:
            yield slice(-1, None), model.terminal(self.times[-1], x[-1])[None]
        if model.start.law is not None:
            yield slice(1), -model.start.log_ratio(x[:1])

    def node_costs(self, x: Tensor) -> Tensor:
        """-log p(y | x) + terminal, and what a Gaussian leaves out of -log prior: `(n, *batch)`."""
        return sum((cost.sum(0) for _, cost in self._costs(x)), x.new_zeros(x.shape[1:-1]))

    def costs_by_node(self, x: Tensor) -> Tensor:
        """The same before the sum over nodes."""
        costs = x.new_zeros(x.shape[:-1])
        for nodes, cost in self._costs(x):
            costs[nodes] += cost
        return costs

    def totals(
        self, x: Tensor, p: Tensor, lagrangian: Tensor, moves: Tensor, node_costs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The cost and the defects, given each step's change of x in one part or two."""
        arrivals = sum(moves.split(len(x) - 1), x[:-1])
        shift = mv(self.model.start.cov, p[0])
        cost = lagrangian.sum(0) + dot(p[0], shift) / 2 + node_costs
        return cost, before(self.model.start.mean + shift, arrivals) - x

    @staticmethod
    def ends(x: Tensor, p: Tensor) -> tuple[Tensor, Tensor]:
        """The points at which `self.hamiltonian` is evaluated."""
        return torch.cat([x[:-1], x[1:]]), torch.cat([p[1:], p[1:]])

    def evaluate(self, x: Tensor, p: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The `cost` and `defect` of `expand`, and the defect's derivative by p, nu dt."""
        lagrangian, velocity, noise = self.hamiltonian.values(*self.ends(x, p))
        noise = torch.add(*noise.chunk(2))
        noise = before(self.model.start.cov, noise.expand(-1, *x.shape[1:], -1))
        return *self.totals(x, p, lagrangian, velocity, self.node_costs(x)), noise

    def expand(self, x: Tensor, p: Tensor) -> StepExpansion:
        ends = self.hamiltonian.expand(*self.ends(x, p))
        node_costs, node_gradient, node_curvature = taylor(self.node_costs, x)
        cost, defect = self.totals(x, p, ends.lagrangian, ends.velocity, node_costs)
        pull_start, pull_end = ends.force.chunk(2)
        gradient = node_gradient + p - on_nodes(p[1:] + pull_start, pull_end)
        curvature = node_curvature + on_nodes(*ends.curvature.chunk(2))

        early, late = ends.jacobian.chunk(2)
        implicit = inverse(plus_identity(-late))
        transition = before(x.new_zeros(()), mm(implicit, plus_identity(early)))
        noise = before(self.model.start.cov, sandwich(implicit, torch.add(*ends.noise.chunk(2))))
        implicit = before(eye(x), implicit)
        steps = transition, mv(implicit, defect), noise
        return StepExpansion(
            x, p, cost, defect, gradient, curvature, *steps, implicit, ends, node_curvature
        )
