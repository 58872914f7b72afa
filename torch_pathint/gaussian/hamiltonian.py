"""The Hamiltonian H = p.b + p.nu.p / 2 - V and its derivatives, at many times at once."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_pathint.model.model import Model
from torch_pathint.numerics.derivatives import gradients, jacobians, variable
from torch_pathint.numerics.matrices import dot, mv


class Local(NamedTuple):
    lagrangian: Tensor  # p.nu.p / 2 + V
    velocity: Tensor  # dH/dp = b + nu p
    noise: Tensor  # d2H/dp2 = nu
    force: Tensor  # dH/dx = -dp/dt
    jacobian: Tensor  # d2H/dp dx
    curvature: Tensor  # -d2H/dx2


class Hamiltonian:
    """H at K points in time, for float64 `x` and `p` of shape `(K, n, *batch, d)`.

    The dynamics is read at times `t` and multiplied by `weights`, both `(K,)`. The potential may
    have times and weights of its own, as it does in a quadrature rule for the Euler chain.
    """

    def __init__(
        self, model: Model, t: Tensor, weights: Tensor, killing: tuple[Tensor, Tensor] | None = None
    ) -> None:
        self.model, shape = model, (-1, *[1] * (1 + len(model.batch)))
        self.t, self.weights = t, weights.view(*shape, 1)
        self.t_killing, weights = killing or (t, weights)
        self.killing_weights = weights.view(shape)

    def values(self, x: Tensor, p: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The first three fields of `Local`."""
        model, diffusion = self.model, self.model.diffusion
        noise = diffusion.covariance(diffusion.along(self.t, x)) * self.weights[..., None]
        velocity = mv(noise, p)
        lagrangian = dot(p, velocity) / 2
        if model.drift is not None:
            velocity = torch.addcmul(velocity, model.drift.along(self.t, x), self.weights)
        if model.potential is not None:
            rate = model.potential.along(self.t_killing, x)
            lagrangian = torch.addcmul(lagrangian, rate, self.killing_weights)
        return lagrangian, velocity, noise

    def field(self, x: Tensor, p: Tensor) -> tuple[Tensor, Tensor]:
        """Hamilton's equations: dx/dt = dH/dp and dp/dt = -dH/dx."""
        graph = torch.is_grad_enabled()
        with torch.enable_grad():
            x = variable(x)
            lagrangian, velocity, _ = self.values(x, p)
            (force,) = gradients(dot(p, velocity) - lagrangian, [x], graph)
        return velocity if graph else velocity.detach(), -force

    def expand(self, x: Tensor, p: Tensor) -> Local:
        """Everything up to second order, in 1 + d reverse passes."""
        graph = torch.is_grad_enabled()
        with torch.enable_grad():
            x, p = variable(x), variable(p)
            lagrangian, velocity, noise = self.values(x, p)
            (force,) = gradients(dot(p, velocity) - lagrangian, [x], True)
            hessian, mixed = jacobians(force, [x, p], graph)
        local = Local(lagrangian, velocity, noise, force, mixed.mT, -hessian)
        return local if graph else Local(*(value.detach() for value in local))
