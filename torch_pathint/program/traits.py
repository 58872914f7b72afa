"""What the recordings of a function prove about it. Each answer errs on the safe side."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torch_pathint.program import operations
from torch_pathint.program.graph import Mark, Program, jumps_in_x
from torch_pathint.program.instants import solvable
from torch_pathint.program.lanes import point_axis
from torch_pathint.program.operations import Kind
from torch_pathint.program.survey import Survey

Tensors = frozenset[Tensor]
_SHIFTED = "normal", "_standard_gamma"  # draws that are differentiable in their arguments


def edges(program: Program) -> list[Mark]:
    """The jumps in x, and the kinks in x that bend their switches."""
    jumps = program.marks(jumps_in_x)
    before = {mark for jump in jumps for mark in jump.facts.marks}
    kinks = program.marks(lambda mark: mark.kind is Kind.KINK and mark.facts.varies)
    return jumps + [kink for kink in kinks if kink in before]


def _located(program: Program) -> bool:
    """Whether a replay can tell each point how far it is from each of the `edges`."""
    points = program.arguments[1].shape[:-1]
    return all(
        mark.formula and not mark.facts.random and point_axis(mark.shape, points) is not None
        for mark in edges(program)
    )


@dataclass(frozen=True)
class Traits:
    """How a function of `(t, x)` depends on its arguments, and on tensors that need a gradient."""

    degree: float = 0  # as a polynomial in x; inf if it is none
    jumps: bool = False  # may be discontinuous in x
    located: bool = True  # and every such jump has a switch that can be replayed
    wraps: bool = True  # and every such jump may be that of an angle
    signed: bool = True  # and every such switch changes sign at its jump
    gated: bool = False  # a jump may count only in a region that a search could miss
    kinks: bool = False  # its slope may be discontinuous in x
    roots: bool = False  # its slope may be infinite, at the root of a zero
    clamps: bool = False  # and a kink may hold that zero over a whole region
    detached: bool = False  # autograd does not see all that x does
    random: bool = False
    guesses: bool = False  # Python sees x, so that other states may run other code
    timed: bool = False
    branches: bool = False  # other times may run other code
    whole: bool = True  # replays can stand in for it
    tensors: Tensors = frozenset()  # all that it reads
    smooth: Tensors = frozenset()  # those that autograd follows to its value
    thresholds: Tensors = frozenset()  # those that move a jump in x
    corners: Tensors = frozenset()  # those that move a kink in x
    odds: Tensors = frozenset()  # those that change the odds of a discrete draw
    odds_vary: bool = False  # x changes them
    lost: Tensors = frozenset()  # those whose effect no gradient can follow

    @property
    def opaque(self) -> bool:
        """Whether its derivatives by x mean nothing."""
        return self.detached or self.random

    @classmethod
    def of(cls, survey: Survey) -> "Traits":
        programs = survey.programs

        def some(test: Callable[[Program], Any]) -> bool:
            return any(map(test, programs))

        def marks(wanted: Callable[[Mark], Any]) -> list[tuple[Program, Mark]]:
            return [(program, mark) for program in programs for mark in program.marks(wanted)]

        def tensors(found: Callable[[Program], Tensors]) -> Tensors:
            return frozenset().union(*map(found, programs))

        def feeding(pairs: list[tuple[Program, Mark]]) -> Tensors:
            return frozenset().union(*(program.tensors([mark.facts]) for program, mark in pairs))

        jumps = marks(jumps_in_x)
        kinks = marks(lambda mark: mark.kind is Kind.KINK and mark.facts.varies)
        roots = marks(lambda mark: mark.kind is Kind.KINK)
        roots = [pair for pair in roots if _name(*pair) in ("sqrt", "pow")]
        draws = [(program, draw) for program in programs for draw in program.draws]
        counts = [pair for pair in draws if _name(*pair) in operations.DRAWS]
        sees_x = some(lambda program: program.decisions.degree)
        known = survey.whole and not survey.random and all(program.whole for program in programs)
        whole = known and not some(lambda program: program.ragged)
        random = survey.random or bool(draws)
        return cls(
            degree=math.inf if sees_x or random else max(p.facts.degree for p in programs),
            jumps=sees_x or bool(jumps),
            located=not sees_x and (not jumps or (known and all(map(_located, programs)))),
            wraps=not sees_x and all(_name(*pair) in operations.WRAPS for pair in jumps),
            signed=all(solvable(*pair) for pair in jumps),
            gated=bool(jumps) and some(lambda program: program.gated),
            kinks=sees_x or bool(jumps or kinks),
            roots=bool(roots),
            clamps=any(one.kind is Kind.KINK for _, root in roots for one in root.facts.marks),
            detached=some(
                lambda p: p.exits.varies or (p.facts.cut and not whole) or _unseen(p, whole)
            ),
            random=random,
            guesses=sees_x,
            timed=some(lambda program: program.facts.timed),
            branches=some(lambda program: program.decisions.timed),
            whole=whole,
            tensors=tensors(_read),
            smooth=tensors(lambda program: program.tensors([program.output.facts])),
            thresholds=feeding(jumps),
            corners=feeding(jumps + kinks),
            odds=feeding(counts),
            odds_vary=any(draw.facts.varies for _, draw in counts),
            lost=tensors(lambda program: _lost(program, whole)),
        )


def _name(program: Program, mark: Mark) -> str:
    return operations.name_of(program.nodes[mark.node].op)


def _read(program: Program) -> Tensors:
    values = program.inputs.values()
    return frozenset(value for value in values if isinstance(value, Tensor) and value.requires_grad)


def _unfollowed(program: Program, whole: bool) -> list[Mark]:
    """The draws, and the jumps in what was drawn, that have neither a score nor a slope."""

    def followed(draw: Mark) -> bool:
        name, fills = _name(program, draw), program.nodes[draw.node].op._schema.is_mutable
        return whole and not fills and (name in operations.DRAWS or name in _SHIFTED)

    chancy = program.marks(lambda mark: mark.kind is Kind.JUMP and mark.facts.random)
    return chancy + [draw for draw in program.draws if not followed(draw)]


def _unseen(program: Program, whole: bool) -> bool:
    return any(mark.facts.varies for mark in _unfollowed(program, whole))


def _lost(program: Program, whole: bool) -> Tensors:
    return program.tensors([program.exits, *(mark.facts for mark in _unfollowed(program, whole))])
