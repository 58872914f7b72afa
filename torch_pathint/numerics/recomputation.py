"""Gradients through very many steps, in little memory."""

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import checkpoint

from torch_pathint.numerics.derivatives import gradients

LONG = 4096  # steps, from which even the record of their operations is too much to keep
_CHANGED = (
    "This job is large, so `backward` calls the model's functions again, and they now give other "
    "values or use other tensors. Call `backward` before you change anything that they read"
)
Function = Callable[..., tuple[Tensor, ...]]


def recomputed(function: Function, steps: int, closed_over: Collection[Tensor]) -> Function:
    """A function to call once, which runs again in the backward pass: one leg of `steps` in all.

    torch's checkpoint drops the values but keeps the graph, some kilobytes for each step. A long
    job drops that too, and has first derivatives only. It reaches every leaf that the function
    uses, and the tensors in `closed_over`.
    """

    ends: list[Tensor] = []

    def checked(*inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = function(*inputs)
        with torch.no_grad():
            ends.append(torch.stack([y.nan_to_num(0, 0, 0).double().sum() for y in outputs[:2]]))
        if len(ends) > 1 and not torch.allclose(ends[0], ends.pop(), rtol=1e-6):
            raise RuntimeError(_CHANGED)
        return outputs

    def call(*inputs: Tensor) -> tuple[Tensor, ...]:
        if steps < LONG:
            return checkpoint(checked, *inputs, use_reentrant=False, early_stop=False)
        own = [x.detach().requires_grad_() for x in inputs]
        outputs = checked(*own)
        sources = _sources(outputs, closed_over) - set(own)
        return _Leg.apply(checked, outputs, len(inputs), *inputs, *sources)

    return call


def _sources(outputs: tuple[Tensor, ...], known: Collection[Tensor]) -> set[Tensor]:
    """The leaves and the `known` tensors at which the outputs' graph begins."""
    stops = {get_gradient_edge(tensor)[:2]: tensor for tensor in known}
    frontier: set[Any] = {get_gradient_edge(y)[:2] for y in outputs if y.requires_grad}
    seen = set(frontier)
    while frontier:
        ups = (up for edge in frontier if edge not in stops for up in edge[0].next_functions)
        frontier = {up for up in ups if up[0] is not None} - seen
        seen |= frontier
    leaves = {node.variable for node, _ in seen if hasattr(node, "variable")}
    return leaves | {tensor for edge, tensor in stops.items() if edge in seen}


class _Leg(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Function, outputs: Any, count: int, *tensors: Tensor) -> Any:
        ctx.function, ctx.sources = function, tensors[count:]
        ctx.save_for_backward(*tensors)
        return tuple(y.detach() for y in outputs)

    @staticmethod
    def backward(ctx: Any, *pulls: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(f"A job of {LONG} steps or more has first derivatives only")
        inputs = ctx.saved_tensors[: len(ctx.saved_tensors) - len(ctx.sources)]
        with torch.enable_grad(), contextlib.ExitStack() as hooks:
            for source in ctx.sources:
                if source.grad_fn is not None:  # else its own sources would get its share twice
                    stop = functools.partial(_without, source.output_nr)
                    hooks.enter_context(source.grad_fn.register_prehook(stop))
            own = [x.detach().requires_grad_() for x in inputs]
            outputs = ctx.function(*own)
            if not _sources(outputs, ctx.sources).issuperset(ctx.sources):
                raise RuntimeError(_CHANGED)
            sums = [(y * pull).sum() for y, pull in zip(outputs, pulls, strict=True)]
            return None, None, None, *gradients(torch.stack(sums), [*own, *ctx.sources], False)


def _without(place: int, pulls: Any) -> tuple[Tensor | None, ...]:
    return tuple(None if k == place else pull for k, pull in enumerate(pulls))
