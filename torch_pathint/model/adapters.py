"""Drifts and diffusions made from models stated in other forms."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torch_pathint.numerics.arrays import one_of


class StepDrift(nn.Module):
    """The drift whose Euler step of length `dt` is the map `step`."""

    def __init__(self, step: Callable[..., Tensor], dt: float) -> None:
        super().__init__()
        self.step, self.dt = step, dt

    def forward(self, t: Tensor, x: Tensor) -> Tensor:
        return (self.step(t, x) - x) / self.dt


def _flat(function: Callable[..., Tensor], t: Tensor, x: Tensor) -> Tensor:
    """Call as torchsde does: with one batch axis, and time in the state's dtype."""
    value = function(t.to(x.dtype), x.reshape(-1, x.shape[-1]))
    return value.reshape(*x.shape[:-1], *value.shape[1:])


class TorchsdeDiffusion(nn.Module):
    """A torchsde model's `g`."""

    def __init__(self, sde: Any) -> None:
        super().__init__()
        self.sde = sde

    def forward(self, t: Tensor, x: Tensor) -> Tensor:
        return _flat(self.sde.g, t, x)


class TorchsdeDrift(nn.Module):
    """A torchsde model's `f`, plus sum_j (dg_j/dx) g_j / 2 if the model is Stratonovich."""

    def __init__(self, sde: Any) -> None:
        super().__init__()
        one_of("sde_type", sde.sde_type, ("ito", "stratonovich"))
        self.sde = sde

    def forward(self, t: Tensor, x: Tensor) -> Tensor:
        drift = _flat(self.sde.f, t, x)
        if self.sde.sde_type == "ito" or self.sde.noise_type == "additive":
            return drift
        g, pull = torch.func.vjp(lambda x: _flat(self.sde.g, t, x), x)[:2]
        if self.sde.noise_type == "diagonal":  # torchsde requires that g_i depend on x_i alone
            return drift + pull(g)[0] / 2
        push = torch.func.vjp(pull, g)[1]  # the transpose of a transpose: the Jacobian itself
        return drift + sum(push((g[..., j],))[0][..., j] for j in range(g.shape[-1])) / 2


class Renamed(nn.Module):
    """A function that stands for another argument of the user's, which messages should name."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name


def name_of(function: Any, default: str) -> str:
    return function.name if isinstance(function, Renamed) else default
