"""log Z(t, x) at any times and states, from the backward equation alone."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_pathint.grid.mesh import Box, Mesh
from torch_pathint.grid.method import limits
from torch_pathint.grid.sweeps import Sweeps
from torch_pathint.model.model import Model

_RATIO = 1.5
_KEPT = 64  # about how many nodes keep their solution


class Backward:
    """One mesh's solution, carried back only as far as has been asked for."""

    def __init__(self, model: Model, box: Box, points: int, dt: float) -> None:
        self.mesh, grid = Mesh(model, box, points), model.schedule.grid(dt)
        self.sweeps = Sweeps(self.mesh, grid, grid.times[:1], False)
        self.stride = math.ceil(grid.steps / _KEPT)
        self.kept = {grid.steps: self.sweeps.final()}

    def __call__(self, t: float, x: Tensor) -> tuple[Tensor, Tensor]:
        """log Z from states `(n, *batch, d)`, NaN if unresolved; and its depth below the peak."""
        grid = self.sweeps.grid
        after = int(grid.nodes(torch.tensor(t, dtype=torch.float64))) + 1
        node = min(k for k in self.kept if k >= after)
        future = self.kept[node]
        while node > after:
            future, node = self.sweeps.pull(node, *future), node - 1
            if node % self.stride == 0:
                self.kept[node] = future
        values, log_scale = self.sweeps.pull(node, *future, float(grid.times[node]) - t)
        logs = torch.where(values > 1e-290, values.clamp(min=1e-290).log(), torch.nan)
        found = self.mesh.interpolate(logs, x)
        peak = values.detach().amax(-1).log()
        return (found + log_scale[:, 0]).view(x.shape[:-1]), (peak - found).detach().view(
            x.shape[:-1]
        )


class _Layout(NamedTuple):
    box: Tensor  # (d, 2)
    points: int
    dt: float

    def mesh(self, model: Model) -> Backward:
        return Backward(model, tuple(map(tuple, self.box.tolist())), self.points, self.dt)

    def scaled(self, model: Model, ratio: float) -> "_Layout":
        return _Layout(
            self.box, round(self.points * ratio), self.dt / (ratio if model.timed else 1)
        )

    def widened(self, box: Tensor) -> "_Layout":
        """With about the same spacing."""
        return _Layout(
            box, round(self.points * float((box.diff() / self.box.diff()).max())), self.dt
        )

    def meshes(self, model: Model) -> list[Backward]:
        """The mesh, a coarser one, and that one without its outer points."""
        box, points, dt = coarse = self.scaled(model, 1 / _RATIO)
        margin = max(2, points // 16)
        inner = box + box.diff() * margin / (points - 1) * torch.tensor([1, -1])
        return [
            each.mesh(model) for each in (self, coarse, _Layout(inner, points - 2 * margin, dt))
        ]


class Values:
    """A mesh that stays as it is, unless a coarser or a narrower one disagrees at a query."""

    def __init__(self, box: Box, points: int, dt: float, tol: float, max_work: float) -> None:
        self.layout = _Layout(torch.tensor(box, dtype=torch.float64), points, dt)
        self.tol, self.max_work = tol, max_work
        self._meshes: list[Backward] = []
        self._seen = torch.zeros(0)

    def __call__(self, model: Model, t: float, x: Tensor) -> tuple[Tensor, Tensor]:
        """log Z and its error. The error is relative for states far less likely than the best."""
        with torch.no_grad():
            if not (self._meshes and torch.equal(_signature(model, self._meshes[1]), self._seen)):
                self._adopt(model, self.layout)
            while True:
                (own, depth), (coarse, _), (narrow, _) = (mesh(t, x) for mesh in self._meshes)
                slack = (depth.nan_to_num(0) / 5).clamp(min=1) ** 3
                rough = ((own - coarse).abs() / (_RATIO**3 - 1) / slack).nan_to_num(math.inf)
                cut = ((coarse - narrow).abs() / slack).nan_to_num(math.inf)
                better = self._better(model, x, rough.max() > self.tol, cut.max() > self.tol)
                if better is None or not self._affordable(model, better):
                    break
                self._adopt(model, better)
        if model.differentiable:
            return model.guard(self.layout.mesh(model)(t, x)[0], limits(model, False)), rough + cut
        return self._meshes[0](t, x)[0] if x.requires_grad else own, rough + cut

    def _adopt(self, model: Model, layout: _Layout) -> None:
        meshes = layout.meshes(model)
        self.layout, self._meshes, self._seen = layout, meshes, _signature(model, meshes[1])

    def _affordable(self, model: Model, layout: _Layout) -> bool:
        return (
            layout.points**model.dim <= 2**20 and layout.mesh(model).sweeps.work() <= self.max_work
        )

    def _better(self, model: Model, x: Tensor, rough: Tensor, cut: Tensor) -> _Layout | None:
        box, states = self.layout.box, x.reshape(-1, model.dim).double().cpu()
        outward = box.diff() * torch.tensor([-1, 1])
        wanted = torch.stack([states.amin(0), states.amax(0)], 1) + outward / 6
        if cut and (short := (wanted - box) * outward > 0).any():
            return self.layout.widened(torch.where(short, wanted + outward / 10, box))
        if rough:
            return self.layout.scaled(model, _RATIO)
        return self.layout.widened(box + 0.15 * outward) if cut else None


def _signature(model: Model, solution: Backward) -> Tensor:
    """The model's functions on a mesh, which show whether a parameter has changed."""
    clock, x = solution.sweeps.clock, solution.mesh.x
    times = clock[:: 1 + len(clock) // 256 if model.timed else len(clock), 0]
    x = x.view(len(x), *[1] * len(model.batch), -1).expand(len(times), -1, *model.origin.shape)
    values = [term.along(times, x) for term in model.terms] + [model.diffusion(times[0], x[0])]
    return torch.cat([value.flatten() for value in values]).nan_to_num()
