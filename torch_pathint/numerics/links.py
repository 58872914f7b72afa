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


def unweighted(transition: Tensor, offset: Tensor, noise: Tensor) -> Link:
    return Link(transition, offset, noise, torch.zeros_like(offset), torch.zeros_like(noise))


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


def _tilt(link: Link, after: Weight, shrink: Tensor) -> Link:
    transition = mm(shrink, link.transition)
    offset = mv(shrink, link.offset + mv(link.noise, after.slope))
    noise = symmetric(mm(shrink, link.noise))
    return Link(transition, offset, noise, *_pull_back(link, after, transition))


def _log_tilt(link: Link, after: Weight, narrowing: Tensor, shrink: Tensor) -> Tensor:
    slope = after.slope - mv(after.curvature, link.offset)
    spread = dot(slope, mv(shrink, mv(link.noise, slope)))
    return (dot(after.slope + slope, link.offset) + spread - log_det(narrowing)) / 2


def tilt(link: Link, after: Weight) -> Link:
    """The link times a weight on x'."""
    return _tilt(link, after, inverse(pivot(link, after)))


def log_tilt(link: Link, after: Weight) -> Tensor:
    """The log of the constant that `tilt`, `pull_back` and `compose` leave out."""
    return _log_tilt(link, after, narrowing := pivot(link, after), inverse(narrowing))


def weigh(link: Link, after: Weight) -> Scaled:
    """`tilt` and `log_tilt`, for the price of one inverse."""
    shrink = inverse(narrowing := pivot(link, after))
    return _tilt(link, after, shrink), _log_tilt(link, after, narrowing, shrink)


def chained(first: Link, second: Link) -> Link:
    """`compose`, where `second` has no weight, or `first` already holds it."""
    return Link(
        mm(second.transition, first.transition),
        mv(second.transition, first.offset) + second.offset,
        sandwich(second.transition, first.noise) + second.noise,
        first.slope,
        first.curvature,
    )


def compose(first: Link, second: Link) -> Link:
    """The link across two steps, with the state between them integrated out."""
    return chained(tilt(first, weight_of(second)), second)


def join(first: Scaled, second: Scaled) -> Scaled:
    """`compose`, with the constants."""
    weighed, gain = weigh(first[0], weight_of(second[0]))
    return chained(weighed, second[0]), first[1] + second[1] + gain


def reduce(chain: Link, log_scale: Tensor) -> Scaled:
    """The one link across a whole chain. A field of length 1 in time is shared by all links."""

    def part(which: slice) -> Scaled:
        return Link(*(f[which] if len(f) > 1 else f for f in chain)), log_scale[which]

    if (n := len(log_scale)) == 1:
        return chain, log_scale
    whole = reduce(*join(part(slice(0, n - 1, 2)), part(slice(1, n, 2))))
    return join(whole, part(slice(n - 1, n))) if n % 2 else whole


def observe(link: Link, operator: Tensor | None, value: Tensor, cov: Tensor) -> Scaled:
    """The link times N(value; operator x', cov). `cov` may be singular, and None observes x'."""
    if operator is None:
        precision = inverse(spread := link.noise + cov)
        keep, seen, surprise = mm(cov, precision), link.transition, value - link.offset
        cross, noise = link.noise, mm(keep, link.noise)
    else:
        cross = mm(link.noise, operator.mT)
        precision = inverse(spread := mm(operator, cross) + cov)
        keep = plus_identity(-mm(gain := mm(cross, precision), operator))
        seen, surprise = mm(operator, link.transition), value - mv(operator, link.offset)
        noise = sandwich(keep, link.noise) + sandwich(gain, cov)  # Joseph's form
    scaled = mv(precision, surprise)
    observed = Link(
        mm(keep, link.transition),
        link.offset + mv(cross, scaled),
        symmetric(noise),
        link.slope + mv(seen.mT, scaled),
        link.curvature + symmetric(sandwich(seen.mT, precision)),
    )
    return observed, -(dot(surprise, scaled) + log_det(2 * math.pi * spread)) / 2
