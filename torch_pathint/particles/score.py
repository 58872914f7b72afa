"""Gradients through a jump in x, and through a discrete draw.

The pathwise gradient of a wall is zero. A change of parameters can instead be moved, by a change
of the noise variables, from the path into its density, where it appears as a score.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from torch_pathint.chain import OVERSHOOT, Chain
from torch_pathint.model.term import Term
from torch_pathint.numerics import crossings
from torch_pathint.numerics.derivatives import tangent
from torch_pathint.numerics.matrices import dot, mv, root
from torch_pathint.numerics.noise import derive_seed, generator
from torch_pathint.particles.limits import Discontinuities, Gaps, reached


class Score:
    """Steps whose values are those of `Chain.step`, and whose gradients cross jumps.

    Where the place of each jump is known, `crossings` follows the paths across. Otherwise states
    stop depending on the parameters wherever the weight may jump. Spreading that change of
    variables evenly over the time left keeps the variance finite as dt shrinks (the
    Bismut-Elworthy-Li formula).
    """

    def __init__(self, chain: Chain, jumps: Discontinuities, seed: int) -> None:
        self.chain, self.model, self.jumps, self.seed = chain, chain.model, jumps, seed
        model, grid, self.full_rank = chain.model, chain.grid, chain.model.full_rank
        walls = torch.cat([grid.times[grid.observed if jumps.seen else []], grid.times[-1:]])
        self.walls = walls[torch.searchsorted(walls, grid.times)]  # the next, from each node
        remaining = self.walls[1:] - grid.times[:-1]
        anywhere = jumps.rates or jumps.arrives
        self.shares = (grid.lengths / (grid.lengths if anywhere else remaining)).tolist()
        self.slivers = (grid.lengths < 1e-5 * model.span).tolist()
        moving = any(term.traits.thresholds for term in jumps.terms)
        plain = self.full_rank and not (anywhere or moving or jumps.at_start)
        self.holds = jumps.held or (plain and bool(jumps.terms))

    def start(self, x: Tensor) -> tuple[Tensor, Tensor | float]:
        """The first states, and their score."""
        start, now = self.model.start, self.walls[0] == self.model.t_span[0]
        if self.holds or not (start.random and start.dense and self.jumps.terms):
            return x, 0.0
        gaps = partial(_joined, self._next_rates(0) + (self._walls(0) if now else []))
        if start.law is not None:
            found = gaps(x)
            return x, crossings.flux(found, found.isfinite()) if found.shape[-1] else 0.0
        spread = (root(start.cov) if start.std is None else start.std.diag_embed()).to(x.dtype)
        xi = mv(torch.linalg.pinv(spread), x - start.mean).detach()
        mask = reached(self.model, self.chain.times[0, 0], gaps, spread.detach())
        if not mask.any():
            return x, 0.0
        shift, divergence = crossings.transport(
            lambda own: (gaps(x + mv(spread, own - xi)), mask), x, xi, 1, self._stream(-1)
        )
        return x + mv(spread.detach(), shift), divergence - dot(xi, shift)

    def step(self, k: int, state: Tensor, xi: Tensor, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Step k with the noise `xi`: the state, the integral of V, and the score.

        `z` is the variable that is standard normal under the measure that is meant.
        """
        chain, diffusion = self.chain, self.model.diffusion
        times, x = chain.times[k], chain.position(state)
        amplitude, score = chain.amplitude(times, x), torch.zeros_like(x[..., 0])
        move: Callable[[Tensor], Tensor] = partial(chain.move, times, x)
        if chain.euler:
            mean, score = self._mean(times, x)
            move = mean.add
        noise = diffusion.times(amplitude, xi)
        moved, extra = move(noise), torch.zeros_like(score)
        passing = self.slivers[k] and self.walls[k + 1] != chain.grid.times[k + 1]
        if self.holds and not passing:
            shift, stretch = self._held(k, moved, amplitude)
            moved, score = moved + diffusion.times(amplitude.detach(), shift), score + stretch
            score = score - dot(z, shift)
        elif (self.jumps.terms or self.jumps.arrives) and not passing:
            shift, divergence, unreached = self._transported(k, x, move, amplitude, xi)
            noise = noise + diffusion.times(amplitude.detach(), shift)
            moved, score = move(noise), score + divergence - dot(z, shift)
            if unreached:
                score = score + self._flux(k, moved)
                moved, extra = self._saltation(k, x, moved, noise)
        state, killed = chain.finish(times, state, moved, amplitude, noise)
        return state, extra if killed is None else killed + extra, score

    def _mean(self, times: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Euler's step without its noise, and the score of the drift's discrete draws."""
        drift, zero = self.model.drift, torch.zeros_like(x[..., 0])
        if drift is None or not (self.jumps.draws and drift.traits.whole):
            return self.chain.move(times, x, x.new_zeros(())), zero
        velocity, log_chance = drift.replay(times[0], x)
        return x + velocity.to(x.dtype) * times[2].to(x.dtype), tangent(log_chance)

    def _held(self, k: int, moved: Tensor, amplitude: Tensor) -> tuple[Tensor, Tensor]:
        """A change of the noise that undoes a share of the state's change; its divergence."""
        diffusion, share = self.model.diffusion, self.shares[k]
        undo, change = diffusion.undo(amplitude.detach()), tangent(amplitude)
        stretch = (
            (undo * change).sum(-1) if diffusion.diagonal else (undo.mT * change).sum((-2, -1))
        )
        return -share * diffusion.times(undo, tangent(moved)), -share * stretch

    def _transported(
        self, k: int, x: Tensor, move: Callable[[Tensor], Tensor], amplitude: Tensor, xi: Tensor
    ) -> tuple[Tensor, Tensor, bool]:
        """The change of the noise, its divergence, and whether some gap is out of its reach."""
        chain, model, (t, t_weight, dt) = self.chain, self.model, self.chain.times[k]
        there = self._rates(k) + self._next_rates(k + 1) + self._walls(k + 1)
        beyond: list[tuple[Gaps, Callable[[Tensor, Tensor], Tensor]]] = []
        if chain.overshoot and model.potential:
            beyond += [(partial(model.potential.gaps, t_weight), lambda y, w: y + OVERSHOOT * w)]
        if not chain.euler and model.drift in self.jumps.rates and model.drift:
            guess = x + model.drift(t, x) * dt.to(x.dtype)
            beyond += [(partial(model.drift.gaps, t), lambda y, w: guess + w)]
        mask = self._mask(k, there + [gaps for gaps, _ in beyond])

        def gaps(xi: Tensor) -> tuple[Tensor, Tensor]:
            moved = move(noise := model.diffusion.times(amplitude, xi))
            others = (gaps(place(moved, noise)) for gaps, place in beyond)
            return torch.cat([_joined(there, moved), *others], -1), mask

        if not mask.any():
            return torch.zeros_like(xi), xi.new_zeros(()), len(mask) > 0
        found = crossings.transport(gaps, x, xi, 1 / self.shares[k], self._stream(k))
        return *found, not (self.full_rank or mask.all())

    def _flux(self, k: int, moved: Tensor) -> Tensor | float:
        """The score of the unreached gaps whose jumps act all at once."""
        model, now = self.model, self.walls[k + 1] == self.chain.grid.times[k + 1]
        parts = self._walls(k + 1) if now else []
        if model.period is not None:
            parts += self._rates(k) + self._next_rates(k + 1)
        elif model.record in self.jumps.rates and model.record and self._is_output(k + 1):
            parts.append(partial(model.record.gaps, self.chain.grid.times[k + 1].to(model.device)))
        return crossings.flux(_joined(parts, moved), ~self._mask(k, parts)) if parts else 0.0

    def _is_output(self, node: int) -> bool:
        outputs = self.model.schedule.outputs
        return outputs is None or bool((outputs == self.chain.grid.times[node]).any())

    def _saltation(self, k: int, x: Tensor, moved: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The next x and more killing, for the unreached gaps of the drift and the potential."""
        model, (t, t_weight, dt) = self.model, self.chain.times[k].unbind()
        drift, potential, dt = model.drift, model.potential, dt.to(x.dtype)
        start, end, killed = x.detach(), (moved - noise).detach(), torch.zeros_like(x[..., 0])
        if model.period is not None:
            return moved, killed
        with torch.no_grad():
            onward = end if drift is None else end + drift(t, end) * dt

        # Euler reads the potential at the last node and not the first, and the drift the other way.
        edge = ((k + 1 == self.chain.grid.steps) - (k == 0)) / 2 * self.chain.euler

        def extra(term: Term, t: Tensor) -> Tensor:
            gaps = partial(term.gaps, t)
            with torch.no_grad():
                before, later, jump = gaps(start), gaps(onward), term(t, start) - term(t, end)
            delay = crossings.delay(before, gaps(moved), later, ~self._mask(k, [gaps]))
            jump = jump.nan_to_num(0, 0, 0) * dt
            jump = -(-jump).expm1() if term is potential else jump
            return jump * delay.view(delay.shape + (1,) * (jump.ndim - delay.ndim))

        if potential in self.jumps.rates and potential and potential.gaps(t_weight, end).shape[-1]:
            killed = (1 + edge) * extra(potential, t_weight)
        if drift in self.jumps.rates and drift and drift.gaps(t, end).shape[-1]:
            moved = moved + (1 - edge) * extra(drift, t)
        return moved, killed

    def _rates(self, k: int) -> list[Gaps]:
        """The gaps of what step k reads at its end."""
        model, (t, t_weight, _) = self.model, self.chain.times[k]
        after = self.chain.grid.times[k + 1].to(model.device)
        read = ((model.potential, t_weight), (model.reach, t), (model.record, after))
        found: list[Gaps] = [
            partial(term.gaps, t) for term, t in read if term and term in self.jumps.rates
        ]
        if self.jumps.arrives and (reach := model.reach):
            found.append(lambda x: reach(t, x)[..., None])
        if bounds := model.bounds:
            found.append(lambda x: torch.cat([x - bounds[0], x - bounds[1]], -1))
        return found

    def _next_rates(self, k: int) -> list[Gaps]:
        """The gaps of what step k reads at its start."""
        if k == self.chain.grid.steps:
            return []
        model, t = self.model, self.chain.times[k, 0]
        read = model.dynamics + ([] if self.chain.euler else [model.potential])
        found: list[Gaps] = [partial(term.gaps, t) for term in read if term in self.jumps.rates]
        held = self.chain.departures[k]
        return found + [partial(term.gaps, held) for term in self.jumps.others]

    def _walls(self, node: int) -> list[Gaps]:
        """The gaps of the next observations or terminal cost that jump."""
        model, time, found = self.model, self.walls[node], list[Gaps]()
        if self.jumps.seen and (seen := model.likelihood):
            found += [
                partial(seen.gaps, row) for row in (seen.times == time).nonzero()[:, 0].tolist()
            ]
        if model.terminal in self.jumps.nodes and model.terminal and time == self.walls[-1]:
            found.append(partial(model.terminal.gaps, self.chain.times[-1, 1]))
        return found

    def _mask(self, k: int, parts: list[Gaps]) -> Tensor:
        """Which of the gaps step k's noise reaches."""
        if self.full_rank:
            with torch.no_grad():
                return (
                    torch.ones_like(_joined(parts, self.model.origin[None]).flatten(0, -2)[0]) > 0
                )
        return reached(self.model, self.chain.times[k, 0], partial(_joined, parts))

    def _stream(self, k: int) -> torch.Generator:
        return generator(derive_seed(self.seed, 5, k + 1), self.model.device)


def _joined(parts: list[Gaps], x: Tensor) -> Tensor:
    return torch.cat([x[..., :0], *(gaps(x) for gaps in parts)], -1)
