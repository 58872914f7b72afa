"""Drifts b(t, x), from `(..., d)` to `(..., d)`."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_pathint.nn.layers import MLP, coefficient
from torch_pathint.numerics.arrays import as_finite, attach
from torch_pathint.numerics.matrices import mv


class LinearDrift(nn.Module):
    """b = matrix x + offset, with a trainable `(*batch, d, d)` matrix and `(*batch, d)` offset.

    >>> LinearDrift([[0.0, 1.0], [-1.0, 0.0]])(0.0, torch.tensor([1.0, 2.0])).tolist()
    [2.0, -1.0]
    """

    matrix: Tensor
    offset: Tensor

    def __init__(self, matrix: Any, offset: Any = None) -> None:
        super().__init__()
        coefficient(self, "matrix", matrix)
        if self.matrix.ndim < 2 or self.matrix.shape[-1] != self.matrix.shape[-2]:
            raise ValueError(f"`matrix` must be (*batch, d, d), not {tuple(self.matrix.shape)}")
        coefficient(self, "offset", 0 * self.matrix.detach()[..., 0] if offset is None else offset)

    def forward(self, t: Tensor, x: Tensor) -> Tensor:
        return mv(self.matrix.to(x.dtype), x) + self.offset.to(x.dtype)


class PolynomialDrift(nn.Module):
    """b_i = sum_k coefficients[k] x_i^k. The coefficients are `(K,)` or `(K, d)`, and trainable.

    >>> PolynomialDrift([0.0, 1.0, 0.0, -1.0])(0.0, torch.tensor([2.0])).tolist()
    [-6.0]
    """

    coefficients: Tensor

    def __init__(self, coefficients: Any) -> None:
        super().__init__()
        coefficient(self, "coefficients", coefficients)
        if self.coefficients.ndim == 0 or len(self.coefficients) == 0:
            raise ValueError("`coefficients` must list at least the constant term")

    def forward(self, t: Tensor, x: Tensor) -> Tensor:
        *lower, value = self.coefficients.to(x.dtype).unbind()
        for term in reversed(lower):
            value = value * x + term
        return value.expand_as(x)


class GradientFlow(nn.Module):
    """b = -grad energy, for a function or module `energy(t, x) -> (...)`.

    >>> GradientFlow(lambda t, x: (x**4).sum(-1) / 4)(0.0, torch.tensor([2.0])).tolist()
    [-8.0]
    """

    def __init__(self, energy: Callable[..., Tensor]) -> None:
        super().__init__()
        self.energy = energy

    def forward(self, t: Tensor, x: Tensor) -> Tensor:
        return -torch.func.grad(lambda x: self.energy(t, x).sum())(x)


class MLPDrift(MLP):
    """A neural drift. Give `t_span` to let it depend on time.

    >>> MLPDrift(3, hidden=[16])(0.0, torch.zeros(5, 3)).shape
    torch.Size([5, 3])
    """

    def __init__(
        self, dim: int, hidden: Sequence[int] = (64, 64), t_span: tuple[float, float] | None = None
    ) -> None:
        super().__init__(dim, dim, hidden, t_span)


class LatticeDrift(nn.Module):
    """b_i = local_force(x_i) + sum_r stencil[r] x_{i + r}, on a periodic lattice.

    The state is the flattened lattice of the given `shape`. `stencil` has one axis of odd length
    for each of the lattice's, and its centre is the site itself.

    >>> ring = LatticeDrift(lambda x: -x, [1.0, -2.0, 1.0], (4,))
    >>> ring(0.0, torch.tensor([1.0, 0.0, 0.0, 0.0])).tolist()
    [-3.0, 1.0, 0.0, 1.0]
    """

    stencil: Tensor

    def __init__(
        self, local_force: Callable[[Tensor], Tensor], stencil: Any, shape: Sequence[int]
    ) -> None:
        super().__init__()
        self.local_force, self.shape = local_force, tuple(shape)
        attach(self, "stencil", as_finite("stencil", stencil))
        sizes = self.stencil.shape
        if len(sizes) != len(self.shape) or math.prod(sizes) % 2 == 0:
            raise ValueError(
                f"`stencil` has shape {tuple(sizes)}, but needs an axis of odd length for each "
                f"axis of `shape` = {self.shape}"
            )
        self.reach = [
            (index, tuple(size // 2 - i for i, size in zip(index, sizes, strict=True)))
            for index in itertools.product(*map(range, sizes))
            if self.stencil.requires_grad or self.stencil[index] != 0
        ]

    def forward(self, t: Tensor, x: Tensor) -> Tensor:
        field = x.unflatten(-1, self.shape)
        stencil, force = self.stencil.to(x), self.local_force(field)
        for index, shift in self.reach:
            axes = [axis - len(shift) for axis, step in enumerate(shift) if step]
            neighbours = field.roll([shift[axis] for axis in axes], axes) if axes else field
            force = torch.addcmul(force, neighbours, stencil[index])
        return force.flatten(-len(self.shape))
