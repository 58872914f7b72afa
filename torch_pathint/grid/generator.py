"""The backward operator b.grad + nu:hess / 2 - V as a finite-difference stencil."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_pathint.grid.fronts import placed
from torch_pathint.grid.mesh import Mesh, stacked_gaps
from torch_pathint.model.model import check_finite
from torch_pathint.model.term import Term
from torch_pathint.numerics.matrices import diagonal, eye

# Over offsets -3 to 3. The first two are of sixth order. Adding the third, times |b|, makes the
# drift's stencil the upwind one of fifth order, which is stable where there is no noise.
_FIRST = [c / 60 for c in (-1, 9, -45, 0, 45, -9, 1)]
_SECOND = [c / 180 for c in (2, -27, 270, -490, 270, -27, 2)]
_UPWIND = [c / 60 for c in (1, -6, 15, -20, 15, -6, 1)]


def checked(mesh: Mesh, name: str, value: Tensor, t: float) -> Tensor:
    """The same values `(B, G, ...)`, which must be finite."""
    check_finite(name, value, t, mesh.x.expand(len(value), -1, -1))
    return value


def coefficients(mesh: Mesh, times: Tensor, chain: bool = False) -> list[Tensor]:
    """b, nu and V, each `(K, B, G, ...)`, for K rows of `step_times`."""
    model, diffusion = mesh.model, mesh.model.diffusion

    def on_mesh(
        name: str, along: Callable[[Tensor, Tensor], Tensor], t: Tensor, term: Term | None = None
    ) -> Tensor:
        def at(x: Tensor) -> Tensor:
            return mesh.evaluate(lambda x: along(t, x.expand(len(t), *x.shape)).movedim(0, -1), x)

        def gaps(x: Tensor) -> Tensor:
            assert term is not None
            return stacked_gaps([term.gaps(time, x) for time in t] * width)

        if term is None:
            values = at(mesh.x).movedim(-1, 0)
        else:
            width = model.dim if term is model.drift else 1
            values = mesh.sampled(lambda x: at(x).flatten(2), term, gaps).unflatten(2, (width, -1))
            values = (values if term is model.drift else values[:, :, 0]).movedim(-1, 0)
        if not values.detach().sum().isfinite():
            for value, time in zip(values, t.tolist(), strict=True):
                checked(mesh, name, value, time)
        return values

    def covariance(t: Tensor, x: Tensor) -> Tensor:
        return diffusion.covariance(diffusion.along(t, x)) + x.new_zeros(*x.shape, 1)

    (t, t_potential, _), drift, killing = times.unbind(-1), model.drift, model.potential
    zero, nu = mesh.x.new_zeros(len(t), 1, *mesh.x.shape), on_mesh("diffusion", covariance, t)
    jumping = (
        drift if drift and drift.discontinuous and not chain and placed(model, chain) else None
    )
    b = on_mesh("drift", drift.along, t, jumping) if drift else zero
    if killing is None:
        return [b, nu, zero[..., 0]]
    return [b, nu, on_mesh(killing.name, killing.along, t_potential, killing)]


@functools.cache
def _stencils(d: int, mixed: bool) -> tuple[tuple[tuple[int, ...], ...], Tensor]:
    """The offsets, and a matrix that takes the terms listed in `generators` to their weights."""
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


def _upwinding(b: Tensor, nu: Tensor) -> Tensor:
    """|b| where there is no noise. Noise makes it needless, and rounds its kink in parameters."""
    return b * b / (b * b + nu * nu + 1e-200).sqrt()


def generators(mesh: Mesh, times: Tensor) -> list["Generator"]:
    """One for each row of `step_times`."""
    b, nu, potential = coefficients(mesh, times)
    d, h, mixed = mesh.model.dim, mesh.spacing, not mesh.model.diffusion.diagonal
    floors = potential.detach().amin(-1, keepdim=True)
    b, nu = b / h, nu / (2 * h[:, None] * h)
    pairs = list(itertools.combinations(range(d), 2))
    mixed = mixed and any(nu.requires_grad or nu[..., i, j].any() for i, j in pairs)
    terms = [*b.unbind(-1), *_upwinding(b, diagonal(nu)).unbind(-1), *diagonal(nu).unbind(-1)]
    terms += [nu[..., i, j] for i, j in pairs if mixed] + [potential - floors]
    offsets, table = _stencils(d, mixed)
    weights = table.to(b) @ torch.stack(torch.broadcast_tensors(*terms), -2)
    stencils = [mesh.connect(one, mesh.neighbours(offsets)) for one in weights.unbind()]
    rates = torch.stack([one.detach() for one, _ in stencils]).abs().sum(2).amax((1, 2))
    # Stable steps are not yet accurate where V is large, so there they shrink with the mesh too.
    rates = rates + (potential.detach() - floors).amax((1, 2)) * (mesh.points / 32)
    return [
        Generator(*own, *rest) for own, *rest in zip(stencils, floors, rates.tolist(), strict=True)
    ]


@dataclass(frozen=True)
class Generator:
    """The operator at one time, less the constant `floor` that is the least of V."""

    weights: Tensor  # (B, offsets, G)
    neighbours: Tensor
    floor: Tensor  # (B, 1)
    rate: float  # bounds every eigenvalue

    def apply(self, values: Tensor, adjoint: bool) -> Tensor:
        """The backward operator, or its adjoint, the forward one, on `(..., B, G)`."""
        if adjoint:
            flows = (self.weights * values[..., None, :]).flatten(-2)
            return flows.new_zeros(*flows.shape[:-1], values.shape[-1]).index_add_(
                -1, self.neighbours, flows
            )
        near = values.gather(-1, self.neighbours.expand(*values.shape[:-1], -1))
        return (self.weights * near.unflatten(-1, self.weights.shape[1:])).sum(-2)

    def step(self, values: Tensor, dt: float | Tensor, adjoint: bool) -> Tensor:
        """One fourth-order Runge-Kutta step, which is stable for `dt * rate <= 2.5`."""
        result = values
        for order in (4, 3, 2, 1):
            result = values + self.apply(result, adjoint) * (dt / order)
        return result

    def matrix(self, dt: float) -> Tensor:
        """The backward `step`, as `(B, G, G)`."""
        size, entries = self.weights.shape[-1], self.weights.mT * dt
        columns = self.neighbours.view(-1, size).T.expand_as(entries)
        operator = entries.new_zeros(len(entries), size, size).scatter_add(-1, columns, entries)
        result = torch.add(identity := eye(operator), operator, alpha=1 / 4)
        for order in (3, 2, 1):
            result = torch.baddbmm(identity, operator, result, alpha=1 / order)
        return result
