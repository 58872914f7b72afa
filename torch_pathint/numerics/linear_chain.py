"""The linear-Gaussian chain solver, parallel in time."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torch_pathint.numerics import links
from torch_pathint.numerics.lazy import lazy
from torch_pathint.numerics.links import Link, Weight
from torch_pathint.numerics.matrices import (
    inverse,
    log_det,
    mm,
    mv,
    plus_identity,
    root,
    sandwich,
    semidefinite,
    symmetric,
)
from torch_pathint.numerics.noise import standard_normal
from torch_pathint.numerics.scan import each, rows, scan


class Normal(NamedTuple):
    mean: Tensor
    cov: Tensor


class Split(NamedTuple):
    """N(mean, cov + root root^T), where forming the sum might lose the digits of `cov`."""

    mean: Tensor
    cov: Tensor
    root: Tensor

    def summed(self) -> Normal:
        return Normal(self.mean, self.cov + mm(self.root, self.root.mT))


class _Affine(NamedTuple):
    matrix: Tensor
    offset: Tensor


class _Point(NamedTuple):
    x: Tensor


def walk(matrix: Tensor, offset: Tensor) -> Tensor:
    """Solve x[k] = matrix[k] x[k - 1] + offset[k]."""
    return scan(
        _Affine(matrix[1:], offset[1:]),
        _Point(offset[:1]),
        lambda a, b: _Affine(mm(b.matrix, a.matrix), mv(b.matrix, a.offset) + b.offset),
        lambda step, point: _Point(mv(step.matrix, point.x) + step.offset),
    ).x


def push(link: Link, state: Normal) -> Normal:
    """The law after a link, from that before it."""
    carry = mm(link.transition, inverse(plus_identity(mm(state.cov, link.curvature))))
    mean = mv(carry, state.mean + mv(state.cov, link.slope)) + link.offset
    return Normal(mean, symmetric(mm(mm(carry, state.cov), link.transition.mT) + link.noise))


def laws(chain: Link, first: Normal) -> Normal:
    """The law `first`, and then that after each link."""
    return scan(chain, first, links.compose, push)


class LinearChain:
    """States x[0], ..., x[n], where link k leads to x[k] and `final` weighs x[n].

    Link 0 is the start: its transition and weight are zero. Time is the first axis. Everything
    is computed on demand.
    """

    def __init__(self, chain: Link, final: Weight | None = None) -> None:
        self.links = chain
        if final is not None:
            self.final = final

    @lazy
    def final(self) -> Weight:
        return each(lambda field: field[:1] * 0, links.weight_of(self.links))

    @lazy
    def future(self) -> Weight:
        """The weight that all later links put on each state. Its curvature is Riccati's S."""
        backwards = each(lambda field: field[1:].flip(0), self.links)
        found = scan(backwards, self.final, lambda a, b: links.compose(b, a), links.pull_back)
        return each(lambda field: field.flip(0), found)

    @lazy
    def smoothed(self) -> Link:
        """Each step given the future: together, the normalised measure as a Markov chain."""
        return links.tilt(self.links, self.future)

    @lazy
    def definite(self) -> Tensor:
        """Whether the integral converges: the mean is a minimum of the action, not a saddle."""
        return semidefinite(self.smoothed.noise).all(0)

    @lazy
    def log_z(self) -> Tensor:
        """The log of the integral over all states."""
        return self.gains.sum(0)

    @lazy
    def gains(self) -> Tensor:
        """Each link's share of `log_z`."""
        return links.log_tilt(self.links, self.future)

    @lazy
    def log_volume(self) -> Tensor:
        """The determinant's share of `log_z`."""
        return -log_det(links.pivot(self.links, self.future)).sum(0) / 2

    @lazy
    def mean(self) -> Tensor:
        return walk(self.smoothed.transition, self.smoothed.offset)

    @lazy
    def momentum(self) -> Tensor:
        """The gradient of the future's log-weight at the mean."""
        return self.future.slope - mv(self.future.curvature, self.mean)

    @lazy
    def cov(self) -> Tensor:
        return self._walked_cov

    @lazy
    def _walked_cov(self) -> Tensor:
        matrix, noise = self.smoothed.transition, self.smoothed.noise
        found = scan(
            _Affine(matrix[1:], noise[1:]),
            _Point(noise[:1]),
            lambda a, b: _Affine(mm(b.matrix, a.matrix), sandwich(b.matrix, a.offset) + b.offset),
            lambda step, point: _Point(sandwich(step.matrix, point.x) + step.offset),
        )
        return symmetric(found.x)

    @lazy
    def filtered(self) -> Normal:
        """The law of each state under the links up to it."""
        start = Normal(self.links.offset[:1], self.links.noise[:1])
        return laws(rows(self.links, slice(1, None)), start)

    def fluctuations(self, n: int, generator: torch.Generator) -> Tensor:
        """Draws of the deviation from the mean, with the n draws on the second axis."""
        step = self.smoothed
        shape = (len(step.offset), n, *step.offset.shape[1:])
        xi = standard_normal(shape, step.offset, generator)
        return walk(step.transition[:, None], mv(root(step.noise)[:, None], xi))


class Deferred(LinearChain):
    """A chain whose links are made when first needed, and broadcast to states of that `shape`."""

    def __init__(self, make: Callable[[], Link], shape: torch.Size) -> None:
        self._make, self._shape = make, shape

    @lazy
    def links(self) -> Link:
        shape = self._shape
        return each(lambda f: f.expand(*shape, *f.shape[len(shape) :]), self._make())
