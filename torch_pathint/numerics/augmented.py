"""A linear-Gaussian chain whose start may be as wide as one likes.

A covariance cannot hold a variance of 1e12 in one direction and 1e-8 in another. So the chain is
solved for a given start s, which leaves only the noise of the steps in its covariances, and the
start is found by least squares in square-root form. This is de Jong's augmented filter.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_pathint.numerics import links
from torch_pathint.numerics.lazy import lazy
from torch_pathint.numerics.linear_chain import LinearChain, Normal, Split, walk
from torch_pathint.numerics.links import SINGULAR, Link, Observed, Weight
from torch_pathint.numerics.matrices import (
    diagonal,
    dot,
    eye,
    mm,
    mv,
    plus_identity,
    sandwich,
    scales,
    side_by_side,
    total,
    whitener,
)
from torch_pathint.numerics.noise import standard_normal
from torch_pathint.numerics.rounding import ROUNDING, rounding_error
from torch_pathint.numerics.scan import each, joined, rows, scan


class _Equations(NamedTuple):
    """Rows (a, b), each of which says that a.u - b is standard normal."""

    table: Tensor

    def stacked(self, other: "_Equations") -> "_Equations":
        return _Equations(torch.cat([self.table, other.table], -2))

    def solved(self, known: "_Equations") -> "_Equations":
        """Both, as a triangle. The small rows go last, where they keep their digits."""
        triangle = torch.linalg.qr(self.stacked(known).table).R
        return _Equations(triangle * diagonal(triangle).sign()[..., None])


class Source(NamedTuple):
    """s = mean + root u, for standard normal u."""

    mean: Tensor
    root: Tensor


class _Start(NamedTuple):
    """s - source.mean ~ N(mean, root root^T), and the log of the integral that normalised it."""

    mean: Tensor
    root: Tensor
    log_z: Tensor


class Augmented(LinearChain):
    """A chain whose first link leads from a `source` s.

    `make` gives its links when they are first needed, in parts whose fields may have length 1 on
    axes where they are shared. `costs` says whether they have weights beside their rows.
    """

    def __init__(self, make: Callable[[], list[Observed]], source: Source, costs: bool) -> None:
        self._make, self._costs, (self._mean, self._root) = make, costs, source

    @lazy
    def _given(self) -> list[Observed]:
        return self._make()

    @lazy
    def _parts(self) -> list[Observed]:
        """With no field shared."""
        axes, source = self._root.ndim - 2, (self._mean, self._root)
        fields = (field for part in self._given for field in (*part.link, *part[1:], *source))
        batch = torch.broadcast_shapes(*(field.shape[1:axes] for field in fields))

        def spread(n: int, field: Tensor) -> Tensor:
            return field.expand(n, *batch, *field.shape[axes:])

        parts = map(_rooted, self._given) if self._costs else self._given
        return [each(partial(spread, len(part.values)), part) for part in parts]

    @lazy
    def links(self) -> Link:
        return each(joined, *(part.scaled()[0] for part in self._parts))

    @lazy
    def _arrivals(self) -> Link:
        """From root u to s, and then to each state under the links up to it."""
        first = each(torch.zeros_like, rows(self.links, slice(1)))
        first = first._replace(
            transition=plus_identity(first.transition), offset=first.offset + self._mean
        )
        return scan(self.links, first, links.compose, lambda step, past: links.compose(past, step))

    @lazy
    def _innovations(self) -> list[tuple[_Equations, Weight, Tensor]]:
        """What each link says of the start, given those before it: rows, a cost and a constant."""
        found, done = [], 0
        for link, log_scale, operator, values, _ in self._parts:
            past = links.unweighted(*rows(self._arrivals, slice(done, done + len(values)))[:3])
            done, unit = done + len(values), eye(values)
            if self._costs:
                past, gain = links.weigh(past, links.weight_of(link))
                log_scale = log_scale + gain
            if len(unit):
                _, gain, operator, values, _ = links.observe(past, operator, values, unit)
                log_scale = log_scale + gain - links.log_peak(unit)
            table = torch.cat([operator @ self._root, values[..., None]], -1)
            found.append((_Equations(table), links.weight_of(past), log_scale))
        return found

    @lazy
    def _prior(self) -> _Equations:
        """Its last row adds 1 to the sum of squares, so that the triangle is never singular."""
        table = self._innovations[0][0].table
        return _Equations(eye(table).expand(1, *table.shape[1:-2], -1, -1))

    def _integrated(self, known: _Equations, cost: Weight) -> _Start:
        """The start under a triangle of equations and a cost."""
        triangle, last = known.table[..., :-1, :-1], known.table[..., -1]
        aim, misfit = last[..., :-1], last[..., -1]
        root = torch.linalg.solve_triangular(triangle, self._root, upper=True, left=False)
        mean, log_z = mv(root, aim), (1 - misfit**2) / 2 - total(diagonal(triangle).log())
        if not self._costs:
            return _Start(mean, root, log_z)
        whiten = whitener(plus_identity(sandwich(root.mT, cost.curvature)))
        root, slope = mm(root, whiten.mT), cost.slope - mv(cost.curvature, mean)
        pull = mv(root.mT, slope)
        gain = (dot(cost.slope + slope, mean) + dot(pull, pull)) / 2 + total(diagonal(whiten).log())
        return _Start(mean + mv(root, pull), root, log_z + gain)

    @lazy
    def _start(self) -> _Start:
        """Given all links."""
        equations, costs, logs = zip(*self._innovations, strict=True)
        table = torch.cat([one.table.movedim(0, -3).flatten(-3, -2) for one in equations], -2)
        cost = each(lambda *fields: torch.cat(fields).sum(0, keepdim=True), *costs)
        start = self._integrated(_Equations(table[None]).solved(self._prior), cost)
        return start._replace(log_z=start.log_z + torch.cat(logs).sum(0))

    @lazy
    def log_z(self) -> Tensor:
        """With the constants of the parts."""
        return self._start.log_z[0]

    @lazy
    def rounding(self) -> Tensor:
        """The error of `log_z`, leaving out the strain of the parts."""

        def again(parts: list[Observed], source: Source) -> Tensor:
            return Augmented(lambda: parts, source, self._costs).log_z

        logs = torch.cat([part.log_scale.detach().abs() for part in self._parts])
        return rounding_error(
            self.log_z, again, self._given, Source(self._mean, self._root)
        ) + ROUNDING * logs.sum(0)

    @lazy
    def cost_strain(self) -> Tensor:
        """Of the costs on what stays wide of the start. It magnifies the rounding of gradients."""
        start = mm(self._start.root, self._start.root.mT)
        curvature = joined(*(part.link.curvature for part in self._given))
        return links.strain(sandwich(self._arrivals.transition[:-1], start), curvature).sum(0)

    @lazy
    def smoothed(self) -> Link:
        """Given that the start is at its mean."""
        step = links.tilt(self.links, self.future)
        first = step.offset[:1] + mv(step.transition[:1], self._mean + self._start.mean)
        return step._replace(offset=torch.cat([first, step.offset[1:]]))

    @lazy
    def _wide(self) -> Tensor:
        """A root of the start's share of the covariance."""
        matrix = self.smoothed.transition
        first = mm(matrix[:1], self._start.root).movedim(-1, 1)
        offset = torch.cat([first, first.new_zeros(len(matrix) - 1, *first.shape[1:])])
        return walk(matrix[:, None], offset).movedim(1, -1)

    @lazy
    def smoothed_split(self) -> Split:
        return Split(self.mean, self._walked_cov, self._wide)

    @lazy
    def cov(self) -> Tensor:
        return self.smoothed_split.summed().cov

    @lazy
    def split(self) -> Split:
        """The chain must be of one part."""
        ((equations, cost, _),) = self._innovations
        known = scan(equations, self._prior, _Equations.stacked, _Equations.solved)
        start = self._integrated(rows(known, slice(1, None)), each(lambda f: f.cumsum(0), cost))
        matrix, offset, noise, *_ = rows(self._arrivals, slice(1, None))
        return Split(offset + mv(matrix, start.mean), noise, mm(matrix, start.root))

    @lazy
    def filtered(self) -> Normal:
        return self.split.summed()

    def fluctuations(self, n: int, generator: torch.Generator) -> Tensor:
        xi = standard_normal((1, n, *self._wide.shape[1:-1]), self._wide, generator)
        return super().fluctuations(n, generator) + mv(self._wide[:, None], xi)


