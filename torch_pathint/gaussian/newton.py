"""Newton's method for minima of the action, on many paths at once.

The equation for x is a constraint that iterates may violate, so this is sequential quadratic
programming. Steps are judged by the cost plus a penalty on the defects (Han and Powell's merit).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_pathint.gaussian.action import Action, StepExpansion
from torch_pathint.numerics.compilation import Kernel
from torch_pathint.numerics.linear_chain import LinearChain
from torch_pathint.numerics.matrices import diagonal, dot, mv, negative_part, total
from torch_pathint.numerics.noise import generator

MAX_ITERATIONS = 300
_CONVERGED = 1e-11  # a step's squared length, in standard deviations
_ROUNDING = {torch.float32: 1e-5, torch.float64: 1e-10}  # below this, steps that stop shrinking
_QUADRATIC = 1e-3  # below this the expansion is trusted without a line search
_CRAWL = 2e-3  # a path whose recent steps average less than this fraction is given up
_BACKTRACKS = 12
_PATIENCE = 15  # iterations before a path may be found hopeless
_HOPELESS = 30.0  # an action this far above the best adds nothing to Z


class _Step(NamedTuple):
    dx: Tensor
    dp: Tensor
    size: Tensor  # its squared length: in the action's own metric, plus relative to the path
    definite: Tensor  # whether it leads to a minimum of the expansion
    penalty: Tensor  # the merit's price on each defect
    merit: Tensor  # before the step
    slope: Tensor  # of the merit along the step


def minimise(action: Action, x: Tensor, p: Tensor) -> tuple[StepExpansion, Tensor]:
    """The expansion at the last iterate, and which paths `(n, *batch)` are at a minimum.

    Once each batch member has a minimum, paths that remain far worse are given up.
    """
    propose, attempt = (Kernel(f, action.compile, derivatives=True) for f in (_propose, _attempt))
    x, p = x.contiguous(), p.contiguous()
    penalty, previous = torch.zeros_like(p), torch.full_like(x[0, ..., 0], torch.inf)
    done = stuck = torch.zeros_like(previous, dtype=torch.bool)
    length = progress = torch.ones_like(previous)
    kicks = generator(0, x.device)
    for iteration in range(MAX_ITERATIONS):
        here, step = propose(action, x, p, penalty)
        definite = step.definite
        if not (definite | done | stuck).all():
            chain = _convexified(here, definite | done | stuck)
            step = _step(here, chain, penalty)
        floor = _ROUNDING[action.model.resolution] * (1 + here.cost.abs())
        still = (step.size < _CONVERGED) | ((step.size < floor) & (step.size > previous / 2))
        still = still | (definite & (step.size < action.slack))
        done, stuck = done | (still & definite), stuck | ~step.size.isfinite()
        settled, previous, penalty = done | stuck, step.size, step.penalty
        if settled.all() or (iteration >= _PATIENCE and _hopeless(here.cost, done, settled)):
            break

        trusted = settled | still | ((step.size < _QUADRATIC) & definite)
        length = torch.where(trusted, (~settled).to(x.dtype), (5 * length).clamp(max=1))
        for _ in range(_BACKTRACKS):
            x, p, accepted = attempt(action, here.x, here.p, step, length, trusted)
            if accepted.all():
                break
            length = torch.where(accepted, length, 0.3 * length)
        progress = 0.7 * progress + 0.3 * length
        stuck = stuck | ~accepted | (progress < _CRAWL)
        if (saddle := still & ~settled).any():
            x = torch.where(saddle[..., None], x + chain.fluctuations(1, kicks)[:, 0], x)
    return here, done


def _hopeless(cost: Tensor, done: Tensor, settled: Tensor) -> bool:
    best = torch.where(done, cost, torch.inf).amin(0)
    return bool((settled | (cost > best + _HOPELESS)).all())


def _propose(action: Action, x: Tensor, p: Tensor, penalty: Tensor) -> tuple[StepExpansion, _Step]:
    here = action.expand(x, p)
    return here, _step(here, here.chain(), penalty)


def _step(here: StepExpansion, chain: LinearChain, penalty: Tensor) -> _Step:
    (dx, dp), pull = here.step(chain), chain.momentum
    descent = dot(here.gradient, dx).sum(0)
    size = (dot(pull, mv(here.noise, pull)) + dot(here.defect, dp).abs()).sum(0) + descent.abs()
    scale = here.x.abs().amax(0) + diagonal(here.noise).sum(0).sqrt() + 1e-9
    size = size + total((dx.abs().amax(0) / scale).square())

    wanted = 1.5 * (here.p + dp).abs()
    penalty = torch.maximum(wanted, (penalty + wanted) / 2) + (0.01 * wanted.mean(0) + 1e-9)
    violation = dot(penalty, here.defect.abs()).sum(0)
    slope = descent - dot(here.p, here.defect).sum(0) - violation
    return _Step(dx, dp, size, chain.definite, penalty, here.cost + violation, slope.clamp(max=0))


def _convexified(here: StepExpansion, fine: Tensor) -> LinearChain:
    """The chain, with negative curvature removed until the paths not `fine` have a minimum."""
    negative, share = negative_part(here.curvature), torch.zeros_like(here.cost)
    for larger in (0.25, 1.0):
        share = torch.where(fine, share, larger)
        chain = here.chain(here.curvature + share[..., None, None] * negative)
        if (fine := fine | chain.definite).all():
            break
    return chain


def _attempt(
    action: Action, x: Tensor, p: Tensor, step: _Step, length: Tensor, trusted: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Take a fraction of the step where that is trusted or lowers the merit enough."""
    moved_x, moved_p = x + length[..., None] * step.dx, p + length[..., None] * step.dp
    accepted = trusted
    if torch.compiler.is_compiling() or not trusted.all():
        merit, mended = _merit(action, moved_x, moved_p, step.penalty)
        accepted = trusted | (merit <= step.merit + 1e-4 * length * step.slope)
        moved_p = torch.where(trusted[..., None], moved_p, mended)
    moves = (accepted & (length > 0))[..., None]
    return torch.where(moves, moved_x, x), torch.where(moves, moved_p, p), accepted


def _merit(action: Action, x: Tensor, p: Tensor, penalty: Tensor) -> tuple[Tensor, Tensor]:
    """The merit, after noise has made up for those defects for which that is cheaper; and that p.

    Without this the drift's curvature alone would reject good steps (the Maratos effect).
    """
    cost, defect, noise = action.evaluate(x, p)
    variance = diagonal(noise)
    change = torch.where(variance > 0, (p - defect / variance).clamp(-penalty, penalty) - p, 0)
    shift = mv(noise, change)
    plain = dot(penalty, defect.abs())
    mended = dot(penalty, (defect + shift).abs()) + dot(p + change / 2, shift)
    return cost + torch.minimum(plain, mended).sum(0), p + change * (mended < plain)[..., None]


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
