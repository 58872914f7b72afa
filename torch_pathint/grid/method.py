"""`Grid`: the filter and smoother equations, solved on a mesh that finds its own size."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch_pathint.errors import UnsupportedProblemError
from torch_pathint.grid.box import better_box, distant_mass, edge_mass, first_box
from torch_pathint.grid.densities import Filter, Smoother, field
from torch_pathint.grid.fronts import placed
from torch_pathint.grid.mesh import Box
from torch_pathint.grid.passage import mesh_for
from torch_pathint.grid.series import sweeps_for
from torch_pathint.grid.sweeps import Sweeps
from torch_pathint.grid.weights import pointlike
from torch_pathint.model.model import Model
from torch_pathint.model.refusals import Refusal
from torch_pathint.model.term import invented_states, tangled_thresholds
from torch_pathint.numerics.arrays import as_finite, count, positive
from torch_pathint.numerics.timegrid import TimeGrid
from torch_pathint.posterior import Method, Posterior, Settings

FIRST_POINTS = {1: 64, 2: 28, 3: 18}
_RATIO = 1.5  # of the points on successive meshes
_BOX_CHANGES = 40
_SHRINKS = 6
_LEAST_OVERLAP = 1e-40  # of past and future, each scaled to a peak of 1


@dataclass(frozen=True, repr=False)
class Grid(Method):
    """The forward and backward Kolmogorov equations by finite differences, for d <= 3.

    The result has `field`, with the densities and log Z(t, x) on the mesh.

    Args:
        points: along each axis. None grows them until `log_z_error <= tol`.
        box: a `(low, high)` for each axis. None finds one with no mass at its edges.
        max_work: about the most multiplications to spend, for each 1,000 observations.

    >>> from torch_pathint import solve, systems
    >>> round(float(solve(systems.harmonic(), Grid(), tol=1e-4).log_z), 4)
    -3.6441
    """

    points: int | None = None
    box: Box | None = None
    max_work: float = 1e11

    def __post_init__(self) -> None:
        positive("max_work", self.max_work)
        if self.points is not None:
            object.__setattr__(self, "points", count("points", self.points, least=16))
        if self.box is not None:
            box = torch.atleast_2d(as_finite("box", self.box))
            if box.shape[1:] != (2,) or (box[:, 0] >= box[:, 1]).any():
                raise ValueError(
                    "`box` must hold a pair (low, high) for each axis, with low < high"
                )
            object.__setattr__(self, "box", tuple(map(tuple, box.tolist())))

    def run(self, model: Model, settings: Settings) -> Posterior:
        self._check(model, settings)
        model.limits = limits(model, _is_chain(model, settings))
        with torch.no_grad(), invented_states("`Grid`"):
            sweeps, dt, error, settled = self._refine(model, settings)
        if model.differentiable:
            mesh = mesh_for(model, sweeps.mesh.box, sweeps.mesh.points)
            sweeps = sweeps_for(mesh, sweeps.grid, sweeps.times, sweeps.euler).run(
                settings.progress
            )
        mesh, times = sweeps.mesh, model.schedule.outputs
        if times is None:
            times = sweeps.times[
                torch.isin(sweeps.times, _base(model, dt, sweeps.euler).plot_times(127))
            ]
        picks = torch.searchsorted(sweeps.times, times.contiguous())
        smoothed, filtered = Smoother(sweeps, picks), Filter(sweeps, picks)
        spilled = float(edge_mass(sweeps).detach().max())
        error = (error + spilled).nan_to_num(math.inf, math.inf).expand(model.batch.numel())
        reliable = (error < 0.3) & (spilled <= settings.tol) & (settled or self.points is not None)
        trouble = None
        if spilled > settings.tol:
            trouble = f"A mass of {spilled:.2g} is at the edge of `box` = {mesh.box}; widen it"
        elif not reliable.all():
            trouble = (
                f"{mesh.points} points do not resolve the problem: the error is about "
                f"{error.max():.2g}. Raise `points` or `max_work`, or use `Particles()`"
            )
        return Posterior(
            sweeps.log_z.expand_as(error).reshape(model.batch),
            error.reshape(model.batch),
            reliable.reshape(model.batch),
            times,
            replace(self, points=mesh.points, box=mesh.box),
            dt,
            smoothed=smoothed,
            filtered=filtered,
            make_field=lambda: field(smoothed, filtered, sweeps, picks),
            diagnostics={
                "edge_mass": spilled,
                "steps": sweeps.grid.steps,
                "interpolated": sweeps.weights.interpolates,
            },
            trouble=trouble,
        )

    def log_z(self, model: Model, settings: Settings) -> Tensor:
        assert self.box and self.points and settings.dt
        euler = _is_chain(model, settings)
        grid = model.schedule.grid(settings.dt if euler or model.timed else model.span)
        sweeps = sweeps_for(mesh_for(model, self.box, self.points), grid, grid.times[:1], euler)
        with invented_states("`Grid`"):
            log_z = sweeps.backward(False).log_z.expand(model.batch.numel()).reshape(model.batch)
        return model.guard(log_z, limits(model, euler))

    def _check(self, model: Model, settings: Settings) -> None:
        if model.dim not in FIRST_POINTS:
            raise UnsupportedProblemError(
                f"`Grid` stops at 3 dimensions: in {model.dim}, a mesh of 64 points a side would "
                f"have about 10^{model.dim * math.log10(64):.0f}. Use `Particles()`"
            )
        if self.box is not None and len(self.box) != model.dim:
            raise ValueError(f"`box` has {len(self.box)} sides, but the state has {model.dim}")
        if self.box is not None:
            low, high = model.origin.new_tensor(self.box).unbind(1)
            if ((model.origin < low) | (model.origin > high)).any() and not model.start.cov.any():
                raise ValueError(f"`start` lies outside `box` = {self.box}; widen it")
        if settings.scheme == "heun":
            raise UnsupportedProblemError("`Grid` has a rule of its own; leave out `scheme`")
        model.require_steady("`Grid`")
        if _is_chain(model, settings) and any(term.slivers for term in model.moving):
            raise UnsupportedProblemError(
                "`Grid` has a switch time's gradient in continuous time alone; leave out `scheme`"
            )
        if model.pinned and not _can_pin(model, self.box):
            model.require_density("In this problem, `Grid`")
        if model.reach is not None and (
            model.reach.rough or not model.full_rank or _is_chain(model, settings)
        ):
            raise UnsupportedProblemError(
                "To follow a `Reach` event, `Grid` needs continuous time, a smooth `g` and noise "
                "on every coordinate. Use `Particles()`"
            )
        if model.potential is not None and model.potential.jump:
            raise UnsupportedProblemError(
                "`Grid` cannot place the wall or jump in `potential`. Use `Particles()`"
            )
        if not model.start.dense:
            raise UnsupportedProblemError(
                "`Grid` needs a `start` with a density. Use `Particles()`"
            )

    def _refine(self, model: Model, settings: Settings) -> tuple[Sweeps, float, Tensor, bool]:
        """The finest solution, its step and error, and whether it met the tolerance.

        The error comes from the last three meshes, so given `points` are preceded by two coarser.
        """
        euler = _is_chain(model, settings)
        first_dt = dt = settings.dt or min(_plot_step(model), model.schedule.first_step(64))
        size = FIRST_POINTS[model.dim] if self.points is None else self.points / _RATIO**2
        box, negligible = self.box or first_box(model, first_dt), min(1e-5, settings.tol / 100)
        blocks = max(1, len(model.schedule.observed) / 1000)
        work, glance, good = 0.0, model.dim == 1, False
        levels: list[tuple[Tensor, Tensor]] = []
        last, changes, error = None, 0, model.origin.new_full((1,), math.inf, dtype=torch.float64)
        while True:
            base = _base(model, dt, euler)
            knots = torch.cat([base.times, model.schedule.within_pulses(dt)])
            grid = TimeGrid.build(knots, base.times[base.observed], dt)
            sweeps = sweeps_for(mesh_for(model, box, round(size)), grid, base.times.unique(), euler)
            if (work := work + sweeps.work() / blocks) > self.max_work:
                if len(levels) < 2 or last is None or self.points is not None:
                    raise UnsupportedProblemError(
                        f"A mesh of {round(size)}^{model.dim} points would take {work:.1g} "
                        f"operations, above `max_work` = {self.max_work:g}. Use `Particles()`"
                    )
                # No other method takes exact observations, so there log Z alone must settle.
                return *last, error, good or (model.pinned and bool((error <= settings.tol).all()))
            searching = self.box is None and not levels
            sweeps.run(settings.progress, blur=1.5 if searching else 0)
            if not sweeps.overlap > _LEAST_OVERLAP and (not searching or changes >= _SHRINKS):
                raise UnsupportedProblemError(
                    "The weight lies too far out in the tails for `Grid`. Use `Particles()`"
                )
            if self.box is None and changes < _BOX_CHANGES:
                limit = negligible if searching else 100 * negligible
                if moved := better_box(sweeps, limit, searching and changes < 2 * _SHRINKS):
                    box, levels, changes, good = moved, [], changes + 1, False
                    continue
            if searching and glance:
                glance = False
                if wider := distant_mass(sweeps, settings.tol, blocks * (self.max_work - work)):
                    box, size = wider, size * _RATIO**2
                    continue
            if searching:
                sweeps.run(settings.progress)
            law = Smoother(sweeps, torch.arange(len(sweeps.times)))
            levels.append((sweeps.log_z, torch.stack([law.mean, law.std]).double()))
            last = sweeps, dt
            if len(levels) >= 3:
                error = _error([log_z for log_z, _ in levels[-3:]], model)
                if self.points is not None:
                    return *last, error, True
                good = bool((error <= settings.tol).all())
                if good and not settings.paths:
                    return *last, error, True
                good = good and _moments_agree(levels, settings.tol)
                if good and not sweeps.weights.wants_points:  # for draws and densities
                    return *last, error, True
            size *= _RATIO
            dt = dt / _RATIO if model.timed and settings.dt is None else dt


def limits(model: Model, chain: bool) -> list[Refusal]:
    """The derivatives that a mesh cannot give."""
    found = []
    for term in model.functions if torch.is_grad_enabled() else ():
        traits, name, recorded = term.traits, f"`{term.name}`", term is model.record
        if traits.thresholds and (term.discontinuous or not traits.located):
            followed = term not in model.dynamics or placed(model, chain)
            if not (followed and traits.located):
                reason = f"a mesh cannot follow the place of a jump in {name}. Use `Particles()`"
                found.append(Refusal(traits.thresholds, reason, 1, recorded))
        found += tangled_thresholds([term]) if term.traits.thresholds and term.rough else []
        found.append(Refusal(traits.corners, f"it moves a kink or a jump in {name}", 2, recorded))
    return found


def _can_pin(model: Model, box: Box | None) -> bool:
    """Whether exact observations can be points of the transition density."""
    if model.likelihood is None or not pointlike(model):
        return False
    values = model.likelihood.values[model.likelihood.seen]
    return box is None or bool(box[0][0] < values.min() and values.max() < box[0][1])


def _is_chain(model: Model, settings: Settings) -> bool:
    return model.period is not None or (settings.scheme == "euler" and settings.dt is not None)


def _plot_step(model: Model) -> float:
    """A step that gives enough times for a plot, and a look between distant observations."""
    return min(model.span / 64, float(model.schedule.grid(model.span).lengths.max()) / 2)


def _base(model: Model, dt: float, euler: bool) -> TimeGrid:
    """The nodes at which solutions are kept."""
    return model.schedule.grid(dt if euler else max(dt, _plot_step(model)))


def _error(values: list[Tensor], model: Model) -> Tensor:
    """The rest of a geometric series, at the ratio observed but no better than third order.

    Where a jump falls within its cell changes from mesh to mesh, and so does the number of
    steps in a pulse. Then there is no series.
    The boundary of a `Reach` is placed to second order, with an error that is just as uneven.
    """
    before, change = torch.stack(torch.broadcast_tensors(*values)).diff(dim=0).abs()
    if model.weight_jumps or model.dynamics_jump or len(model.schedule.pulses):
        return before + change + 1e-9
    if model.reach is not None:
        return torch.maximum(change, before / _RATIO**2) + 1e-9
    ratio = (before / change).nan_to_num(1).clamp(_RATIO, _RATIO**3)
    return torch.maximum(change, before / _RATIO**6) / (ratio - 1) + 1e-9


def _moments_agree(levels: list[tuple[Tensor, Tensor]], tol: float) -> bool:
    """Whether the last mesh changed the smoother by little, in units of its spread."""
    (old_mean, old_std), (mean, std) = levels[-2][1], levels[-1][1]
    scale = std + 0.1 * std.amax(0) + 1e-3 * mean.abs().amax(0) + 1e-12
    change = torch.maximum((mean - old_mean).abs(), (std**2 - old_std**2).abs() / (2 * scale))
    return bool((change <= max(tol, 1e-3) * scale).all())
