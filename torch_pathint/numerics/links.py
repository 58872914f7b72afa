"""The algebra of one linear-Gaussian step with a quadratic weight.

A link is the kernel

    K(x -> x') = exp(slope.x - x.curvature.x / 2) N(x'; transition x + offset, noise).

Links are closed under composition, which is what makes time parallel. No formula inverts `noise`
or `curvature`, so the first may be singular and the second indefinite. Constant factors are left
out; the functions that produce one return its logarithm.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_pathint.numerics.matrices import (
    diagonal,
    dot,
    inverse,
    log_det,
    mm,
    mv,
    plus_identity,
    sandwich,
    symmetric,
)


class Link(NamedTuple):
    transition: Tensor
    offset: Tensor
    noise: Tensor
    slope: Tensor
    curvature: Tensor


class Weight(NamedTuple):
    """The function exp(slope.x - x.curvature.x / 2)."""

    slope: Tensor
    curvature: Tensor


Scaled = tuple[Link, Tensor]  # links, and the logs of their constants


def weight_of(link: Link) -> Weight:
    return Weight(link.slope, link.curvature)


def pivot(link: Link, after: Weight) -> Tensor:
    """The matrix by which a weight on x' narrows the link's noise."""
    return plus_identity(mm(link.noise, after.curvature))


def _pull_back(link: Link, after: Weight, transition: Tensor) -> Weight:
    slope = mv(transition.mT, after.slope - mv(after.curvature, link.offset))
    curvature = symmetric(mm(transition.mT, mm(after.curvature, link.transition)))
    return Weight(link.slope + slope, link.curvature + curvature)


def pull_back(link: Link, after: Weight) -> Weight:
    """The weight on x left by integrating over x': one step of the Riccati equation."""
    return _pull_back(link, after, mm(inverse(pivot(link, after)), link.transition))


def tilt(link: Link, after: Weight) -> Link:
    """The link times a weight on x'."""
    shrink = inverse(pivot(link, after))
    transition = mm(shrink, link.transition)
    offset = mv(shrink, link.offset + mv(link.noise, after.slope))
    noise = symmetric(mm(shrink, link.noise))
    return Link(transition, offset, noise, *_pull_back(link, after, transition))


def log_tilt(link: Link, after: Weight) -> Tensor:
    """The log of the constant that `tilt`, `pull_back` and `compose` leave out."""
    narrowing = pivot(link, after)
    slope = after.slope - mv(after.curvature, link.offset)
    spread = dot(slope, mv(inverse(narrowing), mv(link.noise, slope)))
    return (dot(after.slope + slope, link.offset) + spread - log_det(narrowing)) / 2


def compose(first: Link, second: Link) -> Link:
    """The link across two steps, with the state between them integrated out."""
    first = tilt(first, weight_of(second))
    return Link(
        mm(second.transition, first.transition),
        mv(second.transition, first.offset) + second.offset,
        sandwich(second.transition, first.noise) + second.noise,
        first.slope,
        first.curvature,
    )


def join(first: Scaled, second: Scaled) -> Scaled:
    """`compose`, with the constants."""
    gain = log_tilt(first[0], weight_of(second[0]))
    return compose(first[0], second[0]), first[1] + second[1] + gain


def reduce(chain: Link, log_scale: Tensor) -> Scaled:
    """The one link across a whole chain. A field of length 1 in time is shared by all links."""

    def part(which: slice) -> Scaled:
        return Link(*(f[which] if len(f) > 1 else f for f in chain)), log_scale[which]

    if (n := len(log_scale)) == 1:
        return chain, log_scale
    whole = reduce(*join(part(slice(0, n - 1, 2)), part(slice(1, n, 2))))
    return join(whole, part(slice(n - 1, n))) if n % 2 else whole


