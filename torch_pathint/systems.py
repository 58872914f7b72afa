"""Standard problems. Each function passes other keywords on to `Problem`, overriding its defaults.

Coefficients may be tensors that require a gradient.

>>> double_well(start=[1.0], t_span=(0, 8)).t_span
(0.0, 8.0)
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_pathint.model.problem import Problem
from torch_pathint.nn import LatticeDrift

Coefficient = float | Tensor


def _problem(given: dict[str, Any], **defaults: Any) -> Problem:
    return Problem(**defaults | given)


def harmonic(alpha: Coefficient = 1.0, nu: Coefficient = 1.0, **rest: Any) -> Problem:
    """Wiegerinck and Kappen's example: noise of variance `nu`, killed at the rate alpha x^2 / 2."""

    def potential(t: Tensor, x: Tensor) -> Tensor:
        return alpha / 2 * (x * x).sum(-1)

    return _problem(rest, diffusion=nu**0.5, potential=potential, start=[3.0], t_span=(0, 1))


def double_well(a: Coefficient = 1.0, b: Coefficient = 1.0, **rest: Any) -> Problem:
    """dx = (a x - b x^3) dt + 0.7 dW, from -1."""

    def drift(t: Tensor, x: Tensor) -> Tensor:
        return x * (a - b * x * x)

    return _problem(rest, drift=drift, diffusion=0.7, start=[-1.0], t_span=(0, 2))


def pendulum(gravity: Coefficient = 1.0, damping: Coefficient = 0.5, **rest: Any) -> Problem:
    """dq = v dt and dv = (-gravity sin q - damping v) dt + 0.8 dW, from (1, 0)."""

    def drift(t: Tensor, x: Tensor) -> Tensor:
        q, v = x.unbind(-1)
        return torch.stack([v, -gravity * q.sin() - damping * v], -1)

    return _problem(rest, drift=drift, diffusion=[[0.0], [0.8]], start=[1.0, 0.0], t_span=(0, 2))


def lorenz63(
    sigma: Coefficient = 10.0, rho: Coefficient = 28.0, beta: Coefficient = 8 / 3, **rest: Any
) -> Problem:
    """Lorenz's convection model, with unit noise on each coordinate."""

    def drift(t: Tensor, state: Tensor) -> Tensor:
        x, y, z = state.unbind(-1)
        return torch.stack([sigma * (y - x), x * (rho - z) - y, x * y - beta * z], -1)

    return _problem(rest, drift=drift, diffusion=1.0, start=[1.5, -1.5, 25.5], t_span=(0, 1))


def lorenz96(dim: int = 40, forcing: Coefficient = 8.0, **rest: Any) -> Problem:
    """dx_i = ((x_{i+1} - x_{i-2}) x_{i-1} - x_i + forcing) dt + 0.1 dW_i, on a ring."""

    def drift(t: Tensor, x: Tensor) -> Tensor:
        return (x.roll(-1, -1) - x.roll(2, -1)) * x.roll(1, -1) - x + forcing

    start = forcing + 0.01 * torch.eye(dim)[0]
    return _problem(rest, drift=drift, diffusion=0.1, start=start, t_span=(0, 1))


def phi4(
    shape: Sequence[int] = (6, 6),
    a: Coefficient = 2.0,
    b: Coefficient = 2.0,
    coupling: Coefficient = 1.0,
    noise: Coefficient = 0.4,
    **rest: Any,
) -> Problem:
    """dphi = (coupling laplacian phi + a phi - b phi^3) dt + sqrt(2 noise) dW, on a torus."""
    offsets = torch.meshgrid([torch.arange(-1, 2)] * len(shape), indexing="ij")
    distance = torch.stack(offsets).abs().sum(0)
    laplacian = (distance == 1).double() - 2 * len(shape) * (distance == 0)
    drift = LatticeDrift(lambda phi: phi * (a - b * phi * phi), coupling * laplacian, shape)
    start = torch.zeros(math.prod(shape))
    return _problem(rest, drift=drift, diffusion=(2 * noise) ** 0.5, start=start, t_span=(0, 10))
