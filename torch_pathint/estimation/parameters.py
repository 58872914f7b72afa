"""The user's parameters as one vector with no constraints, whose natural unit is about 1."""

from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torch_pathint.model.problem import Problem
from torch_pathint.numerics.arrays import as_finite, in_own_dtype
from torch_pathint.numerics.host import require_trainable
from torch_pathint.program.recording import record


class Parameters:
    """A coordinate is 0 at the first guess. For a positive parameter it is a logarithm."""

    def __init__(
        self, build: Any, start: Mapping[str, Any] | None, positive: Iterable[str]
    ) -> None:
        self.build: Callable[..., Any] = build
        self.in_place = isinstance(build, Problem | list | tuple)
        if self.in_place and start is None:
            module = build if isinstance(build, Problem) else nn.ModuleList(build)
            require_trainable("build", module)
            self.first: dict[str, Tensor] = {
                name: weight for name, weight in module.named_parameters() if weight.requires_grad
            }
        elif callable(build) and not self.in_place and isinstance(start, Mapping):
            self.first = {name: _guess(name, value) for name, value in start.items()}
        else:
            raise TypeError(
                "Give a function and a dictionary of first guesses for its arguments, or else a "
                "`Problem` that has parameters"
            )
        if not self.first:
            raise ValueError("There are no parameters to fit")
        positive = {positive} if isinstance(positive, str) else set(positive)
        for name in positive:
            if name not in self.first or not (self.first[name] > 0).all():
                raise ValueError(
                    f"`positive` names {name!r}, which must be one of {list(self.first)}, with a "
                    "first guess above zero"
                )
        self.origin = _joined(self.first.values())
        flags = (torch.full_like(value, name in positive) for name, value in self.first.items())
        self.positive = _joined(flags) > 0
        self.scale = torch.where((self.origin == 0) | self.in_place, 1, self.origin.abs())

    def natural(self, u: Tensor) -> Tensor:
        return torch.where(self.positive, self.origin * u.exp(), self.origin + self.scale * u)

    def unconstrained(self, values: Tensor) -> Tensor:
        ratio, shift = values / self.origin, (values - self.origin) / self.scale
        return torch.where(self.positive, ratio.log(), shift)

    def slope(self, u: Tensor) -> Tensor:
        """The derivative of `natural`."""
        return torch.where(self.positive, self.natural(u), self.scale)

    def size(self, change: Tensor, u: Tensor) -> float:
        """How far a change from `u` goes, relative to each parameter."""
        return float((change / torch.where(self.positive, 1, u.abs().clamp(min=1))).abs().max())

    def vanished(self, u: Tensor) -> list[str]:
        """The positive parameters that have fallen below 1e-10 of their first guess."""
        return [name for name, low in self.named(self.positive & (u < -23)).items() if low.any()]

    def named(self, vector: Tensor) -> dict[str, Tensor]:
        """The last axis, split into the parameters' shapes."""
        parts = vector.split([value.numel() for value in self.first.values()], -1)
        return {
            name: part.reshape(part.shape[:-1] + value.shape).to(value)
            for (name, value), part in zip(self.first.items(), parts, strict=True)
        }

    def load(self, u: Tensor, held: Container[str] = ()) -> tuple[dict[str, Tensor], Any]:
        """The parameters, as leaves of the graph unless `held`, and the problems that they give."""
        values = self.named(self.natural(u))
        if self.in_place:
            for name, weight in self.first.items():
                weight.detach().copy_(values[name])
            return self.first, self.build
        for name, value in values.items():
            value.requires_grad_(torch.is_grad_enabled() and name not in held)
        built = self.build(**values)
        if not (listed(built) and all(isinstance(problem, Problem) for problem in listed(built))):
            raise TypeError(f"`build` must return a `Problem` or a list of them, not {built!r}")
        return values, built

    def gradient(self, slopes: Mapping[str, Tensor], u: Tensor) -> Tensor:
        """From the slopes in some of the parameters; zero for the others."""
        parts = (slopes.get(name, torch.zeros_like(value)) for name, value in self.first.items())
        return _joined(parts) * self.slope(u)

    def places(self, names: Container[str]) -> list[int]:
        """The coordinates of the named parameters."""
        flags = (torch.full_like(value, name in names) for name, value in self.first.items())
        return _joined(flags).nonzero()[:, 0].tolist()

    def read_as_numbers(self, u: Tensor) -> set[str]:
        """The parameters that `build` takes out of torch."""
        if self.in_place:
            return set()
        values = {name: v.requires_grad_() for name, v in self.named(self.natural(u)).items()}
        program = record(lambda t, x: self.build(**values) and x, u[0], u)
        return {name for name, v in values.items() if v in program.tensors([program.exits])}


def listed(built: Any) -> list[Problem]:
    return list(built) if isinstance(built, list | tuple) else [built]


def _guess(name: str, value: Any) -> Tensor:
    """A plain number is float64, which as a scalar leaves a float32 model float32."""
    tensor = as_finite(name, value)
    return (in_own_dtype(name, value) if tensor.ndim else tensor).detach()


def _joined(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().to("cpu", torch.float64).flatten() for tensor in tensors])
