"""The losses of `train`. Each draws paths once, and yields a loss for each update they serve."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from torch_pathint.control.adjoint import adjoint_controls
from torch_pathint.control.loop import GROUP, ClosedLoop, Paths
from torch_pathint.control.task import Policy
from torch_pathint.errors import ExtinctionError
from torch_pathint.numerics.matrices import dot

Loss = Callable[[ClosedLoop, int, int], Iterator[Tensor]]  # of the loop, a batch size and a seed
PARTS = 5  # batches of paths that are drawn at once, which spreads the overhead of a step
_FITTED_TIMES = 40  # about how many of a path's nodes one update looks at
_TAUGHT_TIMES = 16
_LEAST_ESS = 0.3


def relative_entropy(loop: ClosedLoop, batch: int, seed: int) -> Iterator[Tensor]:
    """The cost itself, differentiated along the paths: KL(policy || optimum), plus a constant."""
    yield loop.guard(loop.run(batch, seed, keep={0}).scored_cost().mean())


def log_variance(loop: ClosedLoop, batch: int, seed: int) -> Iterator[Tensor]:
    """The variance of the log-weights that the policy would give to paths from one start."""
    for paths in _draw(loop, batch, seed, grouped=True).split(PARTS):
        yield paths.grouped(paths.log_weights - _log_ratio(loop, paths)).var(1).mean() / 2


def cross_entropy(loop: ClosedLoop, batch: int, seed: int) -> Iterator[Tensor]:
    """KL(optimum || policy) by importance sampling: Kappen and Ruiz's PICE.

    While the weights are uneven they are tempered, which aims at a law between the two.
    """
    for paths in _draw(loop, batch, seed, grouped=True).split(PARTS):
        target = _tempered(paths.grouped(paths.log_weights))
        fitted = paths.grouped(_log_ratio(loop, paths)).log_softmax(1)
        yield (torch.xlogy(target, target) - target * fitted).sum(1).mean()


def adjoint_matching(loop: ClosedLoop, batch: int, seed: int) -> Iterator[Tensor]:
    """The squared distance to the control that the costate asks for."""
    paths = _draw(loop, batch, seed)
    yield from fit_controls(loop, paths.x[:-1], adjoint_controls(loop, paths), batch)


def regression(teacher: Policy, loop: ClosedLoop, batch: int, seed: int) -> Iterator[Tensor]:
    """The squared distance to a teacher's control, such as `CostToGo.control`, on own paths."""
    stride = max(1, loop.grid.steps // _TAUGHT_TIMES)
    nodes = slice(seed % stride, loop.grid.steps, stride)
    x = _draw(loop, batch, seed).x[nodes]
    with torch.no_grad():
        wanted = torch.stack(list(map(teacher, loop.times[nodes], loop.model.confine(x))))
    yield from fit_controls(loop, x, wanted, batch, nodes)


def fit_controls(
    loop: ClosedLoop,
    x: Tensor,
    wanted: Tensor,
    batch: int,
    nodes: slice = slice(-1),
    passes: int = 2,
) -> Iterator[Tensor]:
    """Estimates of the integral of (u - wanted).R.(u - wanted) / (2 lambda), a batch at a time."""
    stride, places = max(1, len(x) // _FITTED_TIMES), torch.arange(loop.grid.steps + 1)[nodes]
    batches = list(zip(x.split(batch, 1), wanted.split(batch, 1), strict=True))
    for turn in range(passes * len(batches)):
        rows = slice((turn + turn // len(batches)) % stride, None, stride)
        states, targets = (values[rows] for values in batches[turn % len(batches)])
        miss = loop.units.to_noise(loop.controls(states, places[rows]) - targets)
        yield (miss * loop.root_dt[places[rows]]).square().sum(-1).mean() * loop.grid.steps / 2


@torch.no_grad()
def _draw(loop: ClosedLoop, batch: int, seed: int, grouped: bool = False) -> Paths:
    return loop.run(PARTS * (batch + -batch % GROUP), seed, grouped=grouped)


def _log_ratio(loop: ClosedLoop, paths: Paths) -> Tensor:
    """The log-density of each path under the policy as it is now, over that when it was drawn."""
    change = loop.units.clamp(loop.controls(paths.x[:-1])) - paths.u
    shift = loop.units.to_noise(change) * loop.root_dt
    return dot(shift, paths.z - shift / 2).sum(0)


def _tempered(log_weights: Tensor) -> Tensor:
    """Normalised weights, to the highest power 2^-k that leaves enough of them in play."""
    alive = log_weights > -torch.inf
    if not alive.any():
        raise ExtinctionError(
            "Every path has an infinite cost. Use a larger `batch`, or make the cost finite"
        )
    powers = 0.5 ** torch.arange(24).to(log_weights).view(-1, *[1] * log_weights.ndim)
    weights = (powers * log_weights).softmax(2).nan_to_num(0)
    enough = weights.square().sum(2) * alive.sum(1) <= 1 / _LEAST_ESS
    return weights.take_along_dim(enough.int().argmax(0)[None, :, None], 0)[0]


LOSSES: dict[str, Loss] = {
    loss.__name__: loss
    for loss in (adjoint_matching, relative_entropy, log_variance, cross_entropy)
}
