"""Learn the structure of a user's function by watching one call of it.

Sampling a function cannot show that it is linear, or that it has no wall far from the samples.
Its tensor operations can. Every answer errs on the safe side: an operation that is not listed
here counts as nonlinear.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_LINEAR = {
    *("add", "sub", "rsub", "neg", "sum", "mean", "cumsum", "where", "masked_fill", "fill"),
    *("clone", "copy", "_to_copy", "_unsafe_view", "cat", "stack", "roll", "flip", "repeat"),
    *("index", "index_put", "index_select", "gather", "constant_pad_nd", "diag_embed"),
    *("select_backward", "slice_backward", "squeeze", "unsqueeze"),
}
_PRODUCTS = {"mul", "mm", "bmm", "mv", "dot", "convolution"}
_ADDED_PRODUCTS = {"addcmul", "addmm", "addmv", "baddbmm"}
_DIVISOR_POSITION = {"div": 1, "linalg_solve_triangular": 0, "_linalg_solve_ex": 0}
_STAIRCASES = {"sign", "sgn", "floor", "ceil", "round", "trunc", "heaviside", "floor_divide"}
_THRESHOLDS = {"lt", "le", "gt", "ge", "searchsorted", "bucketize"}
_LEAVES_TORCH = {"_local_scalar_dense", "detach", "equal"}


@dataclass(frozen=True)
class Traits:
    """How a function of `(t, x)` depends on its arguments."""

    degree: float = 0  # as a polynomial in x; inf if it is none
    jumps: bool = False  # may be discontinuous in x
    opaque: bool = False  # takes x out of torch or draws random numbers
    timed: bool = False  # uses t
    branches: bool = False  # takes t out of torch, so that other times may run other code
    breaks: frozenset[float] = frozenset()  # the values that t is compared with
    tensors: frozenset[Tensor] = frozenset()  # outside tensors that require a gradient

    def __or__(self, other: "Traits") -> "Traits":
        return Traits(
            max(self.degree, other.degree),
            self.jumps or other.jumps,
            self.opaque or other.opaque,
            self.timed or other.timed,
            self.branches or other.branches,
            self.breaks | other.breaks,
            self.tensors | other.tensors,
        )


class _Mark(NamedTuple):
    degree: float = 0
    jumps: bool = False
    timed: bool = False
    clock: float = 0  # the slope, if it is a single number that is affine in t


def _memory(tensor: Tensor) -> int:
    """Views share a key, so that writing into a slice marks the whole."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def _degree(op: Any, name: str, args: tuple[Any, ...], degrees: list[float]) -> float:
    if max(degrees) == 0 or name in _LINEAR or op.is_view:
        return max(degrees)
    if name in _PRODUCTS:
        return sum(degrees)
    if name in _ADDED_PRODUCTS:
        return max(degrees[0], sum(degrees[1:]))
    if name in _DIVISOR_POSITION and op._overloadname != "Tensor_mode":
        position = _DIVISOR_POSITION[name]
        return math.inf if any(degrees[position : position + 1]) else max(degrees)
    if name == "pow" and not isinstance(args[1], Tensor) and args[1] in (1, 2):
        return degrees[0] * args[1]
    return math.inf


