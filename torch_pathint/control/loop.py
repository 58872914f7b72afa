"""Paths under a feedback policy."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_pathint.chain import Chain
from torch_pathint.control.task import ControlProblem, Policy, checked_control
from torch_pathint.model.model import Model, check_finite
from torch_pathint.model.refusals import Refusal
from torch_pathint.model.term import Term
from torch_pathint.numerics.matrices import dot
from torch_pathint.numerics.noise import MergedNoise, derive_seed, global_seed
from torch_pathint.numerics.timegrid import TimeGrid
from torch_pathint.particles.guides import Guide
from torch_pathint.particles.limits import Discontinuities, limits
from torch_pathint.particles.rollout import Rollout
from torch_pathint.particles.score import Score

GROUP = 8  # paths that share a random start, where their weights are to be compared
_CHECKPOINT_FROM = 2**19  # paths x steps; from here on a gradient takes the steps again


@dataclass(frozen=True)
class Paths:
    """n paths, with costs in units of the temperature. `x`, `u` and `z` have time first."""

    x: Tensor  # at the nodes that were kept
    u: Tensor  # the control held from each of them; it has no row for tf
    z: Tensor  # the standard noise of those steps
    cost: Tensor  # (n, *batch)
    log_weights: Tensor  # against the uncontrolled process; their mean exponential is Z
    score: Tensor  # zero, with the gradient of the log-density of whatever was not reparametrised
    group: int  # how many paths in a row share their start

    def grouped(self, values: Tensor) -> Tensor:
        """Values `(n, *batch)` as `(starts, group, *batch)`."""
        return values.unflatten(0, (-1, min(self.group, len(values))))

    def per_start(self, values: Tensor) -> Tensor:
        """Independent samples: the values themselves, or their means over each random start."""
        return values if self.group >= len(values) else self.grouped(values).mean(1)

    def scored_cost(self) -> Tensor:
        """The costs, with the likelihood-ratio part of their gradient."""
        if not self.score.requires_grad:
            return self.cost
        cost, n = self.cost.detach(), len(self.cost)
        return self.cost + (cost - cost.mean(0)).nan_to_num(0, 0, 0) * (n / (n - 1)) * self.score

    def gaps(self) -> Tensor:
        """Independent samples of the policy's excess cost, log E w - E log w for each start.

        With r = w / mean(w), it is the mean of r - 1 - log r, whose terms vanish at the optimum.
        """
        log_ratios = self._log_ratios()
        size = log_ratios.shape[1]
        shares = (log_ratios.expm1() - log_ratios) * (size / (size - 1))
        return self.per_start(shares.flatten(0, 1).nan_to_num(math.inf, math.inf))

    def ess(self) -> Tensor:
        """The effective share of the paths from one start, `(*batch,)`."""
        return (1 / (2 * self._log_ratios()).exp().mean(1)).nan_to_num(0).mean(0)

    def _log_ratios(self) -> Tensor:
        log_weights = self.grouped(self.log_weights)
        return log_weights.log_softmax(1) + math.log(log_weights.shape[1])

    def split(self, parts: int) -> list["Paths"]:
        timed = (field.chunk(parts, 1) for field in (self.x, self.u, self.z))
        plain = (field.chunk(parts) for field in (self.cost, self.log_weights, self.score))
        return [Paths(*fields, self.group) for fields in zip(*timed, *plain, strict=True)]  # type: ignore[call-arg]


class _Departures(NamedTuple):
    t: Tensor


class _Feedback(Guide):
    """Shifts the noise by the control, and keeps the last step's x, u and z.

    It gives two log-weights: minus the control's cost, and that against the uncontrolled process.
    """

    records, undone = True, False

    def __init__(self, loop: "ClosedLoop", policy: Policy, pathwise: bool) -> None:
        super().__init__(loop.chain)
        self.units, self.policy, self.pathwise = loop.units, policy, pathwise
        self.arriving = _Departures(loop.times.roll(1))

    def steer(self, row: Any, times: Tensor, state: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        x = self.model.confine(state)
        u = checked_control(self.policy(row.t, x), x, z.shape[-1])
        if self.careful and not u.detach().sum().isfinite():
            check_finite("policy", u, float(row.t), x)
        self.last = state, (u := self.units.clamp(u)), z
        shift = self.units.to_noise(u) * times[2].sqrt().to(z.dtype)
        moving, scored = (shift, shift.detach()) if self.pathwise else (shift.detach(), shift)
        gain = dot(shift, shift) * -0.5
        return z + moving, torch.stack([gain, gain - dot(scored, z)])

    def scored(self, score: Tensor) -> Tensor:
        return torch.stack([torch.zeros_like(score), -score])


class ClosedLoop:
    """A task and a policy on a time grid. The control is held over each step."""

    def __init__(
        self,
        task: ControlProblem,
        model: Model,
        policy: Policy,
        grid: TimeGrid,
        scheme: str | None = None,
        term: Term | None = None,
    ) -> None:
        """`term` is the policy as checked, unless it is one of the library's own methods."""
        self.task, self.model, self.policy, self.grid = task, model, policy, grid
        self.chain, self.term = Chain(model, grid, scheme), term
        self.units = task.units(model.origin)
        self.times = torch.cat([self.chain.departures, grid.times[-1:].to(model.device)])
        self.root_dt = grid.lengths.sqrt().to(model.origin).view(-1, 1, *[1] * model.origin.ndim)
        self._others = [] if term is None else [term]
        self.acting = term if term and term.amended and not hasattr(policy, "reset") else policy

    @cached_property
    def rough(self) -> bool:
        """Whether derivatives along a path miss part of the cost's gradient."""
        if self.term is not None and (self.term.traits.detached or self.term.discontinuous):
            return True
        return any(term.traits.opaque or term.discontinuous for term in self.model.terms)

    @cached_property
    def _jumps(self) -> Discontinuities | None:
        """What a `Score` must cross, if paths or jumps move other than by the control."""
        jumps = Discontinuities(self.model, self._others)
        moving = any(term.traits.thresholds or term.traits.odds for term in self.model.terms)
        moving = moving or any(term.traits.thresholds for term in self._others)
        return jumps if self.rough and jumps and (moving or self.model.movers) else None

    def guard(self, cost: Tensor) -> Tensor:
        """The cost, refusing the derivatives that would be wrong."""
        refusals = limits(self.model, self.chain.scheme, self._others)
        for term in self._others:
            refusals += term.refusals
            if term.slivers and self.rough:
                reason = "it times a switch in `policy`, and a function jumps in x"
                refusals.append(Refusal({term.slivers.shifts}, reason))
        return self.model.guard(cost, refusals, self.policy)

    def guard_paths(self, values: Tensor) -> Tensor:
        """The same for states or controls, whose gradient a score replaces if the loop is rough."""
        tensors = self.model.movers.union(*(term.traits.tensors for term in self._others))
        reason = "a function jumps in x or is random, so that only `cost` has a gradient"
        refused = [Refusal(tensors, reason)] if tensors and self.rough else []
        return self.model.guard(self.guard(values), refused, self.policy)

    def controls(self, x: Tensor, nodes: slice | Tensor = slice(-1)) -> Tensor:
        """The policy before any clamp, at states `(K, n, *batch, d)` on the given nodes."""
        assert self.term is not None
        return self.term.along(self.times[nodes], x)

    def halved(self) -> "ClosedLoop":
        options = self.grid.halved(), self.chain.scheme, self.term
        return ClosedLoop(self.task, self.model, self.policy, *options)

    def run(
        self,
        n: int,
        seed: int,
        *,
        grouped: bool = False,
        keep: Collection[int] | None = None,
        merge: int = 1,
        policy: Policy | None = None,
        compile: bool = False,
    ) -> Paths:
        """Paths, with the nodes in `keep` or else all. Each step takes `merge` steps' noise."""
        policy, steps = policy or self.acting, self.grid.steps
        guide = _Feedback(self, policy, not (torch.is_grad_enabled() and self.rough))
        if hasattr(policy, "reset"):  # it remembers, and so cannot be asked twice
            policy.reset()
            guide.careful, compile = True, False
        rollout = Rollout(self.chain, n, seed, compile, guide, scored=False)
        if not guide.pathwise and self._jumps:
            rollout.score = Score(self.chain, self._jumps, seed)
        rollout.noise = MergedNoise(rollout.noise, merge)
        large = rollout.long or n * self.model.batch.numel() * steps >= _CHECKPOINT_FROM
        learns = any(term.traits.tensors or term.traits.guesses for term in self._others)
        graph = self.model.differentiable or (learns and torch.is_grad_enabled())
        rollout.checkpoints = large and graph and not guide.careful
        rollout.tensors = rollout.tensors.union(*(term.traits.tensors for term in self._others))
        x, score = rollout.start()
        group = n if not self.model.start.random else GROUP if grouped else 1
        if grouped and self.model.start.random:
            x, score = (v[: n // GROUP].repeat_interleave(GROUP, 0) for v in (x, score))

        def move(x: Tensor, gains: Tensor, first: int, last: int) -> tuple[Tensor, ...]:
            """The last state and the gains; then x, u and z of each kept step."""
            kept = list[Tensor]()
            with global_seed(derive_seed(seed, 3, first), x.device):  # for a random policy
                for k in range(first, last):
                    if keep is None or k in keep:
                        x, gains = rollout.move(x, gains, first, k + 1)
                        first = k + 1
                        kept += guide.last
                return *rollout.move(x, gains, first, last), *kept

        gains, kept = score.new_zeros(2, *score.shape), list[Tensor]()
        for first, last in rollout.legs(range(steps) if guide.careful else (), False):
            if first < last:
                x, gains, *found = rollout.checked(move, x, gains, first, last)
                kept += found
        if not guide.pathwise:
            martingale = (gains[0] - gains[1]).nan_to_num(0, 0, 0)
            score = score + (martingale - martingale.detach())
        if (terminal := rollout.weights_at(steps, x)) is not None:
            gains = gains + terminal
        fields = torch.stack([*kept[::3], x]), torch.stack(kept[1::3]), torch.stack(kept[2::3])
        return Paths(*fields, -gains[0], gains[1].detach(), score, group)


def policy_term(task: ControlProblem, model: Model, policy: Policy, times: Tensor | None) -> Term:
    """The policy as checked for these times or, with None, for all."""
    if hasattr(policy, "reset"):
        policy.reset()
    return model.term("policy", policy, [(task.controls,)], times)


def first_grid(model: Model, steps: int) -> TimeGrid:
    """At least so many steps, which shrink where a terminal cost can make the control steep."""
    grid = model.schedule.grid(model.schedule.first_step(steps))
    return grid if model.terminal is None else grid.graded()
