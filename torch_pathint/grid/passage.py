"""The mesh for a `Reach` event: one copy for paths yet to reach the set, and one for the rest."""

import torch
from torch import Tensor

from torch_pathint.grid.mesh import Box, Mesh
from torch_pathint.model.model import Model, check_finite


class PassageMesh(Mesh):
    """Paths cross from the first layer to the second at the set's boundary.

    Let u and v be the weight to come on the two layers. Their difference vanishes on the boundary
    as g does, so a stencil at point i that reaches a point j in the set reads
    u_j = v_j + (u_i - v_i) g_j / g_i. That places the boundary between points, to second order.
    """

    def __init__(self, model: Model, box: Box, points: int) -> None:
        super().__init__(model, box, points)
        reach = model.reach
        assert reach is not None
        t = self.x.new_tensor(model.t_span[0])
        self.g = self.evaluate(lambda x: reach(t, x))
        check_finite("event", self.g, float(t), self.x.expand(len(self.g), -1, -1))
        slopes = torch.gradient(self.g.unflatten(1, self.shape), dim=list(range(1, 1 + model.dim)))
        cells = -self.g / torch.stack(slopes).abs().amax(0).flatten(1).clamp(min=1e-100)
        self.waiting = cells > 0.5  # a nearer point counts as in the set, which bounds g_j / g_i
        # Euler and Maclaurin's correction to a sum over points that stop short of the boundary.
        nearest = cells.clamp(0.5, 1.5)
        correction = (1 - nearest - 1 / (6 * nearest)) / 2 * (self.waiting & (cells <= 1.5))
        self.counted = torch.cat([correction, torch.ones_like(correction)], 1)
        self.x, self.size = self.x.repeat(2, 1), 2 * self.size

    def connect(self, weights: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
        own = torch.arange(self.size // 2, device=neighbours.device)
        near, weights = neighbours.view(-1, len(own)), weights[..., : len(own)]
        waits, arrives = self.waiting[:, None], ~self.waiting[:, near]
        first, leaving = weights * waits, weights * waits * arrives
        rises = self.g[:, near] - self.g[:, None]
        # The operator also vanishes on the boundary, which fixes how u - v bends with g.
        bend = (weights * rises).sum(1, True) / (weights * rises**2).sum(1, True).clamp(min=1e-100)
        ratios = self.g[:, near] / torch.where(waits, self.g[:, None], 1)
        ratios = ratios * (-bend * rises).clamp(-1, 1).exp()
        rate = -(leaving * ratios).sum(1, keepdim=True)
        first = torch.cat([first - leaving, leaving, -rate, rate], 1)
        second = torch.nn.functional.pad(weights, (0, 0, len(near), 2)).expand_as(first)
        targets = torch.cat([near, near + len(own), own[None], own[None] + len(own)])
        return torch.cat([first, second], -1), targets.repeat(1, 2).flatten()

    def start(self, blur: float = 0) -> Tensor:
        masses = super().start(blur)[:, : self.size // 2]
        return torch.cat([masses * self.waiting, masses * ~self.waiting], 1)

    def unreached(self, values: Tensor) -> Tensor:
        before, after = values.chunk(2, -1)
        return torch.where(self.waiting, before, after)


def mesh_for(model: Model, box: Box, points: int) -> Mesh:
    """The kind of mesh that the model needs."""
    return (Mesh if model.reach is None else PassageMesh)(model, box, points)
