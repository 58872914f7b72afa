"""One run of sequential Monte Carlo."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from torch_pathint.errors import ExtinctionError
from torch_pathint.numerics.noise import derive_seed, generator
from torch_pathint.numerics.resampling import Ancestry, identity, systematic, take
from torch_pathint.particles.rollout import UNROLL, Rollout


@dataclass(frozen=True)
class Snapshot:
    """The particles at an output time, before any resampling there."""

    values: Tensor  # (n, *batch, ...)
    log_weights: Tensor  # (n, *batch)
    parents: Tensor | None  # each particle's place in the snapshot before; None if it is the same


@dataclass
class Run:
    """`(*batch,)` figures of a run, and the particles at the output nodes if they were kept."""

    rollout: Rollout
    log_z: Tensor
    variance: Tensor  # of log_z
    least_ess: Tensor
    resamplings: int
    snapshots: dict[int, Snapshot] = field(default_factory=dict)  # always holds the last node

    @property
    def reliable(self) -> Tensor:
        """Whether enough particles always shared the weight for the variance to mean something."""
        return (self.least_ess >= min(50, self.rollout.n / 4)) & (self.variance < 1)


def run(rollout: Rollout, threshold: float, keep: bool, progress: bool | None) -> Run:
    """Resample whenever the effective sample size falls below `threshold` times n."""
    model, grid, n = rollout.model, rollout.grid, rollout.n
    kept = {grid.steps, *(grid.nodes(rollout.times).tolist() if keep else ())}
    stride = min(UNROLL, 2 ** int(math.log2(max(1, grid.steps // 16))))
    checks = {*rollout.chain.rows, *(range(stride, grid.steps, stride) if model.potential else ())}
    stream = generator(derive_seed(rollout.seed, 2), model.device)

    x, log_weights = rollout.start()
    ancestry, lineage = Ancestry(log_weights), None
    zero = torch.zeros(model.batch, dtype=torch.float64, device=model.device)
    result = Run(rollout, zero, zero, zero + n, 0)
    for first, last in rollout.legs({*checks, *grid.nodes(rollout.times).tolist()}, progress):
        x, log_weights = rollout.advance(x, log_weights, first, last)
        if (weight := rollout.weights_at(last, x)) is not None:
            log_weights = log_weights + weight
        if last in kept:
            result.snapshots[last] = Snapshot(rollout.recorded(last, x), log_weights, lineage)
            lineage = None
        if last not in checks and last < grid.steps:
            continue

        # The weights' level moves into a float64 total. Their gradient stays with them.
        peak = log_weights.detach().amax(0)
        if peak.isinf().any():
            raise ExtinctionError(_extinct(rollout, last))
        log_weights = log_weights - peak
        weights = log_weights.detach().exp()
        total = weights.sum(0)
        ess = total.square() / weights.square().sum(0)
        result.log_z, result.least_ess = result.log_z + peak, torch.minimum(result.least_ess, ess)
        due = ess < threshold * n
        if last == grid.steps or not due.any():
            continue

        uniform = torch.rand(model.batch, generator=stream, dtype=zero.dtype, device=zero.device)
        parents = torch.where(due, systematic(weights, uniform), identity(weights))
        ancestry.resample(weights / total, parents)
        x, log_weights = take(x, parents), take(log_weights, parents)
        # Equal weights that keep their parents' gradient (Scibior and Wood's stop-gradient form).
        log_weights = log_weights - torch.where(due, log_weights.detach() - (total / n).log(), 0)
        lineage = parents if lineage is None or not keep else take(lineage, parents)
        result.resamplings += 1

    log_z = result.log_z + log_weights.logsumexp(0) - math.log(n)
    result.log_z = rollout.score.guard(log_z.to(model.dtype))
    result.variance = ancestry.variance(log_weights.detach().softmax(0))
    return result


def _extinct(rollout: Rollout, node: int) -> str:
    cause = "the `potential` or the `terminal` cost"
    if node in rollout.chain.rows:
        cause = "the observation there"
    return (
        f"All {rollout.n} particles have weight zero at t = {rollout.grid.times[node]:.10g}: none "
        f"is compatible with {cause}. Check the model and the data, or use more particles"
    )
