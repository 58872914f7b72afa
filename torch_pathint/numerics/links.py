"""The algebra of one linear-Gaussian step with a quadratic weight.

A link is the kernel

    K(x -> x') = exp(slope.x - x.curvature.x / 2) N(x'; transition x + offset, noise).

Links are closed under composition, which is what makes time parallel. No formula inverts `noise`
or `curvature`, so the first may be singular and the second indefinite. Constant factors are left
out; the functions that produce one return its logarithm.

Digits are lost where a wide noise meets a sharp weight. A *strain* bounds the factor by which that
magnifies rounding, and a *doubt* bounds the error of a logarithm, in units of one rounding.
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
    scales,
    symmetric,
    total,
    whitener,
)

SINGULAR = 1e-13  # a share of a number that its rounding could account for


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


class Observed(NamedTuple):
    """Links times exp(log_scale - |rows x - values|^2 / 2).

    This square-root form of a weight keeps the digits that its slope and curvature lose.
    """

    link: Link
    log_scale: Tensor
    rows: Tensor
    values: Tensor
    strain: Tensor  # of the observations

    @staticmethod
    def nowhere(link: Link, p: int) -> "Observed":
        """With room for p observed numbers at each link."""
        *lead, d = link.offset.shape
        zero, shape = link.offset.new_zeros(()), (lead[0], *[1] * (len(lead) - 1))
        rows, values = zero.expand(*shape, p, d), zero.expand(*shape, p)
        return Observed(link, zero.expand(shape), rows, values, zero.expand(shape))

    @staticmethod
    def whitened(
        link: Link, whiten: Tensor, rows: Tensor, values: Tensor, strain: Tensor
    ) -> "Observed":
        """The density is NaN if rounding alone keeps the observations from being singular."""
        values = torch.where(strain[..., None] < 1 / SINGULAR, values, torch.nan)
        log_scale, strain = (
            v.expand(len(values), *v.shape[1:]) for v in (log_peak(whiten), strain)
        )
        return Observed(link, log_scale, rows, values, strain)

    def scaled(self) -> Scaled:
        link, log_scale, rows, values, _ = self
        if rows.shape[-2] == 0:
            return link, log_scale
        slope, curvature = link.slope + mv(rows.mT, values), link.curvature + mm(rows.mT, rows)
        return link._replace(slope=slope, curvature=curvature), log_scale - dot(values, values) / 2


def unweighted(transition: Tensor, offset: Tensor, noise: Tensor) -> Link:
    return Link(transition, offset, noise, torch.zeros_like(offset), torch.zeros_like(noise))


def weight_of(link: Link) -> Weight:
    return Weight(link.slope, link.curvature)


def pivot(link: Link, after: Weight) -> Tensor:
    """The matrix by which a weight on x' narrows the link's noise."""
    return plus_identity(mm(link.noise, after.curvature))


def strain(noise: Tensor, curvature: Tensor) -> Tensor:
    """Of `pivot`. With one coordinate nothing cancels."""
    products = dot(diagonal(noise.detach()), diagonal(curvature.detach()).abs())
    return products if noise.shape[-1] > 1 else torch.zeros_like(products)


def doubt(noise: Tensor, curvature: Tensor, gain: Tensor) -> Tensor:
    """Of the `gain` that `log_tilt` gave."""
    return (1 + strain(noise, curvature)) * (1 + gain.detach().abs())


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


def doubted_join(first: Scaled, second: Scaled) -> tuple[Scaled, Tensor]:
    """`join`, and its doubt summed over time."""
    weighed, gain = weigh(first[0], weight_of(second[0]))
    found = chained(weighed, second[0]), first[1] + second[1] + gain
    return found, doubt(first[0].noise, second[0].curvature, gain).sum(0)


def reduce(chain: Link, log_scale: Tensor) -> tuple[Scaled, Tensor]:
    """The one link across a whole chain, and the doubt of its constant.

    A field of length 1 in time is shared by all links.
    """

    def part(which: slice) -> Scaled:
        return Link(*(f[which] if len(f) > 1 else f for f in chain)), log_scale[which]

    if (n := len(log_scale)) == 1:
        return (chain, log_scale), log_scale.new_zeros(())
    pairs, early = doubted_join(part(slice(0, n - 1, 2)), part(slice(1, n, 2)))
    whole, late = reduce(*pairs)
    whole, last = doubted_join(whole, part(slice(n - 1, n))) if n % 2 else (whole, 0)
    return whole, early + late + last


def reduce_parts(parts: list[Scaled]) -> tuple[Scaled, Tensor]:
    """`reduce`, for a chain in parts that each share their own fields."""
    whole, doubt = reduce(*parts[0])
    for part in parts[1:]:
        later, own = reduce(*part)
        whole, more = doubted_join(whole, later)
        doubt = doubt + own + more
    return whole, doubt


def reach(noise: Tensor, operator: Tensor | None, cov: Tensor) -> Tensor:
    """The largest sd that each observed number could have, if nothing in it cancelled."""
    spread = scales(noise)
    return scales(cov) + (spread if operator is None else mv(operator.detach().abs(), spread))


def observe(link: Link, operator: Tensor | None, value: Tensor, cov: Tensor) -> Observed:
    """The link times N(value; operator x', cov). `cov` may be singular, and None observes x'."""
    if operator is None:
        whiten = whitener(link.noise + cov)
        cross, keep = mm(link.noise, whiten.mT), mm(mm(cov, whiten.mT), whiten)
        seen, surprise, noise = link.transition, value - link.offset, mm(keep, link.noise)
    else:
        whiten = whitener(mm(operator, cross := mm(link.noise, operator.mT)) + cov)
        keep = plus_identity(-mm(gain := mm(cross := mm(cross, whiten.mT), whiten), operator))
        seen, surprise = mm(operator, link.transition), value - mv(operator, link.offset)
        noise = sandwich(keep, link.noise) + sandwich(gain, cov)  # Joseph's form
    values = mv(whiten, surprise)
    moved = mm(keep, link.transition), link.offset + mv(cross, values), symmetric(noise)
    sizes = mv(whiten.detach().abs(), reach(link.noise, operator, cov))
    link = Link(*moved, *weight_of(link))
    return Observed.whitened(link, whiten, mm(whiten, seen), values, dot(sizes, sizes))


def log_peak(whiten: Tensor) -> Tensor:
    """The largest log-density of the normal law that has this `whitener`."""
    return total(diagonal(whiten).log()) - whiten.shape[-1] * math.log(2 * math.pi) / 2
