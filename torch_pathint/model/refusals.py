"""Derivatives that would be wrong or partial, and so raise in `backward`, naming their tensor."""

import inspect
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_pathint.errors import GradientError
from torch_pathint.numerics.derivatives import sources


class Refusal(NamedTuple):
    """No derivative in any of the tensors or, for `order` 2, no second one among them."""

    tensors: Collection[Tensor]
    reason: str
    order: int = 1
    recorded: bool = False  # it concerns the values of `record` alone, and not log Z


def guarded(value: Tensor, refusals: Collection[Refusal], owners: Collection[Any]) -> Tensor:
    """The same value. Asking for a refused derivative raises, and any other is as it was."""
    for tensors, reason, order, _ in refusals if torch.is_grad_enabled() else ():
        fail = partial(_fail, owners, reason, order)
        if wanted := [tensor for tensor in tensors if tensor.requires_grad]:
            zero = _raising(fail, wanted) if order == 1 else _RaisesLater.apply(fail, *wanted)
            value = value + zero.to(value)
    return value


def _fail(owners: Collection[Any], reason: str, order: int, tensor: Tensor) -> None:
    kind = "gradient" if order == 1 else "second derivative"
    raise GradientError(f"There is no {kind} in {_name(tensor, owners)}: {reason}")


def _raising(fail: Callable[[Tensor], None], tensors: Collection[Tensor]) -> Tensor:
    """A zero with a node for each tensor, which autograd visits only if that tensor is wanted."""
    return torch.stack([_Raises.apply(partial(fail, tensor), tensor) for tensor in tensors]).sum()


class _Raises(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fail: Callable[[], None], tensor: Tensor) -> Tensor:
        ctx.fail = fail
        return torch.zeros(())

    @staticmethod
    def backward(ctx: Any, pull: Tensor) -> Any:
        ctx.fail()


class _RaisesLater(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fail: Callable[[Tensor], None], *tensors: Tensor) -> Tensor:
        ctx.fail, ctx.tensors = fail, tensors
        return torch.zeros(())

    @staticmethod
    def backward(ctx: Any, pull: Tensor) -> Any:
        zero = _raising(ctx.fail, ctx.tensors)
        return None, *(zero.to(tensor).expand_as(tensor) for tensor in ctx.tensors)


def _name(tensor: Tensor, owners: Collection[Any]) -> str:
    """What the user calls the tensor, or those that it was computed from."""
    wanted, names = {tensor, *sources([tensor])}, dict[Tensor, str]()
    for name, value in (pair for owner in owners for pair in _variables("", owner, set())):
        if value in wanted:
            names.setdefault(value, f"`{name}`")
    if not names:
        first = ", ".join(f"{entry:.6g}" for entry in tensor.detach().flatten()[:3].tolist())
        return f"the tensor of shape {tuple(tensor.shape)} that begins [{first}]"
    return names.get(tensor) or ", ".join(list(names.values())[:4])


def _variables(
    name: str, value: Any, seen: set[int], depth: int = 8
) -> Iterator[tuple[str, Tensor]]:
    """The tensors in a module, a closure or a container, each with its path."""
    if isinstance(value, Tensor):
        yield name, value
    if (
        id(value) in seen
        or not depth
        or isinstance(value, Tensor | type)
        or inspect.ismodule(value)
    ):
        return
    seen.add(id(value))
    if inspect.isfunction(value):
        outer = inspect.getclosurevars(value)
        defaults = {key: own.default for key, own in inspect.signature(value).parameters.items()}
        name, parts = "", {**outer.globals, **outer.nonlocals, **defaults}
    elif inspect.ismethod(value):
        parts = {"": value.__self__}
    elif isinstance(value, list | tuple):
        parts = {str(k): item for k, item in enumerate(value[:64])}
    else:
        parts = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    for key, part in parts.items():
        hidden = key in ("_parameters", "_buffers", "_modules", "")
        path = name if hidden else f"{name}.{key}".lstrip(".")
        if key != "fixed":
            yield from _variables(path, part, seen, depth - 1)
