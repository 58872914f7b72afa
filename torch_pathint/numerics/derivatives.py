"""Derivatives at many independent points at once.

The points do not interact, so one reverse pass over their sum gives every gradient, and one more
pass per coordinate gives every Hessian. That is several times faster than `vmap(hessian)`.
"""

import contextlib
import warnings
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from torch_pathint.errors import GradientError
from torch_pathint.numerics.host import needed_modes
from torch_pathint.numerics.matrices import eye

_BATCHED_NUMBERS = 2**17  # in the rows of a Jacobian that share one pass, to spare its overhead


@contextlib.contextmanager
def autograd_available() -> Iterator[None]:
    """What every public call runs in, so that the host's settings change no answer.

    Inference mode, in which every derivative would silently be zero, becomes `no_grad`. A default
    device applies to the user's tensors alone.
    """
    enabled = torch.is_grad_enabled()
    with contextlib.ExitStack() as stack:
        for mode in needed_modes():
            stack.enter_context(mode)
        with torch.inference_mode(False), torch.set_grad_enabled(enabled):
            yield


def variable(x: Tensor) -> Tensor:
    """A copy of `x` to differentiate by, which stays connected to the graph that made `x`."""
    return x.view_as(x) if x.requires_grad else x.detach().requires_grad_()


def tangent(value: Tensor) -> Tensor:
    """Zeros with the gradient of `value`."""
    return value - value.detach()


def gradients(
    value: Tensor, inputs: Sequence[Tensor], graph: bool, weights: Tensor | None = None
) -> Sequence[Tensor]:
    """The gradients of `(weights * value).sum()`, zero if constant; differentiable if `graph`."""
    if not value.requires_grad:
        return [torch.zeros_like(x) for x in inputs]
    weights = torch.ones_like(value) if weights is None else weights
    found = torch.autograd.grad(value, inputs, weights, True, create_graph=graph, allow_unused=True)
    return [torch.zeros_like(x) if g is None else g for g, x in zip(found, inputs, strict=True)]


def random_slopes(values: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """How fast each value changes as the inputs move in one random direction."""
    pulls = torch.zeros_like(values, requires_grad=True)
    stream = torch.Generator(values.device).manual_seed(0)
    change = sum(
        (slope.to(values) * values.new_empty(slope.shape).normal_(generator=stream)).sum()
        for slope in gradients(values, inputs, True, pulls)
    )
    return gradients(torch.as_tensor(change), [pulls], False)[0]


def jacobians(vector: Tensor, inputs: Sequence[Tensor], graph: bool) -> list[Tensor]:
    """`d vector[..., i] / d input[..., j]` at `[..., i, j]`, for each input."""
    if (d := vector.shape[-1]) == 1:
        return [g.unsqueeze(-2) for g in gradients(vector, inputs, graph)]

    def row(unit: Tensor) -> Sequence[Tensor]:
        return gradients(vector, inputs, graph, unit.expand_as(vector))

    at_once = _BATCHED_NUMBERS // max(1, vector.numel())
    if min(d, at_once) > 3 and not torch.compiler.is_compiling():
        # Not every operation's backward pass can be batched, and a slow one warns.
        with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            found = torch.vmap(row, chunk_size=at_once)(eye(vector))
            return [part.movedim(0, -2).contiguous() for part in found]
    return [torch.stack(rows, -2) for rows in zip(*map(row, eye(vector).unbind()), strict=True)]


def taylor(function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The value `(...)`, gradient `(..., d)` and Hessian `(..., d, d)` of a scalar function."""
    graph = torch.is_grad_enabled()
    with torch.enable_grad():
        x = variable(x)
        value = function(x)
        (gradient,) = gradients(value, [x], True)
        (hessian,) = jacobians(gradient, [x], graph)
    return (value, gradient, hessian) if graph else (value.detach(), gradient.detach(), hessian)


def linearise(function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    """The value `(..., p)` and Jacobian `(..., p, d)` of a vector function."""
    graph = torch.is_grad_enabled()
    with torch.enable_grad():
        x = variable(x)
        value = function(x)
        (jacobian,) = jacobians(value, [x], graph)
    return value if graph else value.detach(), jacobian


def _edges(tensors: Iterable[Tensor]) -> dict[Any, Tensor]:
    return {get_gradient_edge(tensor)[:2]: tensor for tensor in tensors if tensor.requires_grad}


def _behind(edges: Iterable[Any], stops: Container[Any] = ()) -> set[Any]:
    """The edges of the graph that a gradient reaches from these."""
    frontier, seen = set(edges), set[Any]()
    while frontier:
        ups = (up for edge in frontier if edge not in stops for up in edge[0].next_functions)
        frontier = {up for up in ups if up[0] is not None} - seen
        seen |= frontier
    return seen


def sources(outputs: Iterable[Tensor], known: Iterable[Tensor] = ()) -> set[Tensor]:
    """The leaves and the `known` tensors at which the outputs' graph begins."""
    ends, stops = _edges(outputs), _edges(known)
    seen = {*ends, *_behind(ends, stops)}
    leaves = {node.variable for node, _ in seen if hasattr(node, "variable")}
    return leaves | {tensor for edge, tensor in stops.items() if edge in seen}


def independent(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The tensors themselves or, if one was computed from another, the leaves behind them all.

    An adjoint solve differentiates by each of its parameters, so it would count twice what
    reaches one of them through another.
    """
    edges = _edges(tensors)
    return list(edges.values() if _behind(edges).isdisjoint(edges) else sources(edges.values()))


def refuse_gradient(value: Tensor, order: int, reason: str) -> Tensor:
    """The same value, but asking for its derivatives of that order (1 or 2) raises."""
    if not value.requires_grad:
        return value

    def check(_: Tensor) -> None:
        if order == 1 or torch.is_grad_enabled():  # grad mode is on under create_graph=True
            raise GradientError(reason)

    value = value.clone()
    value.register_hook(check)
    return value
