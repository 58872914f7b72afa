"""Which functions jump in x, and which derivatives sampled paths cannot give."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from torch_pathint.model.model import Model
from torch_pathint.model.refusals import Refusal
from torch_pathint.model.term import Term, tangled_thresholds
from torch_pathint.numerics.derivatives import linearise
from torch_pathint.numerics.matrices import mm

Gaps = Callable[[Tensor], Tensor]
_WALL = 100  # a jump in V times the span, from which it acts as an absorbing wall
_SCATTERED = 8  # states at which it is seen whether the noise moves a gap


class Discontinuities:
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
    jumps, terms = Discontinuities(model, others), [*model.functions, *others]
    found = [
        Refusal(tensors, reason, recorded=term is model.record)
        for term in terms
        for tensors, reason in _obstacles(jumps, term, scheme)
    ]
    if jumps:
        every = model.parameters.union(*(term.traits.tensors for term in others))
        reason = "sampled paths have only first derivatives through a jump or a draw"
        return [*found, *tangled_thresholds(jumps.terms), Refusal(every, reason, 2)]
    reason = "sampled paths miss the curvature of a kink or a bound. Use `Grid()`"
    if model.bounds or model.reach:
        found.append(Refusal(model.movers, reason, 2))
    for term in (term for term in terms if term.traits.kinks):
        found.append(Refusal(model.movers | term.traits.corners, reason, 2, term is model.record))
    return found


def _obstacles(
    jumps: Discontinuities, term: Term, scheme: str | None
) -> Iterator[tuple[Collection[Tensor], str]]:
    """The tensors whose first derivative cannot pass through the term, and why."""
    model, name, traits = jumps.model, f"`{term.name}`", term.traits
    real = term in jumps.terms and (term.discontinuous or traits.detached)
    if traits.detached and term not in jumps.nodes:
        yield model.movers, f"{name} takes x out of autograd. Keep to torch operations"
    if real and jumps.held:
        yield traits.thresholds, f"it moves a jump in {name}, and some jump's place is not known"
        if not model.full_rank or jumps.at_start:
            yield model.movers, f"a jump in {name} needs noise on every coordinate before it"
    elif real and not (model.full_rank or _crossable(model, term)):
        yield model.movers | traits.thresholds, f"a jump in {name} needs noise across it"
    if traits.random and (term is not model.drift or scheme == "heun"):
        yield _drawn(model, term), f"only a drift in Euler's scheme may draw, not {name}"
    if term.slivers and (term is model.diffusion.term or (real and term is model.potential)):
        yield [term.slivers.shifts], f"it times a switch in {name}. Use `Grid()`"


def pathwise_limits(
    model: Model, scheme: str | None, what: str, terms: Sequence[Term]
) -> list[Refusal]:
    """The same for paths without a `Score`, and for results that pass through these terms."""
    found, remedy = limits(model, scheme), "Use `solve` with `Particles()`"
    for term in terms if model.differentiable else ():
        moved = model.movers | term.traits.thresholds if term.discontinuous else set()
        for tensors, cause in ((moved, "jump in"), (_drawn(model, term), "draws of")):
            reason = f"{what} cannot follow the {cause} `{term.name}`. {remedy}"
            found.append(Refusal(tensors, reason, recorded=term is model.record))
    return found


def _drawn(model: Model, term: Term) -> set[Tensor]:
    """The tensors that change the odds of the term's discrete draws."""
    return set(term.traits.odds) | (model.movers if term.traits.odds_vary else set())


def _crossable(model: Model, term: Term) -> bool:
    """Whether the noise moves each gap, or else `crossings` has another way through the jump."""
    finite = term is model.drift or (term is model.potential and term.jump * model.span < _WALL)
    finite = finite and term.traits.signed
    at_nodes = term in (model.terminal, model.likelihood and model.likelihood.term, model.record)
    if model.period is not None or finite or at_nodes:
        return True
    times = model.probe.spread()
    return all(reached(model, t, partial(term.gaps, t)).all() for t in times[:: len(times) // 3])


@torch.no_grad()
def reached(model: Model, t: Tensor, gaps: Gaps, spread: Tensor | None = None) -> Tensor:
    """Which gaps `(J,)` the noise moves, or nothing does. The noise is sigma, or else `spread`."""
    x = model.probe.scattered(_SCATTERED)
    if not (value := gaps(x)).shape[-1]:
        return value.new_ones(0, dtype=torch.bool)
    slopes = linearise(gaps, x)[1].nan_to_num(0, 0, 0)
    spread = model.diffusion.matrix(model.diffusion(t, x)) if spread is None else spread
    moved, varies = (
        (part != 0).any(-1).flatten(0, -2).any(0) for part in (mm(slopes, spread), slopes)
    )
    return moved | ~varies
