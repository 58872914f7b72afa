"""Costs from `(..., d)` to `(...)`. Each takes `(t, x)` as a potential, or `(x)` as a terminal."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from torch_pathint.nn.layers import MLP, coefficient
from torch_pathint.numerics.matrices import dot, mv


class QuadraticPotential(nn.Module):
    """V = (x - center).weight.(x - center) / 2, with both trainable.

    `weight` is a number, a `(d,)` diagonal or a `(*batch, d, d)` matrix. `center` may instead be a
    function of time such as a `Signal`, which makes V a continuous observation.

    >>> import torch
    >>> QuadraticPotential(2.0, center=[1.0, 0.0])(0.0, torch.tensor([2.0, 2.0])).item()
    5.0
    """

    weight: Tensor
    center: Any

    def __init__(self, weight: Any = 1.0, center: Any = 0.0) -> None:
        super().__init__()
        coefficient(self, "weight", weight)
        if callable(center):
            self.center = center
        else:
            coefficient(self, "center", center)

    def forward(self, *arguments: Tensor) -> Tensor:
        x = arguments[-1]
        if callable(self.center) and len(arguments) == 1:
            raise TypeError("A terminal cost has no time to give `center`; pass `center(tf)`")
        center = self.center(*arguments[:-1]) if callable(self.center) else self.center
        y, weight = x - center.to(x), self.weight.to(x.dtype)
        return dot(y, weight * y if weight.ndim < 2 else mv(weight, y)) / 2


class MLPPotential(nn.Module):
    """A neural cost that is never negative. Give `t_span` to let it depend on time.

    >>> import torch
    >>> MLPPotential(3, hidden=[16])(0.0, torch.zeros(5, 3)).shape
    torch.Size([5])
    """

    def __init__(
        self, dim: int, hidden: Sequence[int] = (64, 64), t_span: tuple[float, float] | None = None
    ) -> None:
        super().__init__()
        self.network = MLP(dim, 1, hidden, t_span)

    def forward(self, *arguments: Tensor) -> Tensor:
        t = arguments[0] if len(arguments) > 1 else None
        return nn.functional.softplus(self.network(t, arguments[-1])[..., 0])
