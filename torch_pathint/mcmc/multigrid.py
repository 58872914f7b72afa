"""Multigrid moves: short trajectories within ever coarser spaces of paths."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_pathint.mcmc.action import Action
from torch_pathint.mcmc.hmc import HMC, Trajectories
from torch_pathint.mcmc.kernel import Kernel, Move, State
from torch_pathint.mcmc.lattice import Lattice
from torch_pathint.mcmc.masses import Diagonal, Normal


@dataclass(frozen=True)
class Multigrid(Kernel):
    """One pass over grids whose nodes are 1, 4, 16, ... steps apart.

    On each, all coarse values move at once by a short trajectory, and are interpolated onto the
    path. A lattice is coarsened too, by half each time, as diffusion would have it.
    """

    def bind(self, action: Action, stream: torch.Generator, compile: bool) -> Move:
        action.require_density("`Multigrid`")
        return _Levels(HMC("diagonal", steps=4), action, stream, compile)


class _Coarse:
    """C = P P^T, where P is linear interpolation in time, and constant on blocks of a lattice."""

    def __init__(self, action: Action, variance: Tensor, level: int, offset: int) -> None:
        width, device, lattice = 4**level, variance.device, Lattice.of(action)
        places = torch.arange(action.nodes, device=device)
        # Where the start is fixed, a coarse node must lie on it.
        held = not action.free[0].all()
        places = places + (0 if held else offset % width)
        self.left, self.share = (
            places // width,
            (places % width / width).to(variance).view_as(action.dt),
        )
        self.blocks = torch.arange(action.model.dim, device=device)
        if lattice is not None:
            cells = torch.unravel_index(lattice.sites, lattice.shape)
            self.blocks = 0 * self.blocks
            for cell, size in zip(cells, lattice.shape, strict=True):
                self.blocks = self.blocks * size + (cell + offset) % size // 2**level
        self.coarse = action.free.new_ones(int(self.left[-1]) + 2, *action.free.shape[1:])
        self.coarse[0] = action.free[0] if lattice is None else float(not held)
        self.scale = action.free * (variance * width / self.blocks.bincount().max()).sqrt()

    def _fine(self, coarse: Tensor) -> Tensor:
        coarse = coarse[..., self.blocks] * self.coarse
        return coarse[self.left].lerp(coarse[self.left + 1], self.share) * self.scale

    def times(self, force: Tensor) -> Tensor:
        force, coarse = force * self.scale, force.new_zeros(len(self.coarse), *force.shape[1:])
        coarse.index_add_(0, self.left, force * (1 - self.share))
        coarse.index_add_(0, self.left + 1, force * self.share)
        return self._fine(
            torch.zeros_like(coarse).index_add_(-1, self.blocks, coarse * self.coarse)
        )

    def draw(self, normal: Normal, like: Tensor) -> Tensor:
        return self._fine(normal(like[:1].expand(len(self.coarse), *like.shape[1:])))


class _Levels(Trajectories):
    def __call__(self, state: State, gain: float) -> State:
        x, variance = state.x, Diagonal(self.action, **self.memory["mass"]).variance.amax((0, 1))
        for level in range(1 + math.ceil(math.log(len(x) - 1, 4))):
            mass = _Coarse(self.action, variance, level, self.integer(4**level))
            x = self.transition(x, mass, str(level), gain).x
        return State(x)
