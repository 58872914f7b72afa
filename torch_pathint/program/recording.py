"""Recording one call of a function as a `Program`, with the facts of every value."""

import contextlib
import functools
import math
import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from torch_pathint.program import operations
from torch_pathint.program.graph import (
    Facts,
    Mark,
    Node,
    Program,
    Read,
    Slot,
    aten,
    jumps_in_x,
    substituted,
)
from torch_pathint.program.operations import Kind

_EXITS = {"tolist", "numpy", "__array__", "__dlpack__", "data_ptr"}
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_FILLS = {"normal", "uniform", "exponential", "random", "cauchy", "log_normal", "geometric", "zero"}
_SELECTS = {"index", "index_put", "masked_select", "masked_scatter", "nonzero"}
_POSITIVE, _NOT_NEGATIVE = 2, 1
_TINY = 1e-4  # a guard this small, as in x / (|x| + 1e-8), leaves a jump to all intents
_NOTHING = Facts()


class MixedPointsError(ValueError):
    """A function's value at one point depends on the other points of the call."""


def record(function: Callable[..., Any], *arguments: Tensor) -> Program:
    """The program of `function(t, x, ...)`. Outside tensors that it changes are put back."""
    own = [argument.detach().clone() for argument in arguments]
    recorder, versions = _Recorder(own), [argument._version for argument in own]
    try:
        with torch.enable_grad(), uncompiled(), recorder, _Reader(recorder):
            value = function(*own)
        value = value if isinstance(value, Tensor) else own[1].new_tensor(value)
        program = recorder.program
        program.output = recorder.read(value)
        program.curves += filter(_is_curve, [program.output])
        program.shape, program.dtype = tuple(value.shape), value.dtype
    finally:
        for tensor, before in recorder.backups:
            tensor.data.copy_(before)
    if [argument._version for argument in own[:2]] != versions[:2]:
        raise ValueError("A function must not change `t` or `x` in place; write `x = x - 1`")
    return recorder.program


def uncompiled() -> Any:
    """A context for our modes. Compiled code that meets one is marked to stay eager for good."""
    compiles = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if compiles else contextlib.nullcontext()


def _is_curve(read: Read) -> bool:
    return read.facts.time_degree > 2 and not (read.facts.degree or read.facts.random)


