"""Systematic resampling, and the variance of log Z read from the particles' ancestry."""

import torch
from torch import Tensor


def systematic(weights: Tensor, uniform: Tensor) -> Tensor:
    """Parents `(n, *batch)` for weights `(n, *batch)`, given a uniform number per batch member.

    Counting offspring from float64 sums gives exactly n indices, and none of zero weight.
    """
    n = len(weights)
    total = weights.double().cumsum(0)
    born = (total / total[-1] * n + uniform).long().clamp(max=n)
    marks = born.new_zeros(n + 1, *born.shape[1:]).scatter_add_(0, born, torch.ones_like(born))
    return marks[:n].cumsum(0)


def take(values: Tensor, index: Tensor) -> Tensor:
    """For each batch member, the rows `index` `(k, *batch)` of `values` `(n, *batch, ...)`."""
    tail = values.shape[index.ndim :]
    return values.gather(0, index.view(*index.shape, *[1] * len(tail)).expand(*index.shape, *tail))


def identity(like: Tensor) -> Tensor:
    """The parents that leave `(n, *batch)` particles where they are."""
    return (
        torch.arange(len(like), device=like.device).view(-1, *[1] * (like.ndim - 1)).expand_as(like)
    )


def pareto_k(weights: Tensor) -> Tensor:
    """The shape of a generalised Pareto law fitted to the largest weights `(n, *batch)`.

    Above 0.5 their variance may be infinite, and above 0.7 their mean converges too slowly to use.
    The fit is Zhang and Stephens' (2009) posterior mean over a grid.
    """
    count = int(min(len(weights) / 5, 3 * len(weights) ** 0.5))
    if count < 5:
        return torch.full_like(weights[0], torch.nan)
    largest = weights.double().topk(count + 1, dim=0).values
    tail = largest[:-1] - largest[-1]
    grid = torch.arange(0.5, 40).to(tail).view(-1, 1, *[1] * (tail.ndim - 1))
    theta = 1 / tail[0] + (1 - (40 / grid).sqrt()) / (3 * tail[3 * count // 4])
    shape = torch.log1p(-theta * tail).mean(1, keepdim=True)
    posterior = (count * ((-theta / shape).log() - shape - 1)).softmax(0)
    return torch.log1p(-(posterior * theta).sum(0) * tail).mean(0).nan_to_num(0).to(weights.dtype)


class Ancestry:
    """Estimates the variance of log Z from a single run.

    Group the particles by their ancestor at some earlier time. The squared deviations of the
    groups' weights from 1/n sum to the variance that log Z has gained since (Chan and Lai, 2013).
    Over a long run too few groups survive, so the run is cut into windows. Each is closed only
    when the next is full, because a particle's luck takes time to show.
    """

    _WINDOW = 0.01  # the variance at which about 100 groups are left

    def __init__(self, like: Tensor) -> None:
        self.older = self.newer = identity(like)
        self.closed = torch.zeros_like(like[0], dtype=torch.float64)

    @staticmethod
    def _since(groups: Tensor, weights: Tensor) -> Tensor:
        shares = torch.zeros_like(weights).scatter_add_(0, groups, weights)
        return (shares - 1 / len(weights)).square().sum(0)

    def resample(self, weights: Tensor, parents: Tensor) -> None:
        """Follow one resampling of particles with these normalised weights."""
        recent = self._since(self.newer, weights)
        full = recent > self._WINDOW
        self.closed = self.closed + full * (self._since(self.older, weights) - recent)
        self.older = take(torch.where(full, self.newer, self.older), parents)
        self.newer = torch.where(full, identity(parents), take(self.newer, parents))

    def variance(self, weights: Tensor) -> Tensor:
        """The variance of log Z so far, given the current normalised weights."""
        return (self.closed + self._since(self.older, weights)).clamp(min=0)
