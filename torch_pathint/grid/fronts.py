"""Where the step of a chain in one dimension jumps, between the points of a mesh."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_pathint.grid.mesh import Mesh
from torch_pathint.model.model import Model
from torch_pathint.numerics.crossings import crossing

_BISECTIONS = 14


def placed(model: Model, chain: bool) -> bool:
    """Whether a mesh can place the jumps of the dynamics: by `Fronts`, or by means over cells."""
    if chain:
        return model.dim == 1 and all(
            term.traits.located and term.traits.signed for term in model.dynamics
        )
    noise = model.diffusion.term
    return not (noise and noise.discontinuous) and model.full_rank


class Fronts(NamedTuple):
    """For each of the G - 1 intervals: states `(B, G - 1, 1)` on both sides of any jump in it."""

    sides: tuple[Tensor, Tensor]
    offsets: Tensor  # of the jump from the interval's middle, in cells; zero if there is none

    def added(self, rows: Tensor, jumps: Tensor) -> Tensor:
        """Rows `(B, G, K)`, whose sum over the points then places their `jumps` to second order.

        A plain sum puts each jump in the middle of its interval. The strip from there to its true
        place is shared between the two points, by where the strip's own middle lies.
        """
        strip, pad = jumps * self.offsets, torch.nn.functional.pad
        first, second = (strip * (1 + sign * self.offsets) / 2 for sign in (-1, 1))
        return rows + pad(first, (0, 0, 0, 1)) + pad(second, (0, 0, 1, 0))


def fronts(mesh: Mesh, t: Tensor) -> Fronts | None:
    """Those of the drift and the diffusion at one time, if they have any."""
    model = mesh.model
    terms = [term for term in model.dynamics if term.discontinuous]

    def gaps(x: Tensor) -> Tensor:
        own = x.transpose(0, 1).reshape(-1, *model.origin.shape)
        found = torch.cat([term.gaps(t, own) for term in terms], -1)
        return found.flatten(1, -2).transpose(0, 1) if model.batch else found[None]

    if not terms or not placed(model, True):
        return None
    points = mesh.x.expand(model.batch.numel(), -1, -1)
    with torch.no_grad():
        if not (values := gaps(points)).shape[-1]:
            return None
        crossed, own = crossing(values[:, :-1], values[:, 1:])
        low, high, side = points[:, :-1], points[:, 1:], values[:, :-1].gather(-1, own).sign()
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            before = gaps(middle).gather(-1, own).sign() == side
            low, high = torch.where(before, middle, low), torch.where(before, high, middle)
    at_low, at_high = (torch.where(crossed, gaps(x).gather(-1, own), 0) for x in (low, high))
    fall = torch.where(crossed, at_low - at_high, 1).detach()
    place = low + (high - low) * at_low / fall
    offsets = (place - (points[:, :-1] + points[:, 1:]) / 2) / mesh.spacing
    return Fronts((low, high), torch.where(crossed, offsets, 0))