def _tensors(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    substituted(tree, Tensor, found.append)
    return found


def _memory(tensor: Tensor) -> int:
    """Views share it, so that writing into a slice changes the facts of the whole."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def _in_custom_function() -> bool:
    return not torch._C._is_fwd_grad_enabled()


class _Recorder(TorchDispatchMode):
    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self.program = Program(arguments)
        self.values: list[Any] = []  # by slot; this also keeps ids and memory from being reused
        self.reads: dict[int, Read] = {}  # by the tensor's id
        self.writes: dict[int, Read] = {}  # the last into each memory
        self.checks: set[int] = set()  # slots that validate a distribution's arguments
        self.backups: list[tuple[Tensor, Tensor]] = []
        self.calling = ""  # the torch function that the user called
        t, x, *data = arguments
        self.add(t, frozenset(), Facts(timed=True, time_degree=1))
        self.add(x, frozenset(), Facts(degree=1, varies=True))
        for argument in data:  # such as an observation, which is another at another time
            self.add(argument, frozenset(), Facts(timed=True))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # spares small jobs the second that importing the compiler takes

    def add(self, value: Any, needs: frozenset[int], facts: Facts) -> int:
        self.reads[id(value)] = Read(len(self.values), needs, facts)
        self.values.append(value)
        return len(self.values) - 1

    def read(self, tensor: Tensor) -> Read:
        if id(tensor) not in self.reads:
            own = frozenset([len(self.values)] if tensor.requires_grad else [])
            self.program.inputs[self.add(tensor, frozenset(), Facts(tensors=own))] = tensor
        read = self.reads[id(tensor)]
        if self.writes and (write := self.writes.get(_memory(tensor))):
            return Read(read.slot, read.needs | write.needs, read.facts | write.facts)
        return read

    def slot(self, value: Tensor | float) -> Slot:
        if isinstance(value, Tensor):
            return Slot(self.read(value).slot)
        self.program.inputs[len(self.values)] = value
        self.values.append(value)
        return Slot(len(self.values) - 1)

    def leave(self, tensors: Sequence[Tensor], branch: bool | None = None) -> None:
        """Note that Python reads these values, or takes a branch on one."""
        program = self.program
        for read in map(self.read, tensors):
            if read.slot in self.checks:
                continue
            if _in_custom_function():
                program.hidden |= read.facts
            elif branch is None:
                program.exits |= read.facts
            else:
                program.guards.append((read, branch))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, program = kwargs or {}, operations.name_of(op), self.program
        if "batch_norm" in name and any(arg is True for arg in args):
            raise MixedPointsError(
                "Batch normalisation in training mode mixes the points of a call, and overwrites "
                "its own statistics. Call `eval()` on the module first"
            )
        given = _tensors((args, kwargs))
        reads = [self.read(tensor) for tensor in given]
        if op._schema.is_mutable:
            self._before_write(target := kwargs.get("out", args[0]))
        result = op(*args, **kwargs)
        if not (results := _tensors(result)):
            if result is not None:
                decides = isinstance(result, bool) or self.calling == "__bool__"
                self.leave(given, bool(result) if decides and len(given) == 1 else None)
            return result

        if name in ("linspace", "logspace"):  # they read their ends as numbers
            self.leave(given)
        if any(read.facts.degree for read in reads):
            program.curves += filter(_is_curve, reads)
        if name in _SELECTS:
            masks = (
                read.facts
                for one, read in zip(given, reads, strict=True)
                if one.dtype == torch.bool
            )
            program.ragged |= any(mask.degree or mask.timed for mask in masks)
        here = frozenset([len(program.nodes)])
        own_args, own_kwargs = substituted((args, kwargs), float | Tensor, self.slot)
        if results[0].dtype != torch.float64 and results[0].is_floating_point():
            program.rounds_time |= any(tensor is self.values[0] for tensor in given)
        facts = self._facts(op, name, args, kwargs, [read.facts for read in reads], results)
        slots = tuple(self.add(value, here, one) for value, one in zip(results, facts, strict=True))
        if name == "_is_all_true":
            self.checks.update(slots)
        if op._schema.is_mutable:
            self.writes[_memory(target)] = Read(slots[0], here, facts[0])
        if name == "lift_fresh":
            op = aten.clone.default
        elif name == "detach" and (facts[0].degree or self.calling not in ("detach", "data")):
            op = aten.alias.default  # the program itself has every derivative in x
        needs = frozenset().union(*(read.needs for read in reads))
        program.nodes.append(Node(op, own_args, own_kwargs, slots, needs))
        return result

    def _before_write(self, target: Tensor) -> None:
        if (memory := _memory(target)) in self.writes:
            return
        slot, owner = next(
            (slot, value)
            for slot, value in enumerate(self.values)
            if isinstance(value, Tensor) and _memory(value) == memory
        )
        if slot in self.program.inputs:
            self.backups.append((owner, owner.clone()))
            fresh = self.reads[id(owner)].slot
            self.program.stateful |= fresh == slot
            slot = fresh
        self.program.written.add(slot)

    def _facts(
        self, op: Any, name: str, args: Any, kwargs: Any, facts: list[Facts], results: list[Tensor]
    ) -> list[Facts]:
        """Those of each result, from those of the tensor arguments."""
        overwrites = name in _FILLS and op._schema.is_mutable
        if name.startswith("new_") or name.endswith("_like") or overwrites:
            facts = []
        known = [one for one in facts if one != _NOTHING]
        joint = functools.reduce(operator.or_, known) if known else _NOTHING
        if torch.Tag.nondeterministic_seeded in op.tags and "attention" not in name:
            node = len(self.program.nodes)
            self.program.draws.append(Mark(node, Kind.RANDOM, None, joint, results[0].shape))
            drawn = joint._replace(random=True, degree=math.inf, time_degree=joint.time_degree * 2)
            if name in operations.DRAWS:
                drawn = drawn._replace(varies=False, tensors=frozenset())
            return [drawn] * len(results)
        detached = self.calling in ("detach", "data", "tensor") and name == "detach"
        if joint.varies and (detached or not (torch.is_grad_enabled() or _in_custom_function())):
            joint = joint._replace(cut=True)
        if joint.marks and joint.degree:
            self.program.gated |= self._gates(name, facts)
        if not (joint.varies or joint.time_degree or joint.random or joint.tensors):
            return [joint] * len(results)  # constant between the switches that it already has
        return [self._through(op, name, args, kwargs, facts, joint, result) for result in results]

    def _through(
        self,
        op: Any,
        name: str,
        args: Any,
        kwargs: Any,
        each: list[Facts],
        joint: Facts,
        result: Tensor,
    ) -> Facts:
        kind, formula = operations.classify(op, args, kwargs, result)
        if kind is Kind.POLE and name != "tan":
            kind = self._division(args[operations.divisor(name, args)])
        elif (
            kind is Kind.KINK
            and operations.is_root(name, args)
            and self._sign(args[0]) == _POSITIVE
        ):
            kind = Kind.SMOOTH
        elif name in operations.SIGMOIDS and joint.varies and self._magnified(args[0]):
            kind, formula = Kind.JUMP, operations.JUMPS["sign"]
        marks, time_degree = joint.marks, joint.time_degree
        if operations.saturates(name, args):
            poles = [mark for mark in marks if mark.kind is Kind.POLE]
            marks |= {replace(pole, kind=Kind.JUMP) for pole in poles}
        if kind is not Kind.SMOOTH and (kind is not Kind.STEEP or time_degree):
            marks |= {Mark(len(self.program.nodes), kind, formula, joint, result.shape)}
        if name in operations.STAIRCASES or not (result.is_floating_point() or result.is_complex()):
            degree = math.inf if joint.degree else 0
            cut = name in operations.NO_SLOPE
            return Facts(degree, joint.timed, random=joint.random, cut=cut, marks=marks)
        if kind is Kind.SMOOTH:
            degree = operations.degree(op, args, [one.degree for one in each])
            time_degree = operations.degree(op, args, [one.time_degree for one in each])
        else:
            degree = math.inf if joint.degree else 0
            straight = name in ("abs", "relu", "clamp", "maximum", "minimum", "frac")
            straight |= name in ("remainder", "fmod") and not any(f.time_degree for f in each[1:])
            time_degree = time_degree if straight or not time_degree else math.inf
        return joint._replace(degree=degree, time_degree=time_degree, marks=marks)

    def _magnified(self, value: Tensor) -> bool:
        """Whether the value is another one times a huge constant."""
        if len(needs := self.read(value).needs) != 1:
            return False
        op, args = self.program.nodes[min(needs)][:2]
        power = {"mul": 1, "div": -1}.get(operations.name_of(op), 0)
        factors = substituted(args[power < 0 :], Slot, lambda slot: self.values[slot.index])
        fixed = (a for a in factors if not (isinstance(a, Tensor) and self.read(a).facts.degree))
        return bool(power) and any(
            (torch.as_tensor(a).abs().double() ** power >= 1 / _TINY).any() for a in fixed
        )

    def _gates(self, name: str, each: list[Facts]) -> bool:
        """Whether one jump in x may count only in a region that a search could miss."""
        jumps = [frozenset(filter(jumps_in_x, facts.marks)) for facts in each]
        if name in operations.LOGIC:
            return any(jumps) and not any(facts.varies for facts in each)
        products = name in ("mul", "where") and self.calling != "isfinite"
        steps = any(own and not facts.varies for own, facts in zip(jumps, each, strict=True))
        fades = name == "mul" and steps and any(f.varies and f.degree == math.inf for f in each)
        return products and (fades or len(set(filter(None, jumps))) > 1)

    def _division(self, divisor: Any) -> Kind:
        """A divisor that touches zero at a kink may cancel, as in x / |x|, and leave a jump."""
        if not isinstance(divisor, Tensor) or self._sign(divisor) == _POSITIVE:
            return Kind.SMOOTH
        facts = self.read(divisor).facts
        if not (facts.varies or facts.time_degree):
            return Kind.SMOOTH
        kinked = any(mark.kind is Kind.KINK for mark in facts.marks) or self._sign(divisor)
        return Kind.JUMP if kinked else Kind.POLE

    def _sign(self, value: Any, depth: int = 12) -> int:
        """Whether the graph proves a value positive, or not negative, at every t and x; else 0."""
        if not isinstance(value, Tensor):
            return 0 if value is None else int(value > _TINY) + int(value >= 0)
        read = self.read(value)
        if not (read.facts.degree or read.facts.timed):
            return 0 if value.is_complex() or not value.numel() else self._sign(value.min().item())
        if len(read.needs) != 1 or not depth:
            return 0
        op, args, kwargs = self.program.nodes[min(read.needs)][:3]
        if op._schema.is_mutable:
            return 0
        name, args = operations.name_of(op), substituted(args, Slot, lambda s: self.values[s.index])
        first, *rest = args[0] if name in ("cat", "stack") else args

        def sign(part: Any) -> int:
            return self._sign(part, depth - 1)

        if name in ("exp", "sigmoid", "softplus", "cosh"):
            return _POSITIVE
        even = name == "pow" and isinstance(rest[0], int | float) and rest[0] % 2 == 0
        squares = even or (name == "mul" and first is rest[0])
        if squares or name in ("abs", "relu", "linalg_vector_norm"):
            return max(_NOT_NEGATIVE, sign(first))
        if name in ("clamp", "clamp_min", "maximum"):
            ceilings = [sign(limit) for limit in rest[1:] if limit is not None]
            return min([max(sign(first), sign(rest[0])), *ceilings])
        if name == "add" and not kwargs:
            return max(signs) if min(signs := [sign(first), sign(rest[0])]) else 0
        if name in ("mul", "div", "cat", "stack") and not kwargs:
            return min(map(sign, [first, *rest]))
        keeps = "sqrt rsqrt reciprocal pow sum mean clone _to_copy _unsafe_view"
        return sign(first) if op.is_view or name in keeps.split() else 0


class _Reader(TorchFunctionMode):
    """Sees what no tensor operation shows, such as `x.tolist()` and `torch.tensor([t])`."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, recorder = getattr(call, "__name__", ""), self.recorder
        if name == "__get__":
            name = getattr(call.__self__, "__name__", "")
        if name in _EXITS or name in _CONSTRUCTORS:
            read = args[:1] if name in _EXITS else [a for a in args if not isinstance(a, Tensor)]
            recorder.leave([torch.func.debug_unwrap(tensor) for tensor in _tensors(read)])
        if name in ("numpy", "__array__"):
            args = args[0].detach(), *args[1:]
        if name == "__getitem__" and _is_scalar_index(args[1]):  # torch would make it a number
            return call(args[0], args[1][None])[0]
        recorder.calling = name
        try:
            return call(*args, **(kwargs or {}))
        finally:
            recorder.calling = ""


def _is_scalar_index(index: Any) -> bool:
    return (
        isinstance(index, Tensor) and index.ndim == 0 and index.dtype in (torch.int64, torch.int32)
    )
