"""Gradients through a discontinuous weight.

The pathwise gradient of a wall is zero. A change of parameters can instead be moved, by a change
of the noise variables, from the path into its density, where it appears as a score.
"""

import torch
from torch import Tensor

from torch_pathint.chain import Chain
from torch_pathint.numerics.derivatives import refuse_gradient
from torch_pathint.numerics.matrices import dot


class Score:
    """Steps whose states stop depending on the parameters wherever the weight may jump.

    Spreading the change of variables evenly over the time left until then keeps the variance
    finite as dt shrinks (the Bismut-Elworthy-Li formula). The values are those of `Chain.step`.
    """

    def __init__(self, chain: Chain) -> None:
        self.chain, model, grid = chain, chain.model, chain.grid
        moves = (term.discontinuous() for term in (model.drift, model.diffusion.term) if term)
        anywhere = (
            (model.potential is not None and model.potential.traits.jumps)
            or (model.reach is not None and (model.period is not None or model.reach.traits.jumps))
            or (model.record is not None and model.record.discontinuous() and model.full_rank)
            or (any(moves) and model.full_rank)
        )
        self.needed = anywhere or model.weight_jumps
        walls, seen = grid.times, model.likelihood is not None and model.likelihood.traits.jumps
        if not anywhere:
            walls = torch.cat([grid.times[grid.observed if seen else []], grid.times[-1:]])
        self.blocked = seen and bool(walls[0] == grid.times[0]) and bool(model.start.cov.any())
        remaining = walls[torch.searchsorted(walls, grid.times[1:])] - grid.times[:-1]
        self.shares = (grid.lengths / remaining).tolist()

    def step(self, k: int, state: Tensor, xi: Tensor) -> tuple[Tensor, Tensor]:
        """Step k, and its log-weight, which includes the score as a term whose value is zero."""
        chain, diffusion, share = self.chain, self.chain.model.diffusion, self.shares[k]
        times, x = chain.times[k], chain.position(state)
        amplitude = chain.amplitude(times, x)
        noise = diffusion.times(amplitude, xi)
        moved, fixed = chain.move(times, x, noise), amplitude.detach()
        undo = diffusion.undo(fixed)
        shift = diffusion.times(undo, share * (moved - moved.detach()))
        if diffusion.diagonal:
            stretch = (undo * (amplitude - fixed)).sum(-1)
        else:
            stretch = (undo.mT * (amplitude - fixed)).sum((-2, -1))
        moved = moved - diffusion.times(fixed, shift)
        state, killed = chain.finish(times, state, moved, amplitude, noise)
        return state, dot(xi, shift) - share * stretch - (0 if killed is None else killed)

    def guard(self, log_z: Tensor) -> Tensor:
        """log Z, refusing the derivatives that would be wrong."""
        model = self.chain.model
        if (self.blocked or not model.full_rank) and any(t.discontinuous() for t in model.weights):
            reason = (
                "The gradient through a jump in x needs noise on every coordinate, at all times "
                "before it. Smooth the jump"
            )
            return refuse_gradient(log_z, 1, reason)
        return refuse_gradient(log_z, 2, "A model that compares x has only first derivatives")
