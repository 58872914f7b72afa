"""What paths that cross a jump add to a gradient.

A jump lies where some gap g(x) changes sign. Each function here returns zeros, whose gradient is
the flow of probability through those surfaces as the parameters move the paths or the surfaces.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_pathint.numerics.derivatives import gradients, random_slopes, tangent, variable
from torch_pathint.numerics.matrices import dot

_FIRMNESS = 2.0  # a path's tangent fades as this power, squared, of its distance from a jump
_NEAREST, _FAR = 3, 1e9  # the gaps that a path heeds, and the size of one that is absent
_BANDWIDTH = 1.1  # spreads of the gap, for 2^14 paths


def _real(gaps: Tensor) -> Tensor:
    """A gap that is zero or infinite is constant there, and marks no surface."""
    return gaps.isfinite() & (gaps != 0)


def _twins(gaps: Tensor) -> Tensor:
    """`(J, J)`: whether each of the gaps `(n, ..., J)` has the surface of each earlier one."""
    sizes = torch.where(_real(gaps), gaps.detach(), 0).abs().flatten(0, -2).double()
    shape = (sizes / sizes.mean(0))[:8].nan_to_num(0)
    same = torch.isclose(shape[:, :, None], shape[:, None], 1e-4, 0) & (sizes[:8, None] > 0)
    return same.all(0).tril(-1) & (len(gaps) > 2)


def _counted(gaps: Tensor, wanted: Tensor) -> Tensor:
    """Where wanted gaps mark a surface that no earlier one does."""
    return _real(gaps) & wanted & ~_twins(gaps).any(-1)


def tangled(gaps: Tensor, tensors: Sequence[Tensor]) -> bool:
    """Whether two jumps lie on one surface but move apart, so that neither's own size is seen."""
    first, second = _twins(gaps).nonzero().unbind(1)
    if not len(first):
        return False
    rates = random_slopes(gaps, tensors) / gaps.detach()
    apart = (rates[..., first] - rates[..., second]).nan_to_num(0, 0, 0).std(0)
    return bool((apart > 1e-3 * rates[..., first].nan_to_num(0, 0, 0).std(0)).any())


def transport(
    gaps: Callable[[Tensor], tuple[Tensor, Tensor]],
    x: Tensor,
    xi: Tensor,
    steps: float,
    stream: torch.Generator,
) -> tuple[Tensor, Tensor]:
    """A change of the noise that keeps paths on their side of each jump; its divergence.

    `gaps(xi)` gives the gaps `(..., J)` that the noise leads to from `x`, and which count. On the
    surface of a gap g, the change -dg grad(g) / |grad(g)|^2 undoes that of the parameters, dg.
    Further off it fades, is shared among so many `steps`, and is blended with those of the other
    near gaps. Random signs from `stream` estimate the divergence, as Hutchinson does.
    """
    # Made from x, it is the graph's newest node, which spares autograd a walk through the past.
    free = variable(xi + 0 * x[..., :1])
    found, wanted = gaps(free)
    found = torch.where(_counted(found, wanted), found, _FAR)
    found = torch.nn.functional.pad(found, (0, 1), value=_FAR)
    nearest = found.detach().abs().topk(min(_NEAREST + 1, found.shape[-1]), largest=False)
    closeness = (nearest.values[..., :1] / found).square()
    near, shares = (part.gather(-1, nearest.indices) for part in (found, closeness))
    shares = (shares[..., :-1] - shares[..., -1:]) / closeness.sum(-1, keepdim=True)
    signs = torch.empty_like(xi).bernoulli_(0.5, generator=stream) * 2 - 1
    shift, divergence = torch.zeros_like(xi), torch.zeros_like(xi[..., 0])
    for gap, share in zip(near.unbind(-1), shares.unbind(-1), strict=False):
        (slope,) = gradients(gap, [free], True)
        scale = steps * dot(slope, slope) + (gap / _FIRMNESS).square()
        field = slope * (share / scale.clamp(min=torch.finfo(xi.dtype).tiny ** 0.4))[..., None]
        (bend,) = gradients(field, [free], False, signs)
        shift = shift - tangent(gap)[..., None] * field.detach()
        divergence = (
            divergence - dot(tangent(slope), field.detach()) - tangent(gap) * dot(bend, signs)
        )
    return shift, divergence


def flux(gaps: Tensor, wanted: Tensor) -> Tensor:
    """The score `(n, *batch)` of gaps `(n, *batch, J)` that the last noise did not move.

    Each side of a surface gains the paths at its edge. They are counted with a one-sided kernel,
    whose bias is of third order in a bandwidth that shrinks as n grows.
    """
    counted, values = _counted(gaps, wanted), gaps.detach().nan_to_num(0, 0, 0)
    sizes = torch.where(counted, values.abs() / values.std(0), torch.inf)
    nearest = sizes <= sizes.amin(-1, keepdim=True)
    score = torch.zeros_like(values)
    for side in (1, -1):
        own = nearest & (side * values > 0) & sizes.isfinite()
        mean = (values * own).sum(0) / own.sum(0)
        spread = (((values - mean) * own).square().sum(0) / own.sum(0)).sqrt()
        width = _BANDWIDTH * spread * (len(gaps) / 2**14) ** (-1 / 7)
        u = side * values / width
        kernel = (9 - 36 * u + 30 * u * u) / width
        score = score + side * torch.where(counted & (u > 0) & (u < 1), kernel, 0)
    return dot(score, tangent(torch.where(counted, gaps, 0)))


def crossing(before: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
    """Whether any of the gaps on the last axis changes sign, and the one that best shows where.

    One surface may have several gaps. That of a later switch may jump there, or lie flat on one
    side of it, so the choice is the gap that changes least, and passes through zero if any does.
    """
    before, after = before.detach(), after.detach()
    changes = (before.sign() != after.sign()) & (before - after).isfinite()
    sizes = (before - after).abs().clamp(max=_FAR) + _FAR * (before * after == 0)
    return changes.any(-1, keepdim=True), torch.where(changes, sizes, torch.inf).argmin(-1, True)


def delay(before: Tensor, after: Tensor, onward: Tensor, wanted: Tensor) -> Tensor:
    """By what share of a step `(...)` a path crosses later, given its gaps at three nodes.

    The rate on the first side then lasts that much longer: the saltation of hybrid systems. A path
    that turns back at once slides along the surface, and loses its tangent across it.
    """
    crossed, own = crossing(before * wanted, after * wanted)
    before, after, onward = (gaps.gather(-1, own) for gaps in (before, after, onward))
    first, second = (after - before).detach(), (onward - after).detach()
    speed = torch.where(first * second < 0, first - second, first)
    return (-tangent(torch.where(crossed, after, 0)) / torch.where(crossed, speed, 1))[..., 0]
