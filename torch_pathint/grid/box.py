"""The search for a box that holds the filter and the smoother, and little else."""

import torch
from torch import Tensor

from torch_pathint.errors import NonFiniteError
from torch_pathint.grid.mesh import Box
from torch_pathint.grid.passage import mesh_for
from torch_pathint.grid.series import sweeps_for
from torch_pathint.grid.sweeps import Sweeps
from torch_pathint.model.model import Model
from torch_pathint.numerics.matrices import diagonal

_FILTER_WEIGHT = 1e-2  # the filter's tails matter less than the smoother's, which decide log Z


def _within_bounds(model: Model, low: Tensor, high: Tensor) -> Box:
    if model.bounds is not None:
        floor, ceiling = (
            edge.expand_as(model.origin).reshape(-1, model.dim) for edge in model.bounds
        )
        low, high = low.maximum(floor.amin(0)), high.minimum(ceiling.amax(0))
    return tuple(zip(low.tolist(), high.tolist(), strict=True))


def first_box(model: Model, dt: float) -> Box:
    """A small box about the start, since growing one is cheaper than stiffness at far edges."""
    x, t = (
        model.origin.double()[None],
        model.origin.new_tensor(model.t_span[0], dtype=torch.float64),
    )
    nu = diagonal(model.diffusion.covariance(model.diffusion(t, x)))
    reach = 5 * (diagonal(model.start.cov) + 4 * dt * nu).sqrt()
    reach = torch.where(reach > 0, reach, 0.1 * reach.amax() + 0.01 * x.abs() + 1e-3)
    if (seen := model.likelihood) is not None and seen.exact:  # it must hold these from the first
        x = torch.cat([x, torch.where(seen.seen, seen.values, x)[:, 0]])
        reach = reach.maximum(0.15 * (x.max() - x.min()))
    low, high = ((x + sign * reach).reshape(-1, model.dim) for sign in (-1, 1))
    return _within_bounds(model, low.amin(0), high.amax(0))


def _profiles(sweeps: Sweeps) -> Tensor:
    """The most mass that any time and batch member puts on each slice, `(d, points)`."""
    mesh, found = sweeps.mesh, []
    for masses, weight in ((sweeps.past * sweeps.future, 1), (sweeps.past, _FILTER_WEIGHT)):
        masses = masses.abs().flatten(0, 1)
        masses = mesh.merged((weight * masses / masses.sum(-1, keepdim=True)).nan_to_num(1))
        slices = (
            masses.movedim(i + 1, 1).reshape(len(masses), mesh.points, -1)
            for i in range(len(mesh.shape))
        )
        found.append(torch.stack([part.sum(-1).amax(0) for part in slices]))
    return torch.maximum(*found)


def edge_mass(sweeps: Sweeps) -> Tensor:
    """The mass in the outer twentieth of each side, `(d, 2)`; none where `bounds` closes a side."""
    mesh, profiles = sweeps.mesh, _profiles(sweeps)
    band = max(2, mesh.points // 20)
    masses = torch.stack([profiles[:, :band].sum(1), profiles[:, -band:].sum(1)], 1)
    box = masses.new_tensor(mesh.box)
    wider = _within_bounds(mesh.model, box[:, 0] - 1, box[:, 1] + 1)
    return masses * (box != masses.new_tensor(wider))


def better_box(sweeps: Sweeps, negligible: float, may_shrink: bool) -> Box | None:
    """A box grown where mass is at the edge, or else cut down to the mass; None if this will do."""
    mesh, spilling = sweeps.mesh, edge_mass(sweeps)
    low, high = spilling.new_tensor(mesh.box).unbind(1)
    if (spilling > negligible).any():
        growth = (
            (high - low)[:, None] * torch.where(spilling > 1e-2, 0.6, 0.2) * (spilling > negligible)
        )
        return _within_bounds(mesh.model, low - growth[:, 0], high + growth[:, 1])
    holds = (_profiles(sweeps) > negligible / mesh.points).int()
    first, last = holds.argmax(1), mesh.points - 1 - holds.flip(1).argmax(1)
    if not may_shrink or ((last - first) > 0.6 * mesh.points).all():
        return None
    margin = 0.1 * (last - first) + 2
    inner = low + (first - margin) * mesh.spacing, low + (last + margin) * mesh.spacing
    return _within_bounds(mesh.model, low.maximum(inner[0]), high.minimum(inner[1]))


def distant_mass(sweeps: Sweeps, tol: float, max_work: float) -> Box | None:
    """A box three times as wide, if it finds weight that nothing near the edges hinted at."""
    mesh = sweeps.mesh
    low, high = mesh.x[0], mesh.x[-1]
    box = _within_bounds(mesh.model, 2 * low - high, 2 * high - low)
    try:
        wider = mesh_for(mesh.model, box, 3 * mesh.points)
        wide = sweeps_for(wider, sweeps.grid, sweeps.times, sweeps.euler)
        if wide.work() > max_work / 8:
            return None
        wide.run(False, blur=1.5)
    except NonFiniteError:  # the functions need not be defined so far out
        return None
    outside = (wider.axes[0] < low) | (wider.axes[0] > high)
    return box if _profiles(wide)[0, outside].sum() > max(tol, 1e-3) else None
