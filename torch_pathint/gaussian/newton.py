"""Newton's method for minima of the action, on many paths at once.

The equation for x is a constraint that iterates may violate, so this is sequential quadratic
programming. Steps are judged by the cost plus a penalty on the defects (Han and Powell's merit).
"""

import torch
from torch import Tensor

from torch_pathint.gaussian.action import Action, StepExpansion
from torch_pathint.numerics.linear_chain import LinearChain
from torch_pathint.numerics.matrices import diagonal, dot, mv, negative_part, total
from torch_pathint.numerics.noise import generator

MAX_ITERATIONS = 300
_CONVERGED = 1e-11  # a step's squared length, in standard deviations
_ROUNDING = {torch.float32: 1e-5, torch.float64: 1e-10}  # below this, steps that stop shrinking
_QUADRATIC = 1e-3  # below this the expansion is trusted without a line search
_HOPELESS = 30.0  # an action this far above the best adds nothing to Z


def minimise(action: Action, x: Tensor, p: Tensor) -> tuple[StepExpansion, Tensor]:
    """The expansion at the last iterate, and which paths `(n, *batch)` are at a minimum.

    Once each batch member has a minimum, paths that remain far worse are given up.
    """
    model = action.model
    penalty, previous = torch.zeros_like(p), torch.full_like(x[0, ..., 0], torch.inf)
    done = stuck = torch.zeros_like(previous, dtype=torch.bool)
    kicks = generator(0, x.device)
    for iteration in range(MAX_ITERATIONS):
        here = action.expand(x, p)
        chain = _convex_chain(here, ~(done | stuck))
        dx, dp = here.step(chain)
        size = _size(here, chain, dp)
        floor = _ROUNDING[model.dtype] * (1 + here.cost.abs())
        still = (size < _CONVERGED) | ((size < floor) & (size > previous / 2))
        done, previous = done | (still & here.solved.definite), size
        stuck = stuck | ~size.isfinite()
        best = torch.where(done, here.cost, torch.inf).amin(0)
        settled = done | stuck
        if (settled | ((here.cost > best + _HOPELESS) & (iteration >= 15))).all():
            break

        wanted = 1.5 * (p + dp).abs()
        penalty = torch.maximum(wanted, (penalty + wanted) / 2) + 0.01 * wanted.mean(0) + 1e-9
        trusted = settled | still | ((size < _QUADRATIC) & here.solved.definite)
        length = _line_search(action, here, dx, dp, penalty, trusted)
        stuck = stuck | (length == 0)
        moving, length = ~(done | stuck)[..., None], length[..., None]
        x, p = torch.where(moving, x + length * dx, x), torch.where(moving, p + length * dp, p)
        if (saddle := still & ~settled).any():
            x = torch.where(saddle[..., None], x + chain.fluctuations(1, kicks)[:, 0], x)
    return here, done


def _convex_chain(here: StepExpansion, active: Tensor) -> LinearChain:
    """The expansion's own chain or, where that has no minimum, one with less negative curvature."""
    chain = here.solved
    if (chain.definite | ~active).all():
        return chain
    negative, share = negative_part(here.curvature), torch.zeros_like(here.cost)
    for larger in (0.25, 1.0):
        share = torch.where(chain.definite, share, larger)
        chain = here.chain(here.curvature + share[..., None, None] * negative)
        if (chain.definite | ~active).all():
            break
    return chain


def _size(here: StepExpansion, chain: LinearChain, dp: Tensor) -> Tensor:
    """The squared length of a step: in the action's own metric, plus relative to the path."""
    dx, pull = chain.mean, chain.momentum
    terms = dot(pull, mv(here.noise, pull)) + dot(here.defect, dp).abs()
    scale = here.x.abs().amax(0) + diagonal(here.noise).sum(0).sqrt() + 1e-9
    relative = total((dx.abs().amax(0) / scale).square())
    return terms.sum(0) + dot(here.gradient, dx).sum(0).abs() + relative


def _line_search(
    action: Action, here: StepExpansion, dx: Tensor, dp: Tensor, penalty: Tensor, trusted: Tensor
) -> Tensor:
    """For each path, a fraction of the step that lowers the merit enough; 0 if none does."""
    length = torch.ones_like(here.cost)
    if trusted.all():
        return length
    violation = dot(penalty, here.defect.abs()).sum(0)
    slope = (dot(here.gradient, dx) - dot(here.p, here.defect)).sum(0) - violation
    accepted = trusted
    for _ in range(24):
        fraction = length[..., None]
        cost, defect = action.evaluate(here.x + fraction * dx, here.p + fraction * dp)
        change = cost + dot(penalty, defect.abs()).sum(0) - here.cost - violation
        accepted = accepted | (change <= 1e-4 * length * slope.clamp(max=0))
        if accepted.all():
            break
        length = torch.where(accepted, length, length * 0.4)
    return length * accepted


def differentiable(action: Action, here: StepExpansion) -> StepExpansion:
    """The same minimum as a function of the model's parameters.

    Each Newton step from a solution leaves its value alone and doubles the number of derivatives
    that are right, so two steps give the implicit function to third order without unrolling.
    """
    x, p = here.x, here.p
    for _ in range(2):
        here = action.expand(x, p)
        dx, dp = here.step(here.solved)
        x, p = x + (dx - dx.detach()), p + (dp - dp.detach())
    return action.expand(x, p)
