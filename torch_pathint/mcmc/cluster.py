"""Swendsen and Wang's cluster update, on the Ising model that the signs of a path form."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_pathint.mcmc.action import Action
from torch_pathint.mcmc.kernel import Kernel, Move, State, pick
from torch_pathint.mcmc.lattice import Lattice, Offset
from torch_pathint.numerics.labelling import components

_WALL = 1e30


class Ising(NamedTuple):
    """-action = sum J s s' + sum h s + const, where s = -1 flips a site of the present path.

    Each entry of `bonds` is J for every site, and the flat index of that site's partner.
    """

    bonds: Iterator[tuple[Tensor, Tensor]]
    field: Tensor


@dataclass(frozen=True)
class Cluster(Kernel):
    """Flips the signs of space-time clusters (Brower and Tamayo). It needs a partner kernel.

    On a lattice each site is a spin. For any other problem the whole state at one time is.

    Args:
        adaptive: if warm-up finds that few signs change, run in as few as one sweep in ten.
    """

    adaptive: bool = False

    def bind(self, action: Action, stream: torch.Generator, compile: bool) -> Move:
        action.require_density("`Cluster`")
        return (_RareFlips if self.adaptive else _Flips)(action, stream)


def _numbered(like: Tensor) -> Tensor:
    return torch.arange(like.numel(), device=like.device).view(like.shape)


def lattice_ising(lattice: Lattice, x: Tensor) -> Ising:
    """Expand the square of each residual x' - alone(x) - dt B x. It leaves out `slice_costs`."""
    action, places = lattice.action, _numbered(x)
    weight, dt, after = lattice.weight.roll(-1, 0), action.dt.roll(-1, 0), x.roll(-1, 0)
    plus, minus = lattice.alone(x), lattice.alone(-x)
    odd, even = (plus - minus) / 2, (plus + minus) / 2 * weight
    terms = {lattice.origin: odd} | {
        r: dt * b * lattice.at(x, r) for r, b in lattice.couplings.items()
    }

    def bonds() -> Iterator[tuple[Tensor, Tensor]]:
        later = places.roll(-1, 0)
        for offset, term in terms.items():
            yield lattice.at(term * after * weight, offset, -1), lattice.at(later, offset, -1)
        pairs: dict[Offset, list[tuple[Offset, Offset]]] = defaultdict(list)
        for a, b in itertools.combinations(terms, 2):
            a, b = (a, b) if lattice.between(a, b) <= lattice.between(b, a) else (b, a)
            pairs[lattice.between(a, b)].append((a, b))
        for offset, both in pairs.items():
            coupling = sum(lattice.at(terms[a] * terms[b] * weight, a, -1) for a, b in both)
            yield -coupling, lattice.at(places, offset)  # type: ignore[misc]

    field = action.precision * action.centre * x
    if even.any():
        field = field + (even * after).roll(1, 0)
        field = field - sum(lattice.at(even * term, r, -1) for r, term in terms.items())
    return Ising(bonds(), field)


def chain_ising(action: Action, x: Tensor) -> Ising:
    """One spin for each node. A step's cost at its four pairs of signs gives J and h exactly."""
    alternate = (1 - 2 * (torch.arange(len(x), device=x.device) % 2)).to(x).view_as(action.dt)
    same, both, first, second = (
        action.step_costs(x * sign).double().nan_to_num(_WALL, _WALL)
        for sign in (1, -1, alternate, -alternate)
    )
    early, late = (
        torch.where(alternate[..., 0] > 0, *pair) for pair in ((first, second), (second, first))
    )
    own = (action.node_costs(-x) - action.node_costs(x)).nan_to_num(_WALL, _WALL) / 2
    field = own + (both - same + late - early) / 4 + (both - same + early - late).roll(-1, 0) / 4
    coupling = (early + late - same - both)[..., None] / 4
    return Ising(iter([(coupling, _numbered(coupling).roll(1, 0))]), field[..., None])


class _Flips(Move):
    def __call__(self, state: State, gain: float) -> State:
        action, x, lattice = self.action, state.x, Lattice.of(self.action)
        self.memory["work"] += 8
        bonds, field = chain_ising(action, x) if lattice is None else lattice_ising(lattice, x)
        edges = []
        for coupling, partner in bonds:
            bonded = (self.uniform(coupling) > (-2 * coupling).exp()).flatten().nonzero()[:, 0]
            edges.append((bonded, partner.flatten().index_select(0, bonded)))
        labels = components(field.numel(), *map(torch.cat, zip(*edges, strict=True)))

        held = (action.free == 0) & (action.fixed != 0)
        field = (
            field.double().masked_fill(held if lattice else held.any(-1, True), torch.inf).flatten()
        )
        flips = (
            self.uniform(field)
            < (-2 * torch.zeros_like(field).index_add_(0, labels, field)).sigmoid()
        )
        labels = labels.view(*x.shape[:-1], -1)
        moved = torch.where(flips[labels], -x, x)
        extra: Tensor | float = 0.0
        if lattice is not None and (before := action.slice_costs(x)) is not None:
            extra = (action.slice_costs(moved) - before).sum(0)  # type: ignore[operator]
        moved = pick(self.screen(x, moved, extra), moved, x)
        self.count(accepted=(moved != x).double().mean(), tried=1)
        if not gain:
            self._measure(labels)
        return State(moved)

    def _measure(self, labels: Tensor) -> None:
        """Count the clusters by size and lifetime. A label lies at its cluster's first node."""
        flat, row = labels.flatten(), labels[0].numel()
        sizes, nodes = flat.bincount(minlength=len(flat)), _numbered(flat) // row
        last = torch.zeros_like(flat).scatter_reduce_(0, flat, nodes, "amax")
        roots = sizes.nonzero()[:, 0]
        self.count(
            cluster_sizes=sizes[roots].bincount(minlength=len(labels) * labels.shape[-1] + 1),
            cluster_lifetimes=(last[roots] - nodes[roots] + 1).bincount(minlength=len(labels) + 1),
        )
        self.memory["clusters"] = labels

    def report(self) -> dict[str, Any]:
        found = self.memory["counts"] | self.memory
        return super().report() | {
            name: found[name] for name in found if name.startswith("cluster")
        }


class _RareFlips(_Flips):
    def fit(self, state: State) -> None:
        self.freeze()

    def freeze(self) -> None:
        flipped = self.report()["acceptance"] if "counts" in self.memory else 1.0
        self.memory["period"], self.memory["calls"] = max(1, round(0.1 / max(flipped, 0.01))), 0
        super().freeze()

    def __call__(self, state: State, gain: float) -> State:
        calls = self.memory.get("calls", 0)
        self.memory["calls"] = calls + 1
        return state if calls % self.memory.get("period", 1) else super().__call__(state, gain)
