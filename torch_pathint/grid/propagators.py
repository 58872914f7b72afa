"""Ways to carry a function on the mesh across one step of the time grid."""

import math
from typing import Protocol

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torch_pathint.grid.fronts import fronts
from torch_pathint.grid.generator import Generator
from torch_pathint.grid.mesh import Mesh
from torch_pathint.numerics.matrices import dot, inverse, log_det, mv

DENSE_NUMBERS = 2**22  # in one dense operator, for the whole batch
KERNEL_NUMBERS = 2**24
CALL = 20_000  # the overhead of a tensor operation, in multiplications
_PRODUCT_GAIN = 16  # how much faster those of a matrix product are
_STABLE = 2.5
_STEPS_PER_SCALING = 32


class Propagator(Protocol):
    def __call__(self, values: Tensor, dt: float, adjoint: bool) -> tuple[Tensor, Tensor]:
        """Move values `(..., B, G)` back in time, or masses forward; also a log scale `(B, 1)`."""


def rescaled(values: Tensor) -> tuple[Tensor, Tensor]:
    """The values over their largest, and the log of that."""
    peak = values.detach().abs().amax(-1, keepdim=True).clamp(min=1e-300)
    return values / peak, peak.log()


def _times(matrix: Tensor, values: Tensor, adjoint: bool) -> Tensor:
    matrix = matrix if adjoint else matrix.mT
    if len(matrix) == 1:
        return values @ matrix[0]
    return torch.einsum("...bi,bij->...bj", values, matrix)


class Stepping:
    """Explicit steps of the stencil."""

    def __init__(self, generator: Generator) -> None:
        self.generator = generator

    def __call__(self, values: Tensor, dt: float, adjoint: bool) -> tuple[Tensor, Tensor]:
        steps, log_scale = 1 + int(dt * self.generator.rate / _STABLE), -dt * self.generator.floor

        def run(values: Tensor, count: int) -> Tensor:
            for _ in range(count):
                values = self.generator.step(values, dt / steps, adjoint)
            return values

        for done in range(0, steps, _STEPS_PER_SCALING):
            count = min(_STEPS_PER_SCALING, steps - done)
            if torch.is_grad_enabled():  # keeps one array for many steps, in place of several each
                values = checkpoint(run, values, count, use_reentrant=False)
            else:
                values = run(values, count)
            values, gain = rescaled(values)
            log_scale = log_scale + gain
        return values, log_scale


class Squaring:
    """The same steps as a dense matrix, squared up, so that stiffness costs only its logarithm.

    A step of the `usual` length takes the last matrix up to 2^`spared` times.
    """

    def __init__(self, generator: Generator, usual: float, spared: int = 0) -> None:
        squarings = max(0, math.ceil(math.log2(usual * generator.rate + 1e-9)))
        self.generator, self.unit = generator, usual / 2**squarings
        self.top = max(0, squarings - spared) if spared else None
        self.powers = [(generator.matrix(self.unit), torch.zeros_like(generator.floor))]

    def __call__(self, values: Tensor, dt: float, adjoint: bool) -> tuple[Tensor, Tensor]:
        count, log_scale = int(dt / self.unit + 1e-6), -dt * self.generator.floor
        if (rest := dt - count * self.unit) > 1e-6 * self.unit:
            values = self.generator.step(values, rest, adjoint)
        top = count.bit_length() if self.top is None else self.top
        for bit in [bit for bit in range(top) if count >> bit & 1] + [top] * (count >> top):
            matrix, scale = self._power(bit)
            values, log_scale = _times(matrix, values, adjoint), log_scale + scale
        return values, log_scale

    def each(self, values: Tensor, lengths: Tensor, adjoint: bool) -> tuple[Tensor, Tensor]:
        """The same for values `(S, B, G)`, each with its own length of step."""
        counts, dt = (lengths / self.unit + 1e-6).floor(), lengths.to(values).view(-1, 1, 1)
        log_scale = (-dt * self.generator.floor).expand(*values.shape[:-1], 1)
        if ((rests := lengths - counts * self.unit) > 1e-6 * self.unit).any():
            values = self.generator.step(values, rests.to(dt).view_as(dt), adjoint)
        bits = counts // 2 ** torch.arange(int(counts.max()).bit_length()).double()[:, None] % 2
        for bit in bits.any(1).nonzero()[:, 0].tolist():
            (matrix, scale), due = self._power(bit), bits[bit].nonzero()[:, 0].to(values.device)
            values = values.index_copy(0, due, _times(matrix, values[due], adjoint))
            log_scale = log_scale.index_add(0, due, scale.expand(len(due), values.shape[1], 1))
        return values, log_scale

    def _power(self, bit: int) -> tuple[Tensor, Tensor]:
        while len(self.powers) <= bit:
            matrix, scale = self.powers[-1]
            squared, gain = rescaled((matrix @ matrix).flatten(1))
            self.powers.append((squared.view_as(matrix), 2 * scale + gain))
        return self.powers[bit]


