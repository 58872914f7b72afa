"""The preconditioned Crank-Nicolson move on a path's noise."""

import math
from dataclasses import dataclass

import torch

from torch_pathint.mcmc import noise
from torch_pathint.mcmc.action import Action
from torch_pathint.mcmc.kernel import Kernel, Move, State, chance, pick

_TARGET = 0.25


@dataclass(frozen=True)
class Redraw(Kernel):
    """Mixes fresh noise into that of the path, and needs no gradient.

    The mixture is tuned. Under weak weights it is all fresh, and each proposal is independent.
    """

    def bind(self, action: Action, stream: torch.Generator, compile: bool) -> Move:
        action.require_no_bridge("`Redraw`")
        return _Mixtures(action, stream)


class _Mixtures(Move):
    def __call__(self, state: State, gain: float) -> State:
        action, x = self.action, state.x
        q = noise.noise_of(action, x, self.normal) if state.noise is None else state.noise
        self.memory["work"] += noise.work(action, q)
        angle = self.step_size("angle", q, 1.0)[..., None]
        mixed = self.normal(q).mul_(angle.sin()).addcmul_(q, angle.cos())
        moved = noise.path_of(action, mixed)
        change = noise.weight_cost(action, mixed, moved) - noise.weight_cost(action, q, x)
        action.check(moved, x, change)
        change = change + action.event_cost(moved) - action.event_cost(x)
        self.tune("angle", chance(change), _TARGET, gain, math.pi / 2)
        accepted = self.accepts(change)
        return State(pick(accepted, moved, x), pick(accepted, mixed, q))