def observe(link: Link, operator: Tensor, value: Tensor, cov: Tensor) -> tuple[Link, Tensor]:
    """The link times N(value; operator x', cov), and the log constant. `cov` may be singular."""
    spread = sandwich(operator, link.noise) + cov
    precision = inverse(spread)
    gain = mm(mm(link.noise, operator.mT), precision)
    keep = plus_identity(-mm(gain, operator))
    seen = mm(operator, link.transition)
    surprise = value - mv(operator, link.offset)
    scaled = mv(precision, surprise)
    observed = Link(
        mm(keep, link.transition),
        link.offset + mv(gain, surprise),
        symmetric(sandwich(keep, link.noise) + sandwich(gain, cov)),  # Joseph's form
        link.slope + mv(seen.mT, scaled),
        link.curvature + symmetric(sandwich(seen.mT, precision)),
    )
    return observed, -(dot(surprise, scaled) + log_det(2 * math.pi * spread)) / 2


def hamiltonian_matrix(jacobian: Tensor, noise: Tensor, curvature: Tensor) -> Tensor:
    """The generator of dx/dt = jacobian x + noise p, dp/dt = curvature x - jacobian^T p."""
    top = torch.cat([jacobian, noise.expand_as(jacobian)], -1)
    return torch.cat([top, torch.cat([curvature, -jacobian.mT], -1)], -2)


def from_flow(flow: Tensor, divergence: Tensor) -> tuple[Link, Tensor]:
    """The link, and its log constant, of the linear Hamiltonian flow `(x, p) -> flow (x, p)`.

    `divergence` is the integral of the trace of the drift's Jacobian. By Liouville's formula the
    constant equals -integral tr(nu S) / 2 dt.
    """
    d = flow.shape[-1] // 2
    back = inverse(flow[..., d:, d:])
    zero = torch.zeros_like(back[..., 0])
    noise, curvature = mm(flow[..., :d, d:], back), mm(back, flow[..., d:, :d])
    link = Link(back.mT, zero, symmetric(noise), zero, symmetric(curvature))
    return link, (log_det(back) - divergence) / 2


def rate(jacobian: Tensor, noise: Tensor, curvature: Tensor) -> Tensor:
    """About the largest eigenvalue of `hamiltonian_matrix`, in a form that units do not change."""
    square = (jacobian * jacobian.mT + noise * curvature).abs()
    return square.sum(-1).amax(-1).sqrt()


def exact(drift: Tensor, jacobian: Tensor, noise: Tensor, killing: Weight) -> tuple[Link, Tensor]:
    """The link, and its log constant, of a linear SDE with quadratic killing over unit time.

    The drift is `drift + jacobian x`, and the log-weight grows at the rate `killing`. A matrix
    exponential over a short time is doubled up, which stays accurate for stiff equations.
    """
    d = drift.shape[-1]
    bound = rate(jacobian, noise, killing.curvature.detach()) + diagonal(jacobian).abs().amax(-1)
    doublings = math.ceil(math.log2(max(1.0, float(bound.detach().nan_to_num(0, 0).max()))))

    def bordered(matrix: Tensor, column: Tensor, row: Tensor) -> Tensor:
        """Act on (x, 1), which makes the affine terms linear."""
        top = torch.cat([matrix.expand_as(jacobian), column[..., None]], -1)
        return torch.cat([top, torch.nn.functional.pad(row, (0, 1))[..., None, :]], -2)

    zero = torch.zeros_like(drift)
    generator = hamiltonian_matrix(
        bordered(jacobian, drift, zero),
        bordered(noise, zero, zero),
        bordered(killing.curvature, -killing.slope, -killing.slope),
    )
    flow = torch.linalg.matrix_exp(generator / 2**doublings)
    wide, log_scale = from_flow(flow, diagonal(jacobian).sum(-1) / 2**doublings)
    link = Link(
        wide.transition[..., :d, :d],
        wide.transition[..., :d, d],
        wide.noise[..., :d, :d],
        -wide.curvature[..., :d, d],
        wide.curvature[..., :d, :d],
    )
    log_scale = log_scale - wide.curvature[..., d, d] / 2
    for _ in range(doublings):
        link, log_scale = compose(link, link), 2 * log_scale + log_tilt(link, weight_of(link))
    return link, log_scale
