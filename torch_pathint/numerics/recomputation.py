"""Derivatives of any order through very many steps, in little memory."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torch_pathint.numerics.derivatives import gradients, sources

LONG = 4096  # steps, from which even the record of their operations is too much to keep
CHANGED = (
    "This job is large, so `backward` calls the model's functions again, and they now give other "
    "values or use other tensors. Call `backward` before you change anything that they read"
)
Function = Callable[..., Sequence[Tensor]]
twice = contextvars.ContextVar("twice", default=False)  # a second derivative will be taken


def recomputed(function: Function, steps: int, closed_over: Collection[Tensor]) -> Function:
    """A function to call once, which runs again in the backward pass: one leg of `steps` in all.

    torch's checkpoint drops the values but keeps the graph, some kilobytes for each step, and
    keeps the values too under a second derivative. Where either matters the leg is `deferred`. It
    then reaches every leaf that the function uses, and the tensors in `closed_over`.
    """
    ends: list[Tensor] = []
    used: set[Tensor] = set()

    def checked(*inputs: Tensor) -> Sequence[Tensor]:
        outputs = function(*inputs)
        with torch.no_grad():
            ends.append(torch.stack([y.nan_to_num(0, 0, 0).double().sum() for y in outputs[:2]]))
        differs = len(ends) > 1 and not torch.allclose(ends[0], ends.pop(), rtol=1e-5)
        if differs or (used and not sources(outputs, used) >= used):
            raise RuntimeError(CHANGED)
        return outputs

    def call(*inputs: Tensor) -> Sequence[Tensor]:
        if steps < LONG and not twice.get():
            return checkpoint(checked, *inputs, use_reentrant=False, early_stop=False)
        own = [x.detach().requires_grad_() for x in inputs]
        outputs = checked(*own)
        used.update(sources(outputs, closed_over) - set(own))
        return deferred(checked, outputs, inputs, used)

    return call


def deferred(
    function: Function,
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    used: Collection[Tensor],
) -> Sequence[Tensor]:
    """The known `outputs` of `function(*inputs)`, whose graph is made only while it is needed.

    `used` are the other tensors that it reads and that need a gradient.
    """
    return _Deferred.apply(function, tuple(outputs), len(inputs), *inputs, *used)


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Function, outputs: Any, count: int, *tensors: Tensor) -> Any:
        ctx.function, ctx.count, ctx.used = function, count, tensors[count:]
        ctx.save_for_backward(*tensors)
        return tuple(y.detach() for y in outputs)

    @staticmethod
    def backward(ctx: Any, *pulls: Tensor) -> Any:
        given = *ctx.saved_tensors[: ctx.count], *pulls
        pulled = functools.partial(_pulled, ctx.function, ctx.count, ctx.used)
        with torch.no_grad():
            found = pulled(*given)
        return None, None, None, *deferred(pulled, found, given, ctx.used)


def _pulled(
    function: Function, count: int, used: Sequence[Tensor], *given: Tensor
) -> Sequence[Tensor]:
    """The backward pass, as a function of the inputs and then the outputs' gradients."""
    graph, inputs, pulls = torch.is_grad_enabled(), given[:count], given[count:]
    if not graph:
        inputs = tuple(x.detach().requires_grad_() for x in inputs)
        pulls = tuple(pull.detach() for pull in pulls)
    with torch.enable_grad(), contextlib.ExitStack() as stack:
        stack.callback(twice.reset, twice.set(graph))
        if not graph:  # the new graph runs once; it is retained only for what legs share
            stack.enter_context(torch._functorch.config.patch(donated_buffer=False))
        for tensor in used:
            stack.enter_context(_isolated(tensor))
        sums = [(y * pull).sum() for y, pull in zip(function(*inputs), pulls, strict=True)]
        return gradients(torch.stack(sums), [*inputs, *used], graph)


@contextlib.contextmanager
def _isolated(tensor: Tensor) -> Iterator[None]:
    """Hide a gradient from the tensor's hooks, `grad` and sources, which will see the total."""

    def without(pulls: Any) -> tuple[Tensor | None, ...]:
        return tuple(None if k == tensor.output_nr else pull for k, pull in enumerate(pulls))

    hooks = tensor._backward_hooks or {}
    with contextlib.ExitStack() as stack:
        stack.callback(hooks.update, dict(hooks))
        hooks.clear()
        if tensor.retains_grad:
            stack.callback(setattr, tensor, "grad", tensor.grad)
        if tensor.grad_fn is not None:
            stack.enter_context(tensor.grad_fn.register_prehook(without))
        yield
