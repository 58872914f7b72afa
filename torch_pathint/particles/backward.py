"""Backward sampling, which keeps a long series' ancestors from collapsing into one."""

import torch
from torch import Tensor

from torch_pathint.numerics.matrices import diagonal, dot, log_det
from torch_pathint.numerics.noise import derive_seed, generator
from torch_pathint.numerics.resampling import systematic, take
from torch_pathint.particles.rollout import Rollout
from torch_pathint.particles.smc import Resampling

_PROPOSALS = 6


def possible(rollout: Rollout) -> bool:
    """Whether a step has a density, by which other parents can be compared."""
    model = rollout.model
    plain = model.reach is None and not model.random
    return plain and model.diffusion.sources == model.dim and model.full_rank


@torch.no_grad()
def redraw(rollout: Rollout, node: int, event: Resampling, children: Tensor) -> Tensor:
    """Parents for some children of a resampling, by Metropolis moves from their true ones.

    A parent is as likely as its weight times the density of the child's first step from it
    (Bunch and Godsill, 2013).
    """
    chain, diffusion = rollout.chain, rollout.model.diffusion
    parents = take(event.parents, children)
    if node in rollout.still:
        return parents
    born = take(event.states, event.parents)
    arrived = take(
        rollout.advance(born, torch.zeros_like(event.value), node, node + 1)[0], children
    )
    times, stream = chain.times[node], generator(derive_seed(rollout.seed, 3, node), born.device)

    def log_ratio(index: Tensor) -> Tensor:
        """The target's log-density less the proposal's."""
        x = take(event.states, index)
        amplitude, noise = chain.amplitude(times, x), torch.zeros_like(x)
        for _ in range(1 if chain.euler else 3):  # Heun's step is inverted by iteration
            noise = noise + arrived - chain.move(times, x, noise)
        xi = diffusion.times(diffusion.undo(amplitude), noise)
        killed = chain.finish(times, x, arrived, amplitude, noise)[1]
        nu = diffusion.covariance(amplitude)
        volume = diagonal(nu).log().sum(-1) if diffusion.diagonal else log_det(nu)
        return (
            -(dot(xi, xi) + volume) / 2
            - take(event.value, index)
            - (0 if killed is None else killed)
        )

    weights = (event.log_weights + event.value).softmax(0)
    pool = systematic(weights, torch.rand(weights.shape[1:], generator=stream, device=born.device))
    current = log_ratio(parents)
    for _ in range(_PROPOSALS):
        proposal = take(pool, torch.empty_like(parents).random_(len(pool), generator=stream))
        offered = log_ratio(proposal)
        accept = offered - current > -torch.empty_like(current).exponential_(generator=stream)
        parents, current = (
            torch.where(accept, proposal, parents),
            torch.where(accept, offered, current),
        )
    return parents