def _rooted(part: Observed) -> Observed:
    """With the convex part of the cost as rows, in which a flat direction stays flat.

    The derivatives stay with the cost.
    """
    curvature = part.link.curvature
    scale = torch.where((scale := scales(curvature)) > 0, scale, 1)[..., None]
    sizes, axes = torch.linalg.eigh((curvature.detach() / scale / scale.mT).nan_to_num(0, 0, 0))
    sizes, axes = (sizes * (sizes.abs() > SINGULAR))[..., None, :], axes * scale
    concave = mm(axes * sizes.clamp(max=0), axes.mT) + (curvature - curvature.detach())
    return part._replace(
        link=part.link._replace(curvature=concave),
        rows=side_by_side(part.rows.mT, axes * sizes.clamp(min=0).sqrt()).mT,
        values=pad(part.values, (0, curvature.shape[-1])),
    )


def entry(law: Split) -> tuple[Link, Source]:
    """The first link and the source of an `Augmented` chain that starts from this law."""
    stay = plus_identity(torch.zeros_like(law.cov))
    return links.unweighted(stay, torch.zeros_like(law.mean), law.cov), Source(law.mean, law.root)


def split_laws(chain: Observed, first: Split, costs: bool) -> Split:
    """The law `first`, and then that after each link."""
    link, source = entry(first)
    whole = each(joined, Observed.nowhere(link, chain.values.shape[-1]), chain)
    return Augmented(lambda: [whole], source, costs).split


def pinned(root: Tensor, operator: Tensor, value: Tensor, cov_root: Tensor) -> _Start:
    """s = root u, given that operator s + cov_root v = value. The last root may be singular."""
    both = side_by_side(operator @ root, cov_root).mT
    p = both.shape[-1]
    free = torch.linalg.qr(both.detach(), "complete").Q[..., p:]
    turn, triangle = torch.linalg.qr(torch.cat([both, free], -1))
    signs = diagonal(triangle).sign()
    turned = root @ turn[..., : root.shape[-1], :] * signs[..., None, :]
    factor = (triangle * signs[..., None])[..., :p, :p].mT
    whiten = torch.linalg.solve_triangular(factor, eye(factor), upper=False)
    z = mv(whiten, value)
    return _Start(mv(turned[..., :p], z), turned[..., p:], links.log_peak(whiten) - dot(z, z) / 2)
