"""Gradients through a discontinuous weight.

The pathwise gradient of a wall is zero. A change of parameters can instead be moved, by a change
of the noise variables, from the path into its density, where it appears as a score.
"""

import torch
from torch import Tensor

from torch_pathint.chain import Chain
from torch_pathint.numerics.derivatives import refuse_gradient
from torch_pathint.numerics.matrices import dot, mv


class Score:
    """Steps whose states stop depending on the parameters wherever the weight may jump.

    Spreading the change of variables evenly over the time left until then keeps the variance
    finite as dt shrinks (the Bismut-Elworthy-Li formula). The values are those of `Chain.step`.
    """

    def __init__(self, chain: Chain) -> None:
        self.chain, model, grid = chain, chain.model, chain.grid
        moves = [part.traits.jumps for part in (model.drift, model.diffusion) if part is not None]
        self.needed = model.weight_jumps or (any(moves) and self._full_rank())
        if not self.needed:
            return
        if any(moves) or (model.potential is not None and model.potential.traits.jumps):
            walls = grid.times
        else:
            seen = model.likelihood is not None and model.likelihood.traits.jumps
            walls = torch.cat([grid.times[grid.observed if seen else []], grid.times[-1:]])
        remaining = walls[torch.searchsorted(walls, grid.times[1:])] - grid.times[:-1]
        self.shares = (grid.lengths / remaining).tolist()

    def _full_rank(self) -> bool:
        model = self.chain.model
        amplitude = model.diffusion(self.chain.times[0, 0], model.origin[None]).detach()
        return bool(
            (torch.linalg.matrix_rank(model.diffusion.matrix(amplitude)) == model.dim).all()
        )

    def step(self, k: int, x: Tensor, log_weights: Tensor, xi: Tensor) -> tuple[Tensor, Tensor]:
        """Step k. The score is added to the log-weights as a term whose value is zero."""
        chain, diffusion, share = self.chain, self.chain.model.diffusion, self.shares[k]
        t, t_potential, dt = chain.times[k, 0], chain.times[k, 1], chain.times[k, 2].to(x.dtype)
        moved, _ = chain.step(chain.times[k], x, xi)
        amplitude = diffusion(t, x) * dt.sqrt()
        fixed, change = amplitude.detach(), share * (moved - moved.detach())
        if diffusion.diagonal:
            undo = torch.where(fixed == 0, 0, 1 / fixed)
            shift, stretch = undo * change, (undo * (amplitude - fixed)).sum(-1)
        else:
            undo = torch.linalg.pinv(fixed)
            shift, stretch = mv(undo, change), (undo.mT * (amplitude - fixed)).sum((-2, -1))
        moved = moved - diffusion.times(fixed, shift)
        log_weights = log_weights + dot(xi, shift) - share * stretch
        if chain.model.potential is not None:
            noise = diffusion.times(fixed, xi)
            log_weights = log_weights - chain.killing(t_potential, dt, x, moved, noise)
        return moved, log_weights

    def guard(self, log_z: Tensor) -> Tensor:
        """log Z, refusing the derivatives that would be wrong."""
        if not (self.needed and log_z.requires_grad):
            return log_z
        if self._full_rank() or not any(term.discontinuous() for term in self.chain.model.weights):
            return refuse_gradient(log_z, 2, "A model that compares x has only first derivatives")
        reason = "The gradient through a jump in x needs noise on every coordinate; smooth the jump"
        return refuse_gradient(log_z, 1, reason)
