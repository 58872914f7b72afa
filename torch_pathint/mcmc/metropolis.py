"""Random-walk moves of single sites, and of blocks of time."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_pathint.mcmc.action import Action
from torch_pathint.mcmc.kernel import Kernel, Move, State, chance, pick
from torch_pathint.mcmc.lattice import Lattice

_TARGET = 0.45  # the best acceptance rate in one dimension


@dataclass(frozen=True)
class Metropolis(Kernel):
    """One sweep of local moves. Sites that share no term of the action move at once.

    On a lattice the cost is linear in the sites. Any other drift may couple all coordinates, so
    each takes a pass of its own.
    """

    def bind(self, action: Action, stream: torch.Generator, compile: bool) -> Move:
        action.require_density("`Metropolis`")
        lattice = Lattice.of(action)
        return _Local(action, stream) if lattice is None else _LatticeSweep(lattice, stream)


@dataclass(frozen=True)
class Unigrid(Kernel):
    """Moves by tent functions of time, of each width 2, 4, 8, ... up to the whole span.

    Tents of one width lie side by side, and are accepted one by one. Each points in a random
    direction, which on a lattice is a bump of random place and width.
    """

    def bind(self, action: Action, stream: torch.Generator, compile: bool) -> Move:
        action.require_density("`Unigrid`")
        return _Tents(action, stream)


class _Tents(Move):
    def __call__(self, state: State, gain: float) -> State:
        x, costs = state.x, self.costs(state.x)
        for level in range(1, 2 + math.ceil(math.log2(len(x)))):
            shift = self.integer(2**level)
            for offset in (shift, shift + 2 ** (level - 1)):
                x, costs = self.move(x, costs, 2**level, offset, None, gain)
        return State(x)

    def costs(self, x: Tensor) -> Tensor:
        self.memory["work"] += 1
        return self.action.step_costs(x) + self.action.node_costs(x)

    def fit(self, state: State) -> None:
        self.memory["scale"] = self.action.residuals(state.x)[1][1:].square().mean((0, 1)).sqrt()

    def directions(self, like: Tensor) -> Tensor:
        lattice = Lattice.of(self.action)
        if lattice is None:
            return self.normal(like)
        bump, first = self.normal(like[..., :1]), like[..., :1]
        sharpness = max(lattice.shape) ** (2 * self.uniform(first)) / 10
        for place, size in zip(
            torch.unravel_index(lattice.sites, lattice.shape), lattice.shape, strict=True
        ):
            phase = 2 * math.pi * (place / size - self.uniform(first))
            bump = bump * (sharpness * (phase.cos() - 1)).exp()
        return bump / bump.norm(dim=-1, keepdim=True) * self.normal(first)

    def move(
        self, x: Tensor, costs: Tensor, width: int, offset: int, axis: int | None, gain: float
    ) -> tuple[Tensor, Tensor]:
        """Try a tent on each block of `width` steps, along one axis or in any direction."""
        action, places = self.action, torch.arange(len(x), device=x.device) + offset
        block, name = (places + width - 1) // width, f"{width} {axis}"
        tent = (1 - (places % width * (2 / width) - 1).abs()).to(x).view_as(action.dt)
        change = x.new_zeros((len(x) + offset) // width + 2, *x.shape[1:])
        direction = self.directions(change) if axis is None else change
        if axis is not None:
            direction[..., axis] = self.normal(change[..., axis])
        size = self.step_size(name, x, width**0.5)[..., None] * self.memory["scale"]
        moved = x + (direction * size)[block] * (tent * action.free)
        proposed = self.costs(moved)
        change = change[..., 0].clone().zero_().index_add_(0, block, proposed - costs)
        action.check(moved, x, change)
        active = (tent * action.free).amax(-1)
        rate = (chance(change)[block] * active).sum(0) / active.sum(0)
        self.tune(name, rate.nan_to_num(_TARGET), _TARGET, gain)
        accepted = self.accepts(change)[block]
        if action.model.event is not None:
            accepted &= self.screen(x, pick(accepted, moved, x))
        return pick(accepted, moved, x), torch.where(accepted, proposed, costs)


class _Local(_Tents):
    def __call__(self, state: State, gain: float) -> State:
        x, costs = state.x, self.costs(state.x)
        for axis in range(x.shape[-1]):
            for parity in (0, 1):
                x, costs = self.move(x, costs, 2, parity, axis, gain)
        return State(x)


class _LatticeSweep(Move):
    """Each site's change of action is a + (its own steps' residuals).b + its neighbours' share.

    A site is tried once in a sweep, so a and b can be found for all sites beforehand.
    """

    def __init__(self, lattice: Lattice, stream: torch.Generator) -> None:
        super().__init__(lattice.action, stream)
        self.lattice = lattice

    def __call__(self, state: State, gain: float) -> State:
        action, lattice, x = self.action, self.lattice, state.x
        self.memory["work"] += 6
        into = lattice.weight.expand(*action.free.shape)
        out, dt = into.roll(-1, 0), action.dt.roll(-1, 0)
        spread = dt**2 * sum(b * b * lattice.at(out, r, -1) for r, b in lattice.couplings.items())
        size = self.step_size("site", x, 2.4)[..., None] * action.free
        delta = self.normal(x) * size * (into + out + spread + action.precision).rsqrt()
        carried = lattice.alone(x + delta) - lattice.alone(x)
        own = (delta.square() * (into + spread) + carried.square() * out) / 2
        own = own + action.site_costs(x + delta) - action.site_costs(x)
        action.check(x + delta, x, own)
        limit = -self.uniform(x).log() - own

        # Sites first and steps second make each gather a copy of whole rows.
        def rows(values: Tensor) -> Tensor:
            return values.movedim(-1, 0).contiguous()

        residual, weight = rows(action.residuals(x)[1]), rows(into)
        delta, carried, limit, dt = rows(delta), rows(carried), rows(limit), dt[..., 0]
        x, accepted = rows(x).clone(), torch.zeros_like(delta[0, 0])
        for parity in (0, 1):
            now = slice(parity, None, 2)
            after = torch.arange(parity + 1, action.nodes + 1, 2, device=x.device) % action.nodes
            ahead, ahead_weight = residual[:, after], weight[:, after]
            for sites in lattice.colours:
                step, push = delta[sites, now], carried[sites, now]
                change = step * (residual[sites, now] * weight[sites, now])
                change -= push * (ahead[sites] * ahead_weight[sites])
                readers = [
                    (lattice.at(lattice.sites, r, -1)[sites], b)
                    for r, b in lattice.couplings.items()
                ]
                for others, b in readers:
                    change -= step * (ahead[others] * (ahead_weight[others] * (b * dt[now])))
                taken = self._weighed(x, sites, now, step, change < limit[sites, now])
                step = torch.where(taken, step, 0)
                x[sites, now] += step
                residual[sites, now] += step
                ahead[sites] -= torch.where(taken, push, 0)
                for others, b in readers:
                    ahead[others] -= step * (b * dt[now])
                accepted += (step != 0).sum((0, 1))
            if not action.periodic and int(after[-1]) == 0:
                ahead[:, -1] = 0
            residual[:, after] = ahead
        self.tune("site", accepted / action.free.sum((0, -1)), _TARGET, gain)
        return State(x.movedim(0, -1).contiguous())

    def _weighed(self, x: Tensor, sites: Tensor, now: slice, step: Tensor, taken: Tensor) -> Tensor:
        """A second test, by whatever depends on a whole slice or path."""
        action, old = self.action, x.movedim(0, -1)
        if action.model.event is None and not action.has_slices:
            return taken

        def moved(taken: Tensor) -> Tensor:
            new = x.clone()
            new[sites, now] += torch.where(taken, step, 0)
            return new.movedim(0, -1)

        if (before := action.slice_costs(old)) is not None:
            change = action.slice_costs(new := moved(taken)) - before  # type: ignore[operator]
            action.check(new, old, change)
            taken = taken & self.accepts(change[now])
        if action.model.event is not None:
            taken = taken & self.screen(old, moved(taken))
        return taken
