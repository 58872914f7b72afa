"""A regular mesh on a box, and the model's functions on it.

Functions on the mesh are float64 `(B, G)`: G points, and a B that is 1 if the whole batch shares
the function.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from torch_pathint.grid.cells import Cells
from torch_pathint.model.model import Model
from torch_pathint.model.term import Term
from torch_pathint.numerics.derivatives import tangent
from torch_pathint.numerics.matrices import dot, inverse, log_det, mv
from torch_pathint.numerics.quadrature import normal_rule

Box = tuple[tuple[float, float], ...]
Gaps = Callable[[Tensor], Tensor]
_INTERPOLATION_POINTS = 6


def stacked_gaps(parts: list[Tensor]) -> Tensor:
    """K sets of gaps as `(..., K, J)`. Constants fill up those that have fewer."""
    most = max(1, *(part.shape[-1] for part in parts))
    pad = torch.nn.functional.pad
    return torch.stack([pad(part, (0, most - part.shape[-1]), value=1) for part in parts], -2)


class Mesh:
    """`points` nodes along each axis of `box`. A subclass may stack several layers of them."""

    counted: Tensor | None = None  # if given, the weight `(B, G)` of ending at each point

    def __init__(self, model: Model, box: Box, points: int) -> None:
        self.model, self.box, self.points = model, box, points
        self.shape, self.size = (points,) * model.dim, points**model.dim
        options = {"dtype": torch.float64, "device": model.device}
        self.axes = [torch.linspace(*side, points, **options) for side in box]  # type: ignore
        self.spacing = torch.stack([axis[1] - axis[0] for axis in self.axes])
        self.x = torch.cartesian_prod(*self.axes).view(self.size, -1)
        self.strides = points ** torch.arange(model.dim - 1, -1, -1, device=model.device)
        self.neighbours = functools.cache(self._neighbours)

    def _neighbours(self, offsets: tuple[tuple[int, ...], ...]) -> Tensor:
        """Each point's neighbour at each offset, flattened. The edge stands in for the outside."""
        line = torch.arange(self.points, device=self.x.device)
        cells = torch.cartesian_prod(*[line] * self.model.dim).view(-1, self.model.dim)
        moved = (cells + line.new_tensor(offsets)[:, None]).clamp(0, self.points - 1)
        return dot(moved, self.strides).flatten()

    def connect(self, weights: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
        """A stencil's weights `(B, offsets, G)` and `neighbours`, with any links between layers."""
        return weights, neighbours

    def merged(self, masses: Tensor) -> Tensor:
        """Masses `(..., G)` as `(..., *shape)`, summed over the layers."""
        return masses.unflatten(-1, (-1, *self.shape)).sum(-1 - len(self.shape))

    def unreached(self, values: Tensor) -> Tensor:
        """The values `(..., B, G)` for a path that starts afresh at each point of one layer."""
        return values

    def evaluate(self, function: Callable[[Tensor], Tensor], x: Tensor | None = None) -> Tensor:
        """A function of states `(G, *batch, d)` as `(B, G, ...)`."""
        batch, x = self.model.batch, self.x if x is None else x
        x = x.view(len(x), *[1] * len(batch), -1)
        try:
            value = function(x)
        except RuntimeError:  # a batched parameter has widened the result beyond the shape of x
            value = function(x.expand(-1, *batch, -1))
        if value.shape[1 : 1 + len(batch)].numel() > 1:
            value = value.expand(-1, *batch, *value.shape[1 + len(batch) :])
        return value.reshape(len(x), -1, *value.shape[1 + len(batch) :]).transpose(0, 1)

    @functools.cached_property
    def cells(self) -> Cells:
        return Cells(self.axes)

    def sampled(self, values: Callable[[Tensor], Tensor], term: Term | None, gaps: Gaps) -> Tensor:
        """`values(x)` `(B, G, K)` at the points or, where `term` jumps, averaged over their cells.

        `gaps(x)` is `(..., K or 1, J)`. A kink that moves has its gradient alone averaged.
        """
        bends = term is not None and torch.is_grad_enabled() and bool(term.traits.corners)
        if term is None or not (term.rough or bends):
            return values(self.x)
        fine, fronts = values(self.cells.x).mT, None
        if bends and term.rough and term.traits.thresholds and term.traits.located:
            fronts = self.evaluate(gaps, self.cells.x).permute(3, 0, 2, 1)
            fine = fine.expand(torch.broadcast_shapes(fine.shape, fronts.shape[1:]))
        means = self.cells.average(fine, fronts).mT
        means = means.repeat(1, self.size // means.shape[1], 1)
        return means if term.rough else values(self.x).detach() + tangent(means)

    def weights(
        self, log_weights: Callable[[Tensor], Tensor], term: Term | None, gaps: Gaps
    ) -> tuple[Tensor, Tensor]:
        """The same for the exponentials of K log-weights, over their largest; and its log."""
        peaks: list[Tensor] = []

        def scaled(x: Tensor) -> Tensor:
            logs = self.evaluate(log_weights, x).clamp(min=-1e100)
            peaks.append(logs.detach().amax(1, keepdim=True))
            return (logs - peaks[0]).exp() * (peaks[0] > -1e99)

        return self.sampled(scaled, term, gaps), peaks[0]

    def start(self, blur: float = 0) -> Tensor:
        """The start's mass at each point, widened by `blur` cells."""
        model, start, volume = self.model, self.model.start, self.spacing.prod()
        if start.law is not None:
            return self._density() * volume
        mean = start.mean.double().expand_as(model.origin).reshape(-1, model.dim)
        cov = start.cov.expand(*model.origin.shape, -1).reshape(-1, model.dim, model.dim)
        cov = cov + torch.diag((blur * self.spacing) ** 2)
        if start.correlated is not None:
            y = self.x - mean[:, None]
            exponent = dot(y, mv(inverse(cov)[:, None], y)) + log_det(2 * math.pi * cov)[:, None]
            return (-exponent / 2).exp() * volume
        lines = [self.line(i, mean[:, i, None], cov[:, i, i, None]) for i in range(model.dim)]
        return functools.reduce(lambda a, b: (a[:, :, None] * b[:, None]).flatten(1), lines)

    def _density(self) -> Tensor:
        """Of a start that is not Gaussian, averaged over the cells, as its support may end."""
        model, t, fronts = self.model, self.x.new_tensor(self.model.t_span[:1]), None
        fine = self.evaluate(model.start.log_density, self.cells.x).exp()
        if fine.requires_grad:
            term = model.term("start", lambda t, x: model.start.log_density(x), times=t)
            if term.traits.thresholds:
                fronts = self.evaluate(lambda x: term.gaps(t[0], x), self.cells.x).movedim(-1, 0)
                fine = fine.expand_as(fronts[0])
        means = self.cells.average(fine, fronts)
        return means.repeat(1, self.size // means.shape[1])

    def line(self, i: int, mean: Tensor, variance: Tensor) -> Tensor:
        """A Gaussian along one axis. One narrower than a cell becomes interpolation weights."""
        axis, h = self.axes[i], self.spacing[i]
        wide = variance > h**2
        density = torch.distributions.Normal(mean, torch.where(wide, variance, 1).sqrt(), False)
        z, weights = (value.to(mean).flatten() for value in normal_rule(1))
        nodes, lagrange = self._lagrange((mean + (variance + 1e-300).sqrt() * z - axis[0]) / h)
        narrow = mean.new_zeros(len(mean), self.points)
        narrow = narrow.scatter_add(1, nodes.flatten(1), (lagrange * weights[:, None]).flatten(1))
        return torch.where(wide, density.log_prob(axis).exp() * h, narrow)

    def _lagrange(self, place: Tensor) -> tuple[Tensor, Tensor]:
        """The nodes of an axis that lie about places on it, counted in cells; and their weights."""
        count = _INTERPOLATION_POINTS
        first = (place.detach().floor() - (count // 2 - 1)).clamp(0, self.points - count).long()
        nodes = torch.arange(count, device=place.device)
        others = (nodes[:, None] + nodes[1:]) % count
        factors = ((place - first)[..., None, None] - others) / (nodes[:, None] - others)
        return first[..., None] + nodes, functools.reduce(torch.mul, factors.unbind(-1))

    def interpolate(self, values: Tensor, x: Tensor) -> Tensor:
        """A function `(B, G)` at states `(n, *batch, d)`, as `(n, members)`; NaN off the mesh."""
        place = (x.double().reshape(len(x), -1, x.shape[-1]) - self.x[0]) / self.spacing
        nodes, weights = self._lagrange(place)
        index = (torch.arange(len(values), device=x.device) * self.size)[:, None]
        share = weights.new_ones(1)
        for i, stride in enumerate(self.strides):
            index = (index[..., None] + stride * nodes[..., i, None, :]).flatten(-2)
            share = (share[..., None] * weights[..., i, None, :]).flatten(-2)
        found = values.flatten()[index]
        known = found.isfinite().all(-1) & ((place >= 0) & (place <= self.points - 1)).all(-1)
        return torch.where(known, (found.nan_to_num(0) * share).sum(-1), torch.nan)
