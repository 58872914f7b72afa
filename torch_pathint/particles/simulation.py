"""The process itself, without resampling."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torch_pathint.chain import Chain
from torch_pathint.model.model import Model
from torch_pathint.model.problem import Problem
from torch_pathint.model.rounding import precise
from torch_pathint.model.term import Term
from torch_pathint.numerics.arrays import check_size, count
from torch_pathint.numerics.derivatives import autograd_available
from torch_pathint.numerics.noise import derive_seed, generator, resolve_seed
from torch_pathint.numerics.processes import Processes
from torch_pathint.particles.limits import limits, pathwise_limits
from torch_pathint.particles.rollout import Rollout


@dataclass(frozen=True, eq=False)
class Simulation:
    """Independent paths, and the weights that they have gathered by each output time."""

    times: Tensor  # (K,), float64
    paths: Tensor  # (K, n, *batch, d)
    log_weights: Tensor  # (K, n, *batch)
    log_z: Tensor  # (*batch,): the log of the mean weight at tf
    log_z_error: Tensor  # (*batch,): its standard error, which leaves out the step
    compiled: bool  # whether the steps ran compiled


@autograd_available()
def simulate(
    problem: Problem,
    n: int,
    *,
    dt: float | None = None,
    times: Any = None,
    scheme: str | None = None,
    annihilate: bool = False,
    seed: int | None = None,
    record: Callable[..., Tensor] | None = None,
    compile: bool | None = None,
    progress: bool | None = None,
    distributed: bool = False,
) -> Simulation:
    """Simulate `n` paths for each batch member, in steps of at most `dt`.

    A path carries the log-weight -integral V dt - terminal + sum log p(y | x). With `annihilate`,
    V instead kills it with probability 1 - exp(-V dt) in each step (Wiegerinck and Kappen's
    eq. 1), and its log-weight is -inf from then on. The other options are those of `solve`. With
    `distributed`, each process gets its own share of the paths, and log Z is that of them all.

    >>> problem = Problem(None, 1.0, [3.0], (0, 1), potential=lambda t, x: x[..., 0] ** 2 / 2)
    >>> run = simulate(problem, 1000, dt=0.01, times=[0.5, 1.0], seed=0)
    >>> run.paths.shape, run.log_weights.shape
    (torch.Size([2, 1000, 1]), torch.Size([2, 1000]))
    """
    model = Model(problem, times, record)
    model.require_density("`simulate`")
    dt, n, seed = model.schedule.step_length(dt), count("n", n), resolve_seed(seed)
    if dt is None:
        raise ValueError("`simulate` needs a step `dt`. To have one chosen, use `solve`")
    model = precise(model, dt)
    model.require_shared(processes := Processes.of(distributed))
    n, seed, progress = (
        processes.share(n),
        processes.seed(seed),
        processes.only_first(progress, False),
    )
    rollout = Rollout(Chain(model, dt, scheme), n, seed, compile)
    remedy = "Ask for fewer `times` or particles, or `record` only what you need."
    check_size("The stored states", rollout.stored, remedy)

    # A score takes the gradient out of the paths, so it gets a run of its own, for log Z alone.
    score, rollout.score = rollout.score, None
    run = scored = _run(rollout, annihilate, progress, processes)
    if score and (model.weights or model.likelihood):
        scored = _run(Rollout(rollout.chain, n, seed, compile), annihilate, progress, processes)

    def along(value: Tensor, name: str, terms: list[Term], shown: Any = None) -> Tensor:
        refusals = pathwise_limits(model, scheme, f"`simulate`'s {name}", terms)
        return model.guard(value.to(model.stated), refusals, shown)

    return replace(
        run,
        paths=along(
            run.paths, "`paths`", model.dynamics + ([model.record] if model.record else []), record
        ),
        log_weights=along(run.log_weights, "`log_weights`", model.terms),
        log_z=model.guard(scored.log_z.to(model.stated), limits(model, scheme)),
        log_z_error=run.log_z_error.to(model.stated),
    )


def _run(
    rollout: Rollout, annihilate: bool, progress: bool | None, processes: Processes
) -> Simulation:
    n, seed, nodes = rollout.n, rollout.seed, rollout.grid.nodes(rollout.times).tolist()
    x, running = rollout.start()  # the potential's share of the log-weights
    pointwise = torch.zeros_like(running)  # that of the observations and the terminal cost
    if annihilate:
        # Dying when the integral of V passes an exponential number is the same as a coin per step.
        stream = generator(derive_seed(seed, 2), x.device)
        doom = -torch.empty_like(running).exponential_(generator=stream)

    def log_weights() -> Tensor:
        return pointwise + (torch.where(running > doom, 0, -math.inf) if annihilate else running)

    kept: dict[int, tuple[Tensor, Tensor] | None] = dict.fromkeys(nodes)
    for first, last in rollout.legs(nodes, progress):
        before = running
        x, running = rollout.advance(x, running, first, last)
        if annihilate and (running > before).any():
            raise ValueError("`annihilate` needs a `potential` >= 0; leave it off to use weights")
        if (weight := rollout.weights_at(last, x)) is not None:
            pointwise = pointwise + weight
        if last in kept:
            kept[last] = rollout.recorded(last, x), log_weights()

    final = log_weights()
    dead = (final == -math.inf).all(0)  # their gradient would be NaN
    log_z = final.masked_fill(dead, 0).logsumexp(0).masked_fill(dead, -math.inf) - math.log(n)
    if annihilate:  # a count has no gradient, but the weights estimate the same Z
        smooth = (running + pointwise).logsumexp(0)
        log_z = log_z.detach() + (smooth - smooth.detach()).nan_to_num()
    variance = (final.detach().softmax(0) - 1 / n).square().sum(0)
    if processes.size > 1:
        log_z, shares = processes.log_mean(log_z)
        within = shares**2 * processes.stack(variance.nan_to_num(0))
        variance = (within + (shares - 1 / processes.size) ** 2 / n).sum(0)
    error = variance.sqrt().nan_to_num(math.inf)
    paths, weights = map(torch.stack, zip(*(kept[node] for node in nodes), strict=True))
    return Simulation(rollout.times, paths, weights, log_z, error, rollout.kernel.compiled)