class _Watcher(TorchDispatchMode):
    def __init__(self, t: Tensor, x: Tensor) -> None:
        super().__init__()
        self.marks = {_memory(t): _Mark(timed=True, clock=1), _memory(x): _Mark(degree=1)}
        self.t = float(t)
        self.made: set[Tensor] = set()  # also keeps their memory from being reused
        self.outside: set[Tensor] = set()
        self.breaks: set[float] = set()
        self.lost_x = self.lost_t = self.detached = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # spares small jobs the second that importing the compiler takes

    def mark(self, value: Any) -> _Mark:
        return self.marks.get(_memory(value), _Mark()) if isinstance(value, Tensor) else _Mark()

    def slope(self, op: Any, name: str, args: tuple[Any, ...]) -> float:
        """The `clock` of an operation's result, which lets breaks be found in `signal(t - lag)`."""
        first, second = self.mark(args[0]), self.mark(args[1] if len(args) > 1 else None)
        if op.is_view or name in ("clone", "_to_copy"):
            return first.clock
        if name not in ("add", "sub", "rsub", "mul", "div") or first.timed == second.timed:
            return 0
        other = float(args[1] if first.timed else args[0])
        slope = first.clock or second.clock
        if name in ("mul", "div"):
            return slope * other if name == "mul" else first.clock / (other or math.inf)
        return -slope if name == ("rsub" if first.timed else "sub") else slope

    def note_breaks(self, time: Any, bound: Any) -> None:
        if (slope := self.mark(time).clock) and not self.mark(bound).timed:
            origin = float(time) - slope * self.t
            bounds = torch.as_tensor(bound, dtype=torch.float64).flatten().tolist()
            self.breaks.update((edge - origin) / slope for edge in bounds)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__.removesuffix("_")
        inputs = [a for a in tree_leaves((args, kwargs)) if isinstance(a, Tensor)]
        outputs = [a for a in tree_leaves(result) if isinstance(a, Tensor)]
        self.outside.update(a for a in inputs if a.requires_grad and a not in self.made)
        self.made.update(outputs)
        random = torch.Tag.nondeterministic_seeded in op.tags
        self.lost_x, self.detached = self.lost_x or random, self.detached or random
        ignores_values = name.startswith("new_") or name.endswith("_like")
        if not inputs or ignores_values or name == "_is_all_true":  # the last validates arguments
            return result

        marks = [self.mark(a) for a in inputs]
        degree = _degree(op, name, args, [m.degree for m in marks])
        timed = any(m.timed for m in marks)
        if name in _LEAVES_TORCH:
            self.lost_x |= degree > 0
            self.lost_t |= timed
            # With grad mode on, it is autograd itself that detaches, inside torch.func.grad.
            self.detached |= degree > 0 and name == "detach" and not torch.is_grad_enabled()
        if name in _THRESHOLDS and degree == 0:
            self.note_breaks(*args[:2])
            self.note_breaks(*args[1::-1])
        clock = self.slope(op, name, args) if timed and outputs and outputs[0].numel() == 1 else 0
        for output in outputs:
            steps = degree > 0 and (name in _STAIRCASES or not output.is_floating_point())
            jumps = steps or any(m.jumps for m in marks)
            self.marks[_memory(output)] = _Mark(math.inf if steps else degree, jumps, timed, clock)
        return result


class _Reader(TorchFunctionMode):
    """Catches the reads that no tensor operation shows: `x.tolist()` and `torch.tensor([t])`."""

    def __init__(self, watcher: _Watcher) -> None:
        super().__init__()
        self.watcher = watcher

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, watcher = getattr(call, "__name__", ""), self.watcher
        if name in ("tolist", "tensor", "as_tensor", "asarray", "new_tensor"):
            read = args if name == "tolist" else [a for a in args if not isinstance(a, Tensor)]
            for mark in map(watcher.mark, tree_leaves(read)):
                watcher.lost_t |= mark.timed
                watcher.lost_x |= mark.degree > 0
                watcher.detached |= mark.degree > 0
        return call(*args, **(kwargs or {}))


def trace(function: Callable[[Tensor, Tensor], Any], t: Tensor, x: Tensor) -> tuple[Any, Traits]:
    """Call `function(t, x)` once, and return its value and what the call showed."""
    t, x = t.clone(), x.detach().clone()
    versions = t._version, x._version
    with torch.no_grad(), _Watcher(t, x) as watcher, _Reader(watcher):
        value = function(t, x)
    if (t._version, x._version) != versions:
        raise ValueError("A function must not change `t` or `x` in place; write `x = x - 1`")
    if isinstance(value, Tensor) and value.requires_grad and value not in watcher.made:
        watcher.outside.add(value)
    mark = watcher.mark(value)
    return value, Traits(
        degree=math.inf if watcher.lost_x else mark.degree,
        jumps=mark.jumps,
        opaque=watcher.detached,
        timed=mark.timed or watcher.lost_t,
        branches=watcher.lost_t,
        breaks=frozenset(watcher.breaks),
        tensors=frozenset(watcher.outside),
    )
