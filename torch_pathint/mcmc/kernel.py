"""What all kernels share."""

import dataclasses
import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_pathint.mcmc.action import Action
from torch_pathint.numerics.noise import standard_normal

CALL = 30_000  # the overhead of one evaluation of the action, in sites


class State(NamedTuple):
    """The paths, and the noise that gives them if the last kernel worked on that."""

    x: Tensor
    noise: Tensor | None = None


class Kernel(ABC):
    """The options of a transition that leaves the posterior invariant, as a frozen dataclass."""

    @abstractmethod
    def bind(self, action: Action, stream: torch.Generator, compile: bool) -> "Move": ...


@dataclasses.dataclass
class Move(ABC):
    """A kernel at work on one action. All that it has learned or remembers is in `memory`."""

    action: Action
    stream: torch.Generator
    memory: dict[str, Any] = dataclasses.field(default_factory=lambda: {"work": 0.0})

    @abstractmethod
    def __call__(self, state: State, gain: float) -> State:
        """One transition. In warm-up `gain` is positive, and is how fast step sizes adapt."""

    def fit(self, state: State) -> None:  # noqa: B027
        """Learn the posterior's shape from the chains, a few times during warm-up."""

    def freeze(self) -> None:
        """End warm-up: all chains take their median step size, and the statistics start afresh."""
        for name, value in self.memory.items():
            if name.startswith("log_step"):
                self.memory[name] = value.median(0, keepdim=True).values.expand_as(value)
        self.memory.pop("counts", None)

    def report(self) -> dict[str, Any]:
        counts = self.memory.get("counts", {})
        return {"acceptance": float(counts["accepted"] / counts["tried"])} if counts else {}

    def count(self, **amounts: Any) -> None:
        counts = self.memory.setdefault("counts", {})
        for name, amount in amounts.items():
            counts[name] = counts.get(name, 0) + amount

    def normal(self, like: Tensor) -> Tensor:
        return standard_normal(like.shape, like, self.stream)

    def uniform(self, like: Tensor) -> Tensor:
        return like.new_empty(like.shape).uniform_(generator=self.stream)

    def integer(self, below: int) -> int:
        return int(torch.randint(below, (), generator=self.stream, device=self.stream.device))

    def accepts(self, change: Tensor) -> Tensor:
        """Metropolis's rule for changes of the action. NaN is refused."""
        return self.uniform(change) < (-change).exp()

    def step_size(self, name: str, x: Tensor, first: float) -> Tensor:
        """A tuned size for each chain, `(n, *batch)`."""
        key = f"log_step {name}"
        if key not in self.memory:
            self.memory[key] = x.new_full(x.shape[1:-1], math.log(first))
        return self.memory[key].exp()

    def tune(self, name: str, rate: Tensor, target: float, gain: float, most: float = 1e6) -> None:
        """Robbins and Monro's rule, for acceptance rates `(n, *batch)`."""
        self.count(accepted=rate.mean(), tried=1)
        if gain:
            key = f"log_step {name}"
            self.memory[key] = (self.memory[key] + gain * (rate - target)).clamp(
                -20, math.log(most)
            )

    def screen(self, x: Tensor, moved: Tensor, extra: Tensor | float = 0.0) -> Tensor:
        """Test, chain by chain, a reversible move that ignored the event and an `extra` cost."""
        change = self.action.event_cost(moved) - self.action.event_cost(x) + extra
        return self.accepts(x.new_zeros(x.shape[1:-1]) + change)


def pick(accepted: Tensor, new: Tensor, old: Tensor) -> Tensor:
    return torch.where(accepted[..., None], new, old)


def chance(change: Tensor) -> Tensor:
    """The probability with which Metropolis's rule accepts."""
    return (-change).clamp(max=0).exp().nan_to_num(0)
