"""log Z(t, x) at any times and states, from the backward equation alone."""

import math

import torch
from torch import Tensor

from torch_pathint.grid.mesh import Box, Mesh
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


class Values:
    """A mesh that stays as it is, unless a coarser or a narrower one disagrees at a query."""

    def __init__(self, box: Box, points: int, dt: float, tol: float, max_work: float) -> None:
        self.box = torch.tensor(box, dtype=torch.float64)
        self.points, self.dt, self.tol, self.max_work = points, dt, tol, max_work
        self._meshes: list[Backward] = []

    def __call__(self, model: Model, t: float, x: Tensor) -> tuple[Tensor, Tensor]:
        """log Z and its error. The error is relative for states far less likely than the best."""
        with torch.no_grad():
            if not (self._meshes and torch.equal(self._signature(model), self._seen)):
                self._adopt(self._build(model))
            while True:
                (_, deficit), *_ = found = [mesh(t, x) for mesh in self._meshes]
                own, coarse, narrow = (log_z for log_z, _ in found)
                slack = (deficit.nan_to_num(0) / 5).clamp(min=1) ** 3
                rough = ((own - coarse).abs() / (_RATIO**3 - 1) / slack).nan_to_num(math.inf)
                cut = ((coarse - narrow).abs() / slack).nan_to_num(math.inf)
                if not self._improve(model, x, rough.max() > self.tol, cut.max() > self.tol):
                    break
        if model.differentiable:
            return Backward(model, _sides(self.box), self.points, self.dt)(t, x)[0], rough + cut
        return self._meshes[0](t, x)[0] if x.requires_grad else own, rough + cut

    def _adopt(self, meshes: list[Backward]) -> None:
        self._meshes = meshes
        self._seen = self._signature(meshes[0].mesh.model)

    def _signature(self, model: Model) -> Tensor:
        """The model's functions on the coarser mesh, which show whether a parameter has changed."""
        sweeps, x = self._meshes[1].sweeps, self._meshes[1].mesh.x
        times = sweeps.clock[
            :: 1 + len(sweeps.clock) // 256 if model.timed else len(sweeps.clock), 0
        ]
        x = x.view(len(x), *[1] * len(model.batch), -1).expand(len(times), -1, *model.origin.shape)
        values = [term.along(times, x) for term in model.terms] + [model.diffusion(times[0], x[0])]
        return torch.cat([value.flatten() for value in values]).nan_to_num()

    def _build(self, model: Model) -> list[Backward]:
        """The mesh, a coarser one, and that one without its outer points."""
        fewer, dt = round(self.points / _RATIO), self.dt * (_RATIO if model.timed else 1)
        margin = max(2, fewer // 16)
        inner = self.box + self.box.diff() * margin / (fewer - 1) * torch.tensor([1, -1])
        return [
            Backward(model, _sides(self.box), self.points, self.dt),
            Backward(model, _sides(self.box), fewer, dt),
            Backward(model, _sides(inner), fewer - 2 * margin, dt),
        ]

    def _improve(self, model: Model, x: Tensor, rough: Tensor, cut: Tensor) -> bool:
        """Widen or refine, if that is called for and affordable."""
        before = self.box, self.points, self.dt
        states, width = x.reshape(-1, model.dim).double().cpu(), self.box.diff()[:, 0]
        low, high = self.box.unbind(1)
        wanted = states.amin(0) - width / 6, states.amax(0) + width / 6
        if cut and ((wanted[0] < low) | (wanted[1] > high)).any():
            self.box = torch.stack(
                [low.minimum(wanted[0] - width / 10), high.maximum(wanted[1] + width / 10)], 1
            )
        elif rough:
            self.points, self.dt = (
                round(self.points * _RATIO),
                self.dt / (_RATIO if model.timed else 1),
            )
        elif cut:
            self.box = self.box + width[:, None] * torch.tensor([-0.15, 0.15])
        else:
            return False
        self.points = round(self.points * float((self.box.diff()[:, 0] / width).max()))
        if self.points**model.dim <= 2**20:
            meshes = self._build(model)
            if meshes[0].sweeps.work() <= self.max_work:
                self._adopt(meshes)
                return True
        self.box, self.points, self.dt = before
        return False


def _sides(box: Tensor) -> Box:
    return tuple(map(tuple, box.tolist()))
