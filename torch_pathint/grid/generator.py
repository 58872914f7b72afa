"""The backward operator b.grad + nu:hess / 2 - V as a finite-difference stencil."""

import itertools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from torch_pathint.grid.mesh import Mesh
from torch_pathint.model.model import check_finite
from torch_pathint.model.term import Term

# Over offsets -3 to 3. The first two are of sixth order. Adding the third, times |b|, makes the
# drift's stencil the upwind one of fifth order, which is stable where there is no noise.
_FIRST = [c / 60 for c in (-1, 9, -45, 0, 45, -9, 1)]
_SECOND = [c / 180 for c in (2, -27, 270, -490, 270, -27, 2)]
_UPWIND = [c / 60 for c in (1, -6, 15, -20, 15, -6, 1)]


def on_mesh(mesh: Mesh, term: Term | None, t: Tensor, tail: tuple[int, ...] = ()) -> Tensor:
    """A function's values `(B, G, *tail)`; zeros if there is none."""
    if term is None:
        return mesh.x.new_zeros(1, mesh.size, *tail)
    return checked(mesh, term.name, mesh.evaluate(lambda x: term(t, x)), float(t))


def checked(mesh: Mesh, name: str, value: Tensor, t: float) -> Tensor:
    """The same values `(B, G, ...)`, which must be finite."""
    check_finite(name, value, t, mesh.x.expand(len(value), -1, -1))
    return value


def coefficients(mesh: Mesh, times: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """b, nu and V on the mesh, for one row of `step_times`."""
    model, diffusion, d = mesh.model, mesh.model.diffusion, mesh.model.dim

    def covariance(x: Tensor) -> Tensor:
        nu = diffusion.covariance(diffusion(times[0], x))
        return nu + x.new_zeros(*x.shape, 1)

    nu = checked(mesh, "diffusion", mesh.evaluate(covariance), float(times[0]))
    return on_mesh(mesh, model.drift, times[0], (d,)), nu, on_mesh(mesh, model.potential, times[1])


class Generator:
    """The operator, less the constant `floor` `(B, 1)` that is the least of V."""

    def __init__(self, mesh: Mesh, times: Tensor) -> None:
        b, nu, potential = coefficients(mesh, times)
        h, units = mesh.spacing, torch.eye(mesh.model.dim, dtype=torch.long)
        self.floor = potential.detach().amin(1, keepdim=True)
        weights: Any = defaultdict(int, {(0,) * len(h): self.floor - potential})

        def add(direction: Tensor, scale: Tensor, stencil: list[float]) -> None:
            for step, weight in enumerate(stencil, -3):
                offset = tuple((step * direction).tolist())
                weights[offset] = weights[offset] + weight * scale

        for i, unit in enumerate(units):
            add(unit, b[..., i] / h[i], _FIRST)
            add(unit, b[..., i].abs() / h[i], _UPWIND)
            add(unit, nu[..., i, i] / (2 * h[i] ** 2), _SECOND)
        for i, j in itertools.combinations(range(len(h)), 2):
            if not mesh.model.diffusion.diagonal and (nu.requires_grad or nu[..., i, j].any()):
                for sign in (1, -1):  # the mixed derivative, from the two diagonals
                    add(
                        units[i] + sign * units[j],
                        sign * nu[..., i, j] / (4 * h[i] * h[j]),
                        _SECOND,
                    )
        self.weights = torch.stack(torch.broadcast_tensors(*weights.values()), 1)  # (B, offsets, G)
        self.neighbours = torch.cat([mesh.shifted(list(offset)) for offset in weights])
        self.rate = float(self.weights.detach().abs().sum(1).max())  # bounds every eigenvalue

    def apply(self, values: Tensor, adjoint: bool) -> Tensor:
        """The backward operator, or its adjoint, the forward one, on `(..., B, G)`."""
        if adjoint:
            flows = (self.weights * values[..., None, :]).flatten(-2)
            return flows.new_zeros(*flows.shape[:-1], values.shape[-1]).index_add_(
                -1, self.neighbours, flows
            )
        near = values.gather(-1, self.neighbours.expand(*values.shape[:-1], -1))
        return (self.weights * near.unflatten(-1, self.weights.shape[1:])).sum(-2)

    def step(self, values: Tensor, dt: float, adjoint: bool) -> Tensor:
        """One fourth-order Runge-Kutta step, which is stable for `dt * rate <= 2.5`."""
        result = values
        for order in (4, 3, 2, 1):
            result = torch.add(values, self.apply(result, adjoint), alpha=dt / order)
        return result
