"""Multiple shooting: one segment for each step of a grid, all integrated as one batch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_pathint.gaussian.action import Action, Expansion, StepExpansion, before, on_nodes
from torch_pathint.gaussian.hamiltonian import Hamiltonian
from torch_pathint.gaussian.odes import integrate
from torch_pathint.numerics.derivatives import taylor
from torch_pathint.numerics.flows import from_flow, hamiltonian_matrix
from torch_pathint.numerics.matrices import diagonal, dot, mv

MAX_ITERATIONS = 30
_CONVERGED = {torch.float32: 1e-9, torch.float64: 1e-15}  # `distance`, relative to |x|^2 + |p|^2


@dataclass
class Shot(Expansion):
    """The action about a piecewise solution of Hamilton's equations.

    `p[k + 1]` is the momentum with which the segment from `x[k]` sets out.
    """

    arrival: Tensor  # the momentum at the end of the step into each node
    segment_curvature: Tensor
    log_scale: Tensor

    @property
    def multiplier(self) -> Tensor:
        return self.arrival

    @property
    def log_volume(self) -> Tensor:
        return self.solved.log_volume + self.log_scale

    @property
    def loss(self) -> Tensor:
        """The squared gaps in x and p between segments. The last is |p(tf) + grad terminal|^2."""
        return (dot(self.defect, self.defect) + dot(self.gradient, self.gradient)).sum(0)

    def step(self) -> tuple[Tensor, Tensor]:
        """The Gauss-Newton step on `loss`."""
        dx, pull = self.solved.mean, self.solved.momentum
        dp = mv(self.transition[1:].mT, pull[1:]) - mv(self.segment_curvature, dx[:-1])
        return dx, torch.cat([pull[:1], dp])

    @property
    def distance(self) -> Tensor:
        """The squared length of that step. Unlike `loss`, precise data do not inflate it."""
        dx, dp = self.step()
        return (dot(dx, dx) + dot(dp, dp)).sum(0)


def shoot(action: Action, x: Tensor, p: Tensor) -> Shot:
    """Integrate x, p, the action, and the derivative of the flow by (x, p), over each segment."""
    d = x.shape[-1]
    sizes = [d, d, 1, 1, 4 * d * d]

    def rates(hamiltonian: Hamiltonian, state: Tensor) -> Tensor:
        x, p, _, _, flow = state.split(sizes, -1)
        local = hamiltonian.expand(x, p)
        generator = hamiltonian_matrix(local.jacobian, local.noise, local.curvature)
        scalars = torch.stack([local.lagrangian, diagonal(local.jacobian).sum(-1)], -1)
        flow = generator @ flow.unflatten(-1, (2 * d, 2 * d))
        return torch.cat([local.velocity, -local.force, scalars, flow.flatten(-2)], -1)

    blank = torch.cat([x.new_zeros(2), torch.eye(2 * d).to(x).flatten()])
    state = torch.cat([x[:-1], p[1:], blank.expand(*x[1:].shape[:-1], -1)], -1)
    state = integrate(action.model, action.grid.times, state, rates)
    reached, arrival, lagrangian, divergence, flow = state.split(sizes, -1)
    link, log_scale = from_flow(flow.unflatten(-1, (2 * d, 2 * d)), divergence[..., 0])

    node_costs, node_gradient, node_curvature = taylor(action.node_costs, x)
    cost, defect = action.totals(x, p, lagrangian[..., 0], reached - x[:-1], node_costs)
    arrival = torch.cat([p[:1], arrival])
    gradient = node_gradient + arrival - on_nodes(p[1:], 0 * p[1:])
    curvature = node_curvature + on_nodes(link.curvature, 0 * link.curvature)
    steps = (
        before(x.new_zeros(()), link.transition),
        defect,
        before(action.model.start.cov, link.noise),
    )
    extras = arrival, link.curvature, log_scale.sum(0)
    return Shot(x, p, cost, defect, gradient, curvature, *steps, *extras)


def minimise_loss(action: Action, guess: StepExpansion) -> tuple[Shot, Tensor]:
    """Drive the loss to zero from a discrete minimum; also returns which paths got there."""
    shot = shoot(action, guess.x, torch.cat([guess.p[:1], guess.departure]))
    length = torch.ones_like(shot.cost)
    for _ in range(MAX_ITERATIONS):
        scale = (dot(shot.x, shot.x) + dot(shot.p, shot.p)).sum(0) + 1e-12
        limit = _CONVERGED[action.model.resolution] * scale
        dx, dp = shot.step()
        done = shot.distance <= limit
        if done.all():
            break
        fraction = (length * ~done)[..., None]
        trial = shoot(action, shot.x + fraction * dx, shot.p + fraction * dp)
        better = done | (trial.loss < shot.loss) | (trial.distance < shot.distance / 2)
        length = torch.where(better, (2 * length).clamp(max=1), length / 4)
        kept = fraction * better[..., None]
        shot = trial if better.all() else shoot(action, shot.x + kept * dx, shot.p + kept * dp)
    return shot, done & shot.solved.definite


def differentiable(action: Action, shot: Shot) -> Shot:
    """The same solution as a function of the model's parameters, to first order."""
    dx, dp = shoot(action, shot.x, shot.p).step()
    return shoot(action, shot.x + (dx - dx.detach()), shot.p + (dp - dp.detach()))
