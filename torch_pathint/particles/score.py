"""Gradients through a jump in x, and through a discrete draw.

The pathwise gradient of a wall is zero. A change of parameters can instead be moved, by a change
of the noise variables, from the path into its density, where it appears as a score.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from torch_pathint.chain import OVERSHOOT, Chain
from torch_pathint.model.model import Model
from torch_pathint.model.refusals import Refusal
from torch_pathint.model.term import Term
from torch_pathint.numerics.derivatives import linearise, tangent
from torch_pathint.numerics.matrices import dot, mm, mv, root
from torch_pathint.numerics.noise import derive_seed, generator, standard_normal
from torch_pathint.particles import crossings

Gaps = Callable[[Tensor], Tensor]
_SCATTERED = 8  # states at which it is seen whether the noise moves a gap


class Jumps:
    """The functions that jump in x, by how a gradient gets through them.

    Attributes:
        rates: those that are read at every step, with any `others`, such as a policy.
        nodes: the weights that are read at an observation or at the end.
        held: whether some jump has no known place, so that whole states must be held still.
    """

    def __init__(self, model: Model, others: Sequence[Term] = ()) -> None:
        self.model, self.others = model, [term for term in others if term.discontinuous]
        self.rates = [term for term in model.dynamics if term.discontinuous] + self.others
        self.rates += [term for term in (model.potential, model.reach) if term and term.rough]
        self.rates += [model.record] if model.record and model.record.discontinuous else []
        seen = model.likelihood and model.likelihood.term
        self.nodes = [term for term in (model.terminal, seen) if term and term.rough]
        self.terms, self.seen = self.rates + self.nodes, seen in self.nodes
        self.arrives = model.reach is not None and model.period is not None
        self.held = not all(term.traits.located for term in self.terms)
        self.draws = model.drift is not None and model.drift.traits.random

    def __bool__(self) -> bool:
        return bool(self.terms or self.arrives or self.draws)

    @property
    def at_start(self) -> bool:
        """Whether a random start's own side of a jump matters."""
        model, seen = self.model, self.model.likelihood
        early = self.seen and seen is not None and bool(seen.times[0] == model.t_span[0])
        return model.start.random and (early or (model.period is not None and bool(self.terms)))


def limits(model: Model, scheme: str | None, others: Sequence[Term] = ()) -> list[Refusal]:
    """The derivatives that sampled paths cannot give, even with a `Score`."""
    if not (model.differentiable or any(term.traits.tensors for term in others)):
        return []
    jumps, terms, movers = Jumps(model, others), [*model.functions, *others], model.movers
    every = model.parameters.union(*(term.traits.tensors for term in others))
    found: list[Refusal] = []

    def refuse(tensors: set[Tensor] | frozenset[Tensor], reason: str, order: int = 1) -> None:
        found.append(Refusal(tensors, reason, order))

    for term in terms:
        name, traits = f"`{term.name}`", term.traits
        real = term in jumps.terms and (term.discontinuous or traits.detached)
        if traits.detached and term not in jumps.nodes:
            refuse(movers, f"{name} takes x out of autograd. Keep to torch operations")
        if real and jumps.held:
            refuse(traits.thresholds, f"it moves a jump in {name} whose place is not known")
            if not model.full_rank or jumps.at_start:
                refuse(movers, f"a jump in {name} needs noise on every coordinate before it")
        elif real and jumps.at_start and model.start.law is not None:
            refuse(movers | traits.thresholds, f"a jump in {name} needs a Gaussian start")
        elif real and not (model.full_rank or _crossable(model, term)):
            refuse(movers | traits.thresholds, f"a jump in {name} needs noise across it")
        if traits.random and (term is not model.drift or scheme == "heun"):
            refuse(_drawn(model, term), f"only a drift in Euler's scheme may draw, not {name}")
        if term.slivers and (term is model.diffusion.term or (real and term is model.potential)):
            refuse({term.slivers.shifts}, f"it times a switch in {name}. Use `Grid()`")
    if jumps:
        refuse(every, "sampled paths have only first derivatives through a jump or a draw", 2)
    elif model.bounds or model.reach or any(term.traits.kinks for term in terms):
        corners = movers.union(*(term.traits.corners for term in terms))
        refuse(corners, "sampled paths miss the curvature of a kink or a bound. Use `Grid()`", 2)
    return found


