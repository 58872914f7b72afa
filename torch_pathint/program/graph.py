"""`Program`: one call of a function, as a graph of tensor operations that can run again."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_pathint.program.operations import NO_SLOPE, Formula, Kind, Switch, name_of

aten = torch.ops.aten


@dataclass(frozen=True)
class Slot:
    """Stands for an argument, an input, or a result of an earlier node."""

    index: int


class Facts(NamedTuple):
    """How one value depends on x, on t, and on the inputs."""

    degree: float = 0  # as a polynomial in x
    timed: bool = False
    varies: bool = False  # with x, other than by jumps
    time_degree: float = 0  # as a polynomial in t, between its switches
    random: bool = False
    cut: bool = False  # autograd loses some of its dependence on x
    tensors: frozenset[int] = frozenset()  # the inputs that it varies with and that need a gradient
    marks: frozenset["Mark"] = frozenset()

    def __or__(self, other: Any) -> "Facts":
        pairs: Any = zip(self, other, strict=True)
        return Facts(*(a | b if isinstance(a, frozenset) else max(a, b) for a, b in pairs))


@dataclass(frozen=True, eq=False)
class Mark:
    """A node that is not plainly smooth: the `facts` of its arguments, and its own `shape`."""

    node: int
    kind: Kind
    formula: Formula | None
    facts: Facts
    shape: torch.Size


def jumps_in_x(mark: Mark) -> bool:
    return mark.kind is Kind.JUMP and mark.facts.varies


class Node(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[int, ...]
    needs: frozenset[int]  # the nodes that make its arguments, or last wrote into their memory


class Read(NamedTuple):
    """A value as it is at some moment of the call."""

    slot: int
    needs: frozenset[int]
    facts: Facts


Rule = Callable[[int, Any, Any, Any], Any]  # runs a node, given its number, op, args and kwargs


def substituted(tree: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """The arguments of an operation, with each one of the given kind changed."""
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, list | tuple):
        return tuple([substituted(item, kind, change) for item in tree])
    if isinstance(tree, dict):
        return {name: substituted(item, kind, change) for name, item in tree.items()}
    return tree


@dataclass(eq=False)
class Program:
    """The first slots are the arguments t, x, ..., at the shapes that were recorded.

    Attributes:
        arguments: those of the recorded call.
        inputs: by slot, the outside tensors and the Python numbers that the call used.
        guards: the values that Python branched on, each with the branch that it took.
        exits: the values that left torch as numbers. Whatever came back is among the inputs.
        hidden: the values that did so inside an `autograd.Function`, which has its own gradient.
        draws: the nodes that use a random generator.
        curves: the curved functions of t alone that meet x or are the result.
        gated: whether conditions on x are combined, so that a jump may hide in a small region.
        written: the slots whose memory some node changes.
        stateful: whether it changes an outside tensor.
        ragged: whether it selects by a mask, so that its shapes follow the values of x or t.
        rounds_time: whether it turns t itself into float32.
    """

    arguments: Sequence[Tensor]
    nodes: list[Node] = field(default_factory=list)
    inputs: dict[int, Any] = field(default_factory=dict)
    output: Read = field(default_factory=lambda: Read(-1, frozenset(), Facts()))
    shape: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float64
    guards: list[tuple[Read, bool]] = field(default_factory=list)
    exits: Facts = field(default_factory=Facts)
    hidden: Facts = field(default_factory=Facts)
    draws: list[Mark] = field(default_factory=list)
    curves: list[Read] = field(default_factory=list)
    gated: bool = False
    written: set[int] = field(default_factory=set)
    stateful: bool = False
    ragged: bool = False
    rounds_time: bool = False

    @cached_property
    def key(self) -> str:
        """Equal for two calls that differ in the values of their inputs alone."""
        kinds = [
            (slot, value.shape, value.dtype) if isinstance(value, Tensor) else slot
            for slot, value in self.inputs.items()
        ]
        branches = [(read.slot, taken) for read, taken in self.guards]
        return repr(([node[:3] for node in self.nodes], kinds, branches, self.output.slot))

    @cached_property
    def decisions(self) -> Facts:
        """The joint facts of all that Python saw, and so may have branched on."""
        seen = self.exits | self.hidden
        for read, _ in self.guards:
            seen |= read.facts
        return seen

    @cached_property
    def facts(self) -> Facts:
        """The joint facts of the result and of the `decisions`."""
        return self.output.facts | self.decisions

    @property
    def whole(self) -> bool:
        """Whether a replay gives the function's value at any x, wherever the guards hold."""
        seen = self.exits | self.hidden
        return not (self.decisions.degree or self.decisions.random or seen.timed or self.stateful)

    def marks(self, wanted: Callable[[Mark], Any]) -> list[Mark]:
        """Some of the marks that bear on the result, in the order of the call."""
        return sorted(filter(wanted, self.facts.marks), key=lambda mark: mark.node)

    def tensors(self, facts: Iterable[Facts]) -> frozenset[Tensor]:
        return frozenset(self.inputs[slot] for one in facts for slot in one.tensors)

    def snapshot(self) -> "Program":
        """A copy that keeps the inputs' present values, and their gradients."""
        return replace(self, inputs=substituted(self.inputs, Tensor, Tensor.clone))

    def same(self, other: "Program") -> bool:
        """Whether both compute one function."""
        inputs = self.inputs.values(), other.inputs.values()
        return self.key == other.key and all(map(_equal, *inputs))

    def run(
        self, arguments: Sequence[Tensor], reads: Collection[Read], rule: Rule | None = None
    ) -> list[Any]:
        """Some values at other arguments. Only the nodes that they need are run."""
        needed = set().union(*(read.needs for read in reads))
        for k in range(max(needed, default=0), -1, -1):
            if k in needed:
                needed |= self.nodes[k].needs
        values = dict(enumerate(arguments)) | self.inputs
        for k in sorted(needed):
            op, args, kwargs, results, _ = self.nodes[k]
            args, kwargs = substituted((args, kwargs), Slot, lambda slot: values[slot.index])
            if op in (aten.view.default, aten._unsafe_view.default):  # strides differ under vmap
                op = aten.reshape.default
            found = op(*args, **kwargs) if rule is None else rule(k, op, args, kwargs)
            if name_of(op) in NO_SLOPE:
                found = found.detach()
            found = found if isinstance(found, list | tuple) else [found]
            for slot, value in zip(results, found, strict=False):
                values[slot] = _writable(value, arguments) if slot in self.written else value
        return [values.get(read.slot) for read in reads]

    def __call__(self, *arguments: Tensor, rule: Rule | None = None) -> Any:
        return self.run(arguments, [self.output], rule)[0]

    def switches(self, arguments: Sequence[Tensor], marks: Sequence[Mark]) -> list[Switch]:
        """The switches of some marks that have a formula."""
        found, formulas = {}, {mark.node: mark.formula for mark in marks}

        def rule(k: int, op: Any, args: Any, kwargs: Any) -> Any:
            if formula := formulas.get(k):
                value, levels = formula(*args, **kwargs)
                found[k] = Switch(value.clone(), levels)
            return op(*args, **kwargs)

        self.run(arguments, [Read(-1, frozenset(formulas), Facts())], rule)
        return [found[mark.node] for mark in marks]

    def holds(self, *arguments: Tensor) -> Tensor:
        """Whether Python would take the recorded branches."""
        result = torch.ones_like(arguments[0], dtype=torch.bool)
        values = self.run(arguments, [read for read, _ in self.guards])
        for value, (_, taken) in zip(values, self.guards, strict=True):
            result = result & (value.to(result).reshape(()) == taken)
        return result


def _writable(value: Tensor, arguments: Sequence[Tensor]) -> Tensor:
    """A copy into which values that `vmap` maps over can be written."""
    like = torch.stack([argument.new_zeros((), dtype=torch.bool) for argument in arguments])
    return like.new_empty(value.shape, dtype=value.dtype, device=value.device).copy_(value)


def _equal(a: Any, b: Any) -> bool:
    return bool(torch.as_tensor((a == b) | ((a != a) & (b != b))).all())
