"""The Gaussian correction to log Z: Wiegerinck and Kappen's eq. 30."""

import torch
from torch import Tensor

from torch_pathint.errors import UnsupportedProblemError
from torch_pathint.gaussian.action import Action, StepExpansion
from torch_pathint.numerics.matrices import dot, mv, range_inverse, root
from torch_pathint.numerics.quadrature import normal_rule

_CHUNK_NUMBERS = 2**21


def excess_cost(action: Action, here: StepExpansion) -> Tensor:
    """The Laplace estimate less the corrected one, `(n, *batch)`.

    Eq. 30 averages (beta - b).nu^-1.(beta - b) / 2 + V over N(x_opt, C), with beta linearised
    about the mode. For the quadratic expansion of the model that gives the Laplace estimate, so
    only the remainder needs quadrature. With y = x - x_opt and e the nonlinear part of b, it is

        (action - its expansion)  +  integral e.S y + e.nu^-1.e / 2 dt.
    """
    chain, ends = here.solved, here.ends
    departing = chain.future.curvature - here.node_curvature
    late = ends.curvature.chunk(2)[1]
    departing = torch.cat([departing[:1], departing[1:] - late])
    riccati = torch.cat([departing[:-1], departing[1:] + here.node_curvature[1:]])[:, None]
    precision, spread = range_inverse(ends.noise)[:, None], root(chain.cov)[:, None]
    x, p = here.x[:, None], here.p[:, None]

    excess = -here.action - (here.curvature * chain.cov).sum((0, -2, -1)) / 2
    points, weights = (value.to(x) for value in normal_rule(x.shape[-1]))
    chunk = max(1, _CHUNK_NUMBERS // here.curvature.numel())
    for z, weight in zip(points.split(chunk), weights.split(chunk), strict=True):
        y = mv(spread, z.view(len(z), *[1] * here.cost.ndim, -1))
        moved, held = (x + y).flatten(1, 2), p.expand_as(y).flatten(1, 2)
        lagrangian, velocity, _ = action.hamiltonian.values(*action.ends(moved, held))
        cost, defect = action.totals(moved, held, lagrangian, velocity, action.node_costs(moved))
        value = (cost - dot(held, defect).sum(0)).unflatten(0, y.shape[1:3])

        y = torch.cat([y[:-1], y[1:]])
        linear = ends.velocity[:, None] + mv(ends.jacobian[:, None], y)
        e = velocity.unflatten(1, y.shape[1:3]) - linear
        push = mv(precision, e)
        unreachable = (e - mv(ends.noise[:, None], push)).abs()
        if (
            unreachable > 1e-4 * (linear.abs().amax((0, 1)) + e.abs().amax((0, 1, -1))[..., None])
        ).any():
            raise UnsupportedProblemError(
                'The "corrected" estimate is minus infinity when a coordinate without noise has a '
                'nonlinear drift. Use `Gaussian(estimate="laplace")`'
            )
        value = value + dot(e, mv(riccati, y) + push / 2).sum(0)
        excess = excess + torch.tensordot(weight, value, 1)
    return excess
