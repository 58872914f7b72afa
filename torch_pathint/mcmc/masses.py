"""Inverse mass matrices C for hybrid Monte Carlo. Each multiplies by C, and draws from N(0, C).

C may be singular, and is zero at fixed sites.
"""

import math
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from torch_pathint.gaussian.surrogate import Surrogate
from torch_pathint.mcmc.action import Action
from torch_pathint.mcmc.lattice import Lattice
from torch_pathint.numerics.derivatives import gradients
from torch_pathint.numerics.matrices import diagonal, root
from torch_pathint.numerics.recurrence import Recurrence

Normal = Callable[[Tensor], Tensor]  # standard normals in the shape of its argument
_MAX_PINS = 32


class Mass(Protocol):
    def times(self, force: Tensor) -> Tensor: ...

    def draw(self, normal: Normal, like: Tensor) -> Tensor: ...


def _increments(x: Tensor) -> Tensor:
    """The variance of one step, `(*batch, d)`."""
    return x.diff(dim=0).square().mean((0, 1)).clamp(min=torch.finfo(x.dtype).tiny ** 0.5)


class Diagonal:
    """No acceleration: every site moves by about one step's noise."""

    @staticmethod
    def learn(action: Action, x: Tensor, normal: Normal) -> dict[str, Any]:
        return {"variance": _increments(x)}

    def __init__(self, action: Action, variance: Tensor) -> None:
        self.variance = variance * action.free

    def times(self, force: Tensor) -> Tensor:
        return self.variance * force

    def draw(self, normal: Normal, like: Tensor) -> Tensor:
        return self.variance.sqrt() * normal(like)


def _hartley(action: Action) -> Callable[[Tensor], Tensor]:
    """A lattice's real Fourier transform in space, which is its own inverse; else the identity."""
    lattice = Lattice.of(action)
    if lattice is None:
        return lambda x: x
    axes = list(range(-len(lattice.shape), 0))

    def transform(x: Tensor) -> Tensor:
        waves = torch.fft.fftn(x.unflatten(-1, lattice.shape), dim=axes, norm="ortho")
        return (waves.real - waves.imag).flatten(axes[0])

    return transform


class Fourier:
    """For each coordinate or spatial wave, 1 / C = curvature + 4 sin^2(w / 2) / step variance.

    Time is padded, so that its ends do not meet, and C is conditioned on the start and on any nodes
    that are observed exactly.
    """

    @staticmethod
    def learn(action: Action, x: Tensor, normal: Normal) -> dict[str, Any]:
        """The curvature comes from shifting whole paths, which stretches no step."""
        waves = _hartley(action)
        variance = _increments(waves(x))
        shift = normal(x[:1]).sign() * variance.sqrt()
        with torch.enable_grad():
            pair = [(x + sign * waves(shift)).requires_grad_() for sign in (1, -1)]
            up, down = gradients(action.energy(pair[0]) + action.energy(pair[1]), pair, False)
        curvature = (
            (waves(up - down)[1:] / (2 * shift)).nan_to_num(0, 0, 0).mean(0).median(0).values
        )
        return {"variance": variance, "curvature": curvature.maximum(len(x) ** -2 / variance)}

    def __init__(self, action: Action, variance: Tensor, curvature: Tensor) -> None:
        self.waves, self.free, self.nodes = _hartley(action), action.free, action.nodes
        memory = float((variance * curvature).min().rsqrt())  # in steps
        padded = self.nodes + min(self.nodes, math.ceil(3 * memory))
        unit = 2 ** max(0, padded.bit_length() - 3)
        self.length = self.nodes if action.periodic else unit * math.ceil(padded / unit)
        angles = math.pi * torch.fft.rfftfreq(self.length).to(variance)
        self.spectrum = 1 / (curvature[..., None] + 4 * angles.sin() ** 2 / variance[..., None])

        pinned = (action.free == 0).flatten(1).all(1)
        pinned[0] = not action.periodic
        self.pins = pinned.nonzero()[:_MAX_PINS, 0]
        lags = torch.arange(self.nodes, device=variance.device) - self.pins[:, None]
        cov = torch.fft.irfft(self.spectrum.double(), self.length)[..., lags % self.length]
        start = diagonal(action.model.start.cov).expand_as(variance)
        start = start.mean(-1, True).expand_as(start) if Lattice.of(action) else start
        slack = start[..., None] * (self.pins == 0)
        self.slack = slack.sqrt().to(variance)
        self.gain = torch.linalg.solve(cov[..., self.pins] + slack.diag_embed(), cov).to(variance)

    def _finished(self, spectrum: Tensor, error: Tensor | float = 0) -> Tensor:
        path = torch.fft.irfft(spectrum, self.length)[..., : self.nodes]
        for k, miss in enumerate((path[..., self.pins] + error).unbind(-1)):
            path = torch.addcmul(path, miss[..., None], self.gain[..., k, :], value=-1)
        return self.waves(path.movedim(-1, 0)) * self.free

    def times(self, force: Tensor) -> Tensor:
        force = self.waves(force * self.free).movedim(0, -1)
        return self._finished(torch.fft.rfft(force, self.length) * self.spectrum)

    def draw(self, normal: Normal, like: Tensor) -> Tensor:
        white = normal(like[0, ..., None].expand(*like.shape[1:], self.length))
        error = self.slack * normal(white[..., : len(self.pins)])
        return self._finished(torch.fft.rfft(white) * self.spectrum.sqrt(), error)


class Gaussian:
    """The covariance of the Gaussian approximation, linearised over the chains' own spread."""

    @staticmethod
    def learn(action: Action, x: Tensor, normal: Normal) -> dict[str, Any]:
        mean = x.double().mean(1, keepdim=True)
        cov = torch.einsum("kn...i,kn...j->k...ij", x - mean, x - mean)[:, None] / x.shape[1]
        found = Surrogate(action.plain, action.grid, True, mean, cov).chain.smoothed
        return {"transition": found.transition[:, 0].to(x), "spread": root(found.noise)[:, 0].to(x)}

    def __init__(self, action: Action, transition: Tensor, spread: Tensor) -> None:
        """C = L L^T, where L runs the smoother's Markov chain. Chains go on the last axis."""
        free = action.free[:, 0, ..., None]
        self.walk = Recurrence(transition * free, spread * free)

    def times(self, force: Tensor) -> Tensor:
        return self.walk.covariance_times(force.movedim(1, -1)).movedim(-1, 1).contiguous()

    def draw(self, normal: Normal, like: Tensor) -> Tensor:
        return self.walk(normal(like.movedim(1, -1))).movedim(-1, 1).contiguous()
