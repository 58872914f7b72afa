"""The structure of a lattice's action, which lets kernels work site by site."""

import functools
import itertools
from collections import defaultdict

import torch
from torch import Tensor

from torch_pathint.mcmc.action import Action
from torch_pathint.nn.drifts import LatticeDrift

Offset = tuple[int, ...]


class Lattice:
    """A drift g(phi_i) + A_ii phi_i + sum_r B_r phi_{i + r}, with independent additive noise.

    Offsets r are taken around the torus, so that those of a small lattice merge.
    """

    def __init__(self, action: Action, drift: LatticeDrift) -> None:
        assert action.whiten is not None
        self.action, self.drift, self.shape = action, drift, drift.shape
        self.weight, self.origin = action.whiten.square(), (0,) * len(drift.shape)
        self.couplings: dict[Offset, float] = defaultdict(float)
        for index, shift in drift.reach:
            self.couplings[self.between(shift, self.origin)] += float(drift.stencil[index])
        self.own = self.couplings.pop(self.origin, 0.0)

    @classmethod
    def of(cls, action: Action) -> "Lattice | None":
        drift = action.model.problem.drift
        suits = isinstance(drift, LatticeDrift) and action.whiten is not None
        return cls(action, drift) if suits else None  # type: ignore[arg-type]

    def between(self, first: Offset, second: Offset) -> Offset:
        return tuple((b - a) % size for a, b, size in zip(first, second, self.shape, strict=True))

    def at(self, values: Tensor, offset: Offset, sign: int = 1) -> Tensor:
        """values[i + sign * offset] at each site i."""
        axes = [axis - len(offset) for axis, step in enumerate(offset) if step]
        if not axes:
            return values
        rolled = values.unflatten(-1, self.shape).roll([-sign * offset[a] for a in axes], axes)
        return rolled.flatten(-len(offset))

    def alone(self, x: Tensor) -> Tensor:
        """Where each site would go in the step after it, without neighbours or noise."""
        force = self.drift.local_force(x.unflatten(-1, self.shape)) + x.new_zeros(self.shape)
        return x + self.action.dt.roll(-1, 0) * (force.flatten(-len(self.shape)) + self.own * x)

    @functools.cached_property
    def sites(self) -> Tensor:
        return torch.arange(self.action.model.dim, device=self.weight.device)

    @functools.cached_property
    def colours(self) -> list[Tensor]:
        """Sets of sites, no two of which enter the same residual. They are found greedily."""
        reach = [self.origin, *self.couplings]
        clashes = {self.between(a, b) for a, b in itertools.permutations(reach, 2)}
        rivals = [self.at(self.sites, offset).tolist() for offset in clashes]
        colours = [-1] * len(self.sites)
        for site in range(len(colours)):
            taken = {colours[row[site]] for row in rivals}
            colours[site] = next(k for k in itertools.count() if k not in taken)
        found = self.sites.new_tensor(colours)
        return [self.sites[found == k] for k in range(max(colours) + 1)]
