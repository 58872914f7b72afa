"""The backward operator b.grad + nu:hess / 2 - V as a finite-difference stencil."""

import functools
import itertools
from collections import defaultdict

import torch
from torch import Tensor

from torch_pathint.grid.mesh import Mesh
from torch_pathint.model.model import check_finite
from torch_pathint.model.term import Term
from torch_pathint.numerics.matrices import diagonal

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


@functools.cache
def _stencils(d: int, mixed: bool) -> tuple[tuple[tuple[int, ...], ...], Tensor]:
    """The offsets, and a matrix that takes the terms listed in `Generator` to their weights."""
    units = torch.eye(d, dtype=torch.long)
    terms = [[(unit, 1.0, stencil)] for stencil in (_FIRST, _UPWIND, _SECOND) for unit in units]
    for a, b in itertools.combinations(units, 2) if mixed else ():
        terms.append([(a + b, 0.5, _SECOND), (a - b, -0.5, _SECOND)])  # from the two diagonals
    weights = defaultdict(lambda: [0.0] * (len(terms) + 1), {(0,) * d: [0.0] * len(terms) + [-1.0]})
    for column, term in enumerate(terms):
        for direction, factor, stencil in term:
            for step, weight in enumerate(stencil, -3):
                weights[tuple((step * direction).tolist())][column] += factor * weight
    return tuple(weights), torch.tensor(list(weights.values()), dtype=torch.float64)


class Generator:
    """The operator, less the constant `floor` `(B, 1)` that is the least of V."""

    def __init__(self, mesh: Mesh, times: Tensor) -> None:
        b, nu, potential = coefficients(mesh, times)
        d, h, mixed = mesh.model.dim, mesh.spacing, not mesh.model.diffusion.diagonal
        self.floor = potential.detach().amin(1, keepdim=True)
        b, nu = b / h, nu / (2 * h[:, None] * h)
        pairs = list(itertools.combinations(range(d), 2))
        mixed = mixed and any(nu.requires_grad or nu[..., i, j].any() for i, j in pairs)
        terms = [*b.unbind(-1), *b.abs().unbind(-1), *diagonal(nu).unbind(-1)]
        terms += [nu[..., i, j] for i, j in pairs if mixed] + [potential - self.floor]
        offsets, table = _stencils(d, mixed)
        weights = table.to(b) @ torch.stack(torch.broadcast_tensors(*terms), 1)  # (B, offsets, G)
        self.weights, self.neighbours = mesh.connect(weights, mesh.neighbours(offsets))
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