def pathwise_limits(
    model: Model, scheme: str | None, what: str, terms: Sequence[Term] | None = None
) -> list[Refusal]:
    """The same for paths without a `Score`, and for results that pass through these terms."""
    found = limits(model, scheme)
    for term in (model.terms if terms is None else terms) if model.differentiable else ():
        if term.discontinuous:
            reason = (
                f"{what} cannot follow the jump in `{term.name}`. Use `solve` with `Particles()`"
            )
            found.append(Refusal(model.movers | term.traits.thresholds, reason))
        reason = f"{what} cannot follow the draws of `{term.name}`. Use `solve` with `Particles()`"
        found.append(Refusal(_drawn(model, term), reason))
    return found


def _drawn(model: Model, term: Term) -> set[Tensor]:
    """The tensors that change the odds of the term's discrete draws."""
    return set(term.traits.odds) | (model.movers if term.traits.odds_vary else set())


def _crossable(model: Model, term: Term) -> bool:
    """Whether the noise moves each gap, or else `crossings` has another way through the jump."""
    finite = term is model.drift or (term is model.potential and not term.walled)
    at_nodes = term in (model.terminal, model.likelihood and model.likelihood.term, model.record)
    if model.period is not None or finite or at_nodes:
        return True
    times = model.probe.spread()
    return all(_reached(model, t, partial(term.gaps, t)).all() for t in times[:: len(times) // 3])


@torch.no_grad()
def _reached(model: Model, t: Tensor, gaps: Gaps, spread: Tensor | None = None) -> Tensor:
    """Which gaps `(J,)` the noise moves, or nothing does. The noise is sigma, or else `spread`."""
    z = standard_normal((_SCATTERED, *model.origin.shape), model.origin, generator(0, model.device))
    x = model.confine(model.origin + z * (1 + model.origin.abs()))
    if not (value := gaps(x)).shape[-1]:
        return value.new_ones(0, dtype=torch.bool)
    slopes = linearise(gaps, x)[1].nan_to_num(0, 0, 0)
    spread = model.diffusion.matrix(model.diffusion(t, x)) if spread is None else spread
    moved, varies = (
        (part != 0).any(-1).flatten(0, -2).any(0) for part in (mm(slopes, spread), slopes)
    )
    return moved | ~varies


class Score:
    """Steps whose values are those of `Chain.step`, and whose gradients cross jumps.

    Where the place of each jump is known, `crossings` follows the paths across. Otherwise states
    stop depending on the parameters wherever the weight may jump. Spreading that change of
    variables evenly over the time left keeps the variance finite as dt shrinks (the
    Bismut-Elworthy-Li formula).
    """

    def __init__(self, chain: Chain, jumps: Jumps, seed: int) -> None:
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
        start = self.model.start
        if self.holds or not self.jumps.at_start or start.law is not None:
            return x, 0.0
        spread = (root(start.cov) if start.std is None else start.std.diag_embed()).to(x.dtype)
        xi = mv(torch.linalg.pinv(spread), x - start.mean).detach()
        parts = self._next_rates(0) + (
            self._walls(0) if self.walls[0] == self.model.t_span[0] else []
        )
        gaps = partial(_joined, parts)
        reached = _reached(self.model, self.chain.times[0, 0], gaps, spread.detach())
        shift, divergence = crossings.transport(
            lambda own: (gaps(x + mv(spread, own - xi)), reached), x, xi, 1, self._signs(-1, xi)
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
        reached = self._mask(k, there + [gaps for gaps, _ in beyond])

        def gaps(xi: Tensor) -> tuple[Tensor, Tensor]:
            moved = move(noise := model.diffusion.times(amplitude, xi))
            others = (gaps(place(moved, noise)) for gaps, place in beyond)
            return torch.cat([_joined(there, moved), *others], -1), reached

        if not reached.any():
            return torch.zeros_like(xi), xi.new_zeros(()), len(reached) > 0
        found = crossings.transport(gaps, x, xi, 1 / self.shares[k], self._signs(k, xi))
        return *found, not (self.full_rank or reached.all())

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
        return _reached(self.model, self.chain.times[k, 0], partial(_joined, parts))

    def _signs(self, k: int, like: Tensor) -> Tensor:
        stream = generator(derive_seed(self.seed, 5, k + 1), like.device)
        return torch.empty_like(like).bernoulli_(0.5, generator=stream) * 2 - 1


def _joined(parts: list[Gaps], x: Tensor) -> Tensor:
    return torch.cat([x[..., :0], *(gaps(x) for gaps in parts)], -1)
