"""Feedback policies `(t, x) -> u`, which start at u = 0."""

import math
from typing import Any

import torch
from numpy.polynomial import Chebyshev, Polynomial
from torch import Tensor, nn
from torch.nn.functional import linear, silu

from torch_pathint.nn.layers import exact_time
from torch_pathint.numerics.arrays import count

_BUMPS = 12  # basis functions of time
_HARMONICS = 4


def _zeros(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape))


class LinearPolicy(nn.Module):
    """u = K(t) x + k(t), with coefficients that can change fastest towards the end of `t_span`.

    The buffers `centre`, `spread` and `size` hold typical values of x and u. `train` sets them for
    a policy that has not been trained before.

    >>> LinearPolicy(3, 2, (0, 1))(0.5, torch.ones(5, 3)).shape
    torch.Size([5, 2])
    """

    learning_rate = 0.03  # every parameter is of order one
    centre: Tensor
    spread: Tensor
    size: Tensor
    calibrated: Tensor

    @torch.inference_mode(False)
    def __init__(self, dim: int, controls: int, t_span: tuple[float, float]) -> None:
        super().__init__()
        dim, controls = count("dim", dim), count("controls", controls)
        self.t_span = float(t_span[0]), float(t_span[1])
        self.arguments: dict[str, Any] = {"dim": dim, "controls": controls, "t_span": self.t_span}
        self.feedback, self.offset = _zeros(controls, dim, _BUMPS), _zeros(controls, _BUMPS)
        self.log_gain = _zeros(_BUMPS)
        self.register_buffer("centre", torch.zeros(dim))
        self.register_buffer("spread", torch.ones(dim))
        self.register_buffer("size", torch.ones(controls))
        self.register_buffer("calibrated", torch.tensor(False))

    def calibrate(self, x: Tensor, size: Tensor) -> None:
        """Take the scales from typical states `(..., d)` and the typical size of each control."""
        spread, centre = torch.std_mean(x.flatten(0, -2), 0)
        self.centre.copy_(centre)
        self.spread.copy_(torch.where(spread > 1e-6 * centre.abs(), spread, 1))
        self.size.copy_(size)
        self.calibrated.fill_(True)

    def forward(self, t: Tensor | float, x: Any) -> Tensor:
        (t0, tf), x = self.t_span, torch.as_tensor(x, device=self.centre.device)
        t = exact_time(t)
        if x.shape[-1:] != self.centre.shape:
            raise ValueError(f"`x` has shape {tuple(x.shape)}, but must end in {len(self.centre)}")
        if t.ndim:  # a time for each state
            lead = torch.broadcast_shapes(t.shape, x.shape[:-1])
            points = t.expand(lead).flatten(), x.expand(*lead, -1).flatten(0, -2)
            return torch.vmap(self.forward)(*points).unflatten(0, lead)
        # Shifted before it is cast, so that a float32 policy can live at large times.
        left = ((tf - t) / (tf - t0)).clamp(0, 1)
        warped = (left + torch.log1p(100 * left) / math.log(101)).to(self.centre) * (_BUMPS - 1) / 2
        bumps = (-((warped - torch.arange(_BUMPS, device=x.device)) ** 2) / 1.5).exp()
        u = self._shape(bumps, (x.to(self.centre) - self.centre) / self.spread)
        u = u * (self.size * (self.log_gain @ bumps).exp())
        return u.to(x.dtype) if x.is_floating_point() else u

    def _shape(self, bumps: Tensor, z: Tensor) -> Tensor:
        return z @ (self.feedback @ bumps).T + self.offset @ bumps


class NeuralPolicy(LinearPolicy):
    """The default policy: linear feedback, Fourier series along learned directions, and an MLP.

    The directions start as the coordinate axes and as random rotations of them. The series give
    accuracy where the control is a sum of functions of a few directions; the MLP adds interactions.

    Args:
        directions: how many. None is three for each coordinate, and at least 24.
        hidden: the width of the MLP's two layers.
    """

    chebyshev: Tensor

    @torch.inference_mode(False)
    def __init__(
        self,
        dim: int,
        controls: int,
        t_span: tuple[float, float],
        directions: int | None = None,
        hidden: int = 48,
    ) -> None:
        super().__init__(dim, controls, t_span)
        width = max(24, 3 * dim) if directions is None else count("directions", directions)
        hidden = count("hidden", hidden)
        self.arguments |= {"directions": width, "hidden": hidden}
        rotations = torch.linalg.qr(torch.randn(width // dim, dim, dim)).Q
        axes = torch.cat([torch.eye(dim), *rotations])[:width]
        axes[3 * dim :] *= 0.3 + 1.2 * torch.rand(max(0, width - 3 * dim), 1)
        self.inward = nn.Parameter(axes)
        mixing = torch.eye(dim) if controls == dim else torch.randn(controls, dim) / dim**0.5
        self.outward = nn.Parameter(mixing @ axes.T * min(1, 3 * dim / width) ** 0.5)
        self.series = _zeros(2, _HARMONICS, width, _BUMPS)
        self.register_buffer("chebyshev", _chebyshev(), persistent=False)
        self.first, self.clock = nn.Parameter(torch.randn(hidden, width)), _zeros(hidden, _BUMPS)
        self.second, self.bias = nn.Parameter(torch.randn(hidden, hidden)), _zeros(hidden)
        self.last = _zeros(controls, hidden)

    def _shape(self, bumps: Tensor, z: Tensor) -> Tensor:
        y = linear(z, self.inward)
        # A Fourier series is P(cos y) + sin y Q(cos y), and P and Q are summed by Horner's rule.
        even, odd = self.chebyshev @ (self.series @ bumps)
        cos = y.cos()
        series = torch.addcmul(_polynomial(even, cos), y.sin(), _polynomial(odd[:-1], cos))
        h = silu(linear(y, _equalised(self.first)) + self.clock @ bumps)
        h = silu(linear(h, _equalised(self.second), self.bias))
        return (
            super()._shape(bumps, z)
            + linear(series, self.outward)
            + linear(h, _equalised(self.last))
        )


def _chebyshev() -> Tensor:
    """cos(ky) / k and sin(ky) / (k sin y) in powers of cos y: `(2, power, k)`."""
    table = torch.zeros(2, _HARMONICS + 1, _HARMONICS)
    for k in range(1, _HARMONICS + 1):
        cosine = Chebyshev.basis(k).convert(kind=Polynomial) / k
        table[0, : k + 1, k - 1] = torch.tensor(cosine.coef)
        table[1, :k, k - 1] = torch.tensor(cosine.deriv().coef) / k
    return table


def _polynomial(coefficients: Tensor, x: Tensor) -> Tensor:
    *lower, value = coefficients.unbind()
    for coefficient in reversed(lower):
        value = torch.addcmul(coefficient, value, x)
    return value


def _equalised(weight: Tensor) -> Tensor:
    return weight * weight.shape[1] ** -0.5


class Clamped(nn.Module):
    """A policy whose controls are clamped to `low` and `high`."""

    low: Tensor
    high: Tensor

    def __init__(self, policy: nn.Module, low: Tensor, high: Tensor) -> None:
        super().__init__()
        self.policy = policy
        self.register_buffer("low", low)
        self.register_buffer("high", high)

    def forward(self, t: Tensor | float, x: Any) -> Tensor:
        u = self.policy(t, x)
        return u.clamp(self.low.to(u), self.high.to(u))
