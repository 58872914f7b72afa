"""One run of sequential Monte Carlo."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from torch_pathint.errors import ExtinctionError
from torch_pathint.numerics.noise import derive_seed, generator
from torch_pathint.numerics.processes import Processes
from torch_pathint.numerics.resampling import Ancestry, identity, pareto_k, systematic, take
from torch_pathint.particles.rollout import UNROLL, Rollout


@dataclass(frozen=True)
class Snapshot:
    """The particles at an output time, before any resampling there."""

    values: Tensor  # (n, *batch, ...)
    log_weights: Tensor  # (n, *batch)


@dataclass(frozen=True)
class Resampling:
    """The particles that were resampled at a node, by their weights times exp(`value`)."""

    states: Tensor
    log_weights: Tensor
    value: Tensor
    parents: Tensor


@dataclass
class Run:
    """`(*batch,)` figures of a run, and its history by node if that was kept."""

    rollout: Rollout
    kept: bool
    log_z: Tensor
    variance: Tensor  # of log_z
    least_ess: Tensor
    worst_weights: Tensor  # those that gave it
    n: int  # more than the rollout's, if several processes have a share
    resamplings: int = 0
    snapshots: dict[int, Snapshot] = field(default_factory=dict)  # always holds the last node
    history: dict[int, Resampling] = field(default_factory=dict)

    @cached_property
    def pareto_k(self) -> Tensor:
        return pareto_k(self.worst_weights)

    @property
    def complete(self) -> bool:
        return self.rollout.guide is None or self.rollout.guide.complete

    @cached_property
    def reliable(self) -> Tensor:
        """Whether enough particles always shared the weight for the variance to mean something."""
        n = self.n
        heavy = (self.pareto_k > 0.7) & (self.least_ess < n / 10)
        return (self.least_ess >= min(50, n / 4)) & (self.variance < 1) & ~heavy & self.complete

    def joined(self, processes: Processes) -> "Run":
        """With the figures of all processes' independent runs. The history stays this one's."""
        if processes.size == 1:
            return self
        log_z, shares = processes.log_mean(self.log_z)
        own = torch.stack([self.variance, self.least_ess, self.pareto_k])
        variance, ess, pareto = processes.stack(own).unbind(1)
        whole = replace(self, log_z=log_z, n=self.n * processes.size)
        whole.variance, whole.least_ess = (shares**2 * variance).sum(0), ess.sum(0)
        whole.pareto_k = pareto.mean(0)
        return whole


def run(rollout: Rollout, threshold: float, keep: bool, progress: bool | None) -> Run:
    """Resample whenever the effective sample size falls below `threshold` times n.

    With a guide, the weights that decide include its estimate of the weight still to come.
    """
    model, grid, n, guide = rollout.model, rollout.grid, rollout.n, rollout.guide
    outputs = grid.nodes(rollout.times).tolist()
    kept = {grid.steps, *(outputs if keep else ())}
    stride = min(UNROLL, 2 ** int(math.log2(max(1, grid.steps // 16))))
    stride *= max(1, math.isqrt(grid.steps) // 32)  # a gradient keeps a state for each check
    running = range(stride, grid.steps, stride) if model.potential or guide else ()
    checks = {*rollout.chain.rows, *running, grid.steps}
    stream = generator(derive_seed(rollout.seed, 2), model.device)

    x, log_weights = rollout.start()
    ancestry, zero = Ancestry(log_weights), log_weights.new_zeros(model.batch, dtype=torch.float64)
    result = Run(rollout, keep, zero, zero, zero + n, torch.ones_like(log_weights), n)
    for first, last in rollout.legs({*checks, *outputs}, progress):
        x, log_weights = rollout.advance(x, log_weights, first, last)
        if (weight := rollout.weights_at(last, x)) is not None:
            log_weights = log_weights + weight
        if last in kept:
            result.snapshots[last] = Snapshot(rollout.recorded(last, x), log_weights)
        if last not in checks:
            continue

        # The weights' level moves into a float64 total. Their gradient stays with them.
        value = guide.value(last, x.detach()) if guide and last < grid.steps else None
        score = log_weights.detach() if value is None else log_weights.detach() + value
        peak = score.amax(0)
        if not peak.isfinite().all():
            raise ExtinctionError(_extinct(rollout, last))
        log_weights, weights = log_weights - peak, (score - peak).exp()
        total = weights.sum(0)
        ess = total.square() / weights.square().sum(0)
        if (worse := ess < result.least_ess).any():
            result.worst_weights = torch.where(worse, weights, result.worst_weights)
        result.log_z, result.least_ess = result.log_z + peak, torch.minimum(result.least_ess, ess)
        due = ess < threshold * n
        if last == grid.steps or not due.any():
            continue

        uniform = torch.rand(model.batch, generator=stream, dtype=zero.dtype, device=zero.device)
        parents = torch.where(due, systematic(weights, uniform), identity(weights))
        ancestry.resample(weights / total, parents)
        if keep:
            value = torch.zeros_like(peak).expand_as(score) if value is None else value
            result.history[last] = Resampling(x.detach(), log_weights.detach(), value, parents)
        # Each weight is divided by its expected number of offspring, a constant to autograd. That
        # keeps gradients right (Scibior and Wood's stop-gradient correction).
        log_weights = take(
            log_weights - torch.where(due, score - peak - (total / n).log(), 0), parents
        )
        x = take(x, parents)
        result.resamplings += 1

    log_z = result.log_z + log_weights.logsumexp(0) - math.log(n)
    result.log_z = log_z.to(model.dtype)
    result.variance = ancestry.variance(log_weights.detach().softmax(0))
    return result


def _extinct(rollout: Rollout, node: int) -> str:
    cause = "the `potential`, the `terminal` cost or the `event`"
    if node in rollout.chain.rows:
        cause = "the observation there"
    return (
        f"All {rollout.n} particles have weight zero at t = {rollout.grid.times[node]:.10g}: none "
        f"is compatible with {cause}. Check the model and the data, or use more particles"
    )