class Passing:
    """For a generator that serves one step: the cheaper of `Stepping` and `Squaring`."""

    def __init__(self, generator: Generator) -> None:
        self.generator = generator

    def __call__(self, values: Tensor, dt: float, adjoint: bool) -> tuple[Tensor, Tensor]:
        generator, steps = self.generator, dt * self.generator.rate + 1
        stencils = (
            4 * steps / _STABLE * (2 * values.numel() * generator.weights.shape[1] + 2 * CALL)
        )
        product = len(generator.weights) * values.shape[-1] ** 3 / _PRODUCT_GAIN + 2 * CALL
        if stencils < (3 + math.log2(steps)) * product:
            return Stepping(generator)(values, dt, adjoint)

        def run(values: Tensor) -> tuple[Tensor, Tensor]:
            return Squaring(generator, dt, spared=3)(values, dt, adjoint)

        return (
            checkpoint(run, values, use_reentrant=False) if torch.is_grad_enabled() else run(values)
        )


class EulerKernel:
    """The Euler chain's own transition density at the time `t`, as a dense matrix."""

    def __init__(
        self, mesh: Mesh, t: Tensor, dt: float, b: Tensor, nu: Tensor, potential: Tensor
    ) -> None:
        model, self.floor = mesh.model, potential.detach().amin(1, True)

        def rows(x: Tensor, b: Tensor, nu: Tensor) -> Tensor:
            y, normaliser = mesh.x - (x + b * dt)[:, :, None], log_det(2 * math.pi * nu * dt)
            exponent = (dot(y, mv(inverse(nu * dt)[:, :, None], y)) + normaliser[..., None]) / 2
            exponent = exponent + ((potential - self.floor) * dt)[:, None]
            return (-exponent).exp() * mesh.spacing.prod()

        def rows_from(x: Tensor) -> Tensor:
            own = x.transpose(0, 1).reshape(-1, *model.origin.shape)
            b = torch.zeros_like(own) if model.drift is None else model.drift(t, own)
            nu = model.diffusion.covariance(model.diffusion(t, own)) + 0 * own[..., None]
            return rows(
                x, b.reshape(len(own), -1).T[..., None], nu.reshape(len(own), -1).T[..., None, None]
            )

        self.matrix = rows(mesh.x, b, nu)
        if (found := fronts(mesh, t)) is not None:
            self.matrix = found.added(self.matrix, torch.sub(*map(rows_from, found.sides)))

    def __call__(self, values: Tensor, dt: float, adjoint: bool) -> tuple[Tensor, Tensor]:
        return _times(self.matrix, values, adjoint), -dt * self.floor

    def each(self, values: Tensor, lengths: Tensor, adjoint: bool) -> tuple[Tensor, Tensor]:
        """For values `(S, B, G)`, whose steps must all be of this kernel's length."""
        return self(values, float(lengths[0]), adjoint)
