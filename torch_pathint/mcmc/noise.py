"""A path as a function of the standard normal numbers that make it.

Those of the start, `(n, *batch, d)`, and of the steps, `(steps, n, *batch, m)`, are packed into one
array `(1, n, *batch, d + steps m)`, so that a kernel can treat them as it does a path.
"""

import torch
from torch import Tensor

from torch_pathint.mcmc.action import Action
from torch_pathint.mcmc.kernel import CALL
from torch_pathint.mcmc.masses import Normal
from torch_pathint.numerics.matrices import dot, mv, root

_LOOP = 10_000  # the overhead of one step of a loop over time, in sites


def work(action: Action, noise: Tensor) -> float:
    """Of one `path_of`, in evaluations of the action."""
    width = noise.shape[1] * action.model.origin.numel()
    return action.nodes * (width + _LOOP) / (action.nodes * width + CALL)


def blank(action: Action, n: int) -> Tensor:
    model = action.model
    return model.origin.new_zeros(
        1, n, *model.batch, model.dim + action.grid.steps * model.diffusion.sources
    )


def steps_of(action: Action, noise: Tensor) -> Tensor:
    return noise[0, ..., action.model.dim :].unflatten(-1, (action.grid.steps, -1)).movedim(-2, 0)


def path_of(action: Action, noise: Tensor) -> Tensor:
    model, chain, start = action.model, action.chain, action.model.start
    first = noise[0, ..., : model.dim]
    if start.correlated is not None:
        path = [start.mean + mv(root(start.cov).to(first), first)]
    else:
        path = [start.mean + (0 if start.std is None else start.std) * first]
    steps, diffusion = steps_of(action, noise).contiguous(), model.diffusion
    if additive := diffusion.traits.degree == 0:
        amplitude = diffusion.along(
            chain.times[:, 0], path[0][:1].expand(len(steps), 1, *path[0].shape[1:])
        )
        steps = diffusion.times(amplitude, steps * action.dt[1:].sqrt())
    for times, xi in zip(chain.times, steps.unbind(), strict=True):
        x = path[-1]
        shock = xi if additive else diffusion.times(chain.amplitude(times, x), xi)
        path.append(chain.move(times, x, shock))
    return torch.stack(path)


def noise_of(action: Action, x: Tensor, normal: Normal) -> Tensor:
    """The inverse, where a path has a density. What the path does not decide is drawn afresh."""
    model, start, diffusion = action.model, action.model.start, action.model.diffusion
    before, residual = (part[1:] for part in action.residuals(x))
    amplitude = diffusion.along(action.clock[1:, 0], before)
    xi = normal(steps_of(action, blank(action, x.shape[1])))
    miss = residual / action.dt[1:].sqrt() - diffusion.times(amplitude, xi)
    xi = xi + diffusion.times(diffusion.undo(amplitude), miss)
    y = x[0] - start.mean
    if start.correlated is not None:
        first = mv(root(start.cov).inverse().to(y), y)
    else:
        std = torch.zeros_like(y) if start.std is None else start.std
        first = torch.where(std > 0, y / std, normal(y))
    return torch.cat([first, xi.movedim(0, -2).flatten(-2)], -1)[None].to(model.dtype)


def weight_cost(action: Action, noise: Tensor, x: Tensor) -> Tensor:
    """What the action has beyond |noise|^2 / 2 and the event, for the path `x` of that noise."""
    first, start = noise[0, ..., : action.model.dim], action.model.start
    if start.correlated is None:
        first = first * (0 if start.std is None else start.std > 0)
    return action.node_costs(action.model.confine(x)).sum(0) - dot(first, first) / 2
