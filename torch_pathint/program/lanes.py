"""Replaying a program at any number of points.

A program holds the shapes of its recording, whose x is `(p, q, *batch, d)`. Other points are packed
into those p q lanes, and `vmap` runs over the packs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_pathint.program import operations
from torch_pathint.program.graph import Mark, Program, aten


def point_axis(shape: Sequence[int], points: torch.Size) -> int | None:
    """Where the axes of the points begin in a shape, or -1 if they are flattened into its first."""
    starts = (k for k in range(len(shape)) if tuple(shape[k : k + len(points)]) == points)
    return next(starts, -1 if shape and shape[0] == points.numel() else None)


def _by_point(value: Tensor, points: torch.Size) -> Tensor:
    """`(*points, J)`. A value without those axes belongs to every point."""
    if (first := point_axis(value.shape, points)) is None:
        return value.flatten().expand(*points, -1)
    axes = tuple(range(len(points)))
    value = value.movedim(tuple(first + k for k in axes), axes) if first > 0 else value
    return value.reshape(*points, -1)


def _mapped(
    program: Program, function: Callable[[Tensor], Sequence[Tensor]], x: Tensor, alone: bool = False
) -> list[Tensor]:
    """Apply a function of the recorded shape to x. With `alone`, each point fills a whole pack."""
    shape = program.arguments[1].shape
    x = x.expand(torch.broadcast_shapes(x.shape, shape[2:]))
    lead, flat = x.shape[: x.ndim + 2 - len(shape)], x.reshape(-1, *shape[2:])
    lanes, count = shape[0] * shape[1], len(flat)
    if alone:
        flat = flat.repeat_interleave(lanes, 0)
    packs = torch.cat([flat, flat[:1].expand(-len(flat) % lanes, *shape[2:])]).reshape(-1, *shape)
    found = torch.vmap(function, randomness="different")(packs)
    found = [value[:, 0, 0] if alone else value.flatten(0, 2)[:count] for value in found]
    return [value.reshape((*lead, *value.shape[1:])) for value in found]


def shares_draws(program: Program) -> bool:
    """Whether one of the program's random numbers would serve all the points of a call."""
    points = program.arguments[1].shape[:-1]
    return any(point_axis(draw.shape, points) is None for draw in program.draws)


def replay(
    program: Program, tail: tuple[int, ...], t: Tensor, x: Tensor, *data: Tensor
) -> list[Tensor]:
    """The values `(..., *tail)`, and the log-probability `(...)` of each point's discrete draws.

    Every point has draws of its own, and a normal draw has a gradient in its mean and scale.
    """
    points, draws = program.arguments[1].shape[:-1], {draw.node for draw in program.draws}

    def function(x: Tensor) -> tuple[Tensor, Tensor]:
        scores = [torch.zeros_like(x[..., 0])]

        def rule(k: int, op: Any, args: Any, kwargs: Any) -> Any:
            name = operations.name_of(op)
            if k not in draws:
                return op(*args, **kwargs)
            if op.overloadpacket is aten.normal and op is not aten.normal.float_float:
                mean, scale = (*args, 1.0)[:2]
                return mean + scale * torch.randn_like(mean + scale + _lane(x))
            if args and isinstance(args[0], Tensor):  # `vmap` repeats a draw from what it shares
                args = args[0] + _lane(x).to(args[0].dtype), *args[1:]
            drawn = op(*args, **kwargs)
            if name in operations.DRAWS and not op._schema.is_mutable:
                drawn = drawn.detach()
                scores.append(_by_point(operations.DRAWS[name](drawn, *args), points).sum(-1))
            return drawn

        return program(t, x, *data, rule=rule).expand(*points, *tail), sum(scores[1:], scores[0])

    return _mapped(program, function, x, shares_draws(program))


def _lane(x: Tensor) -> Tensor:
    """A zero that `vmap` maps over."""
    return x.new_zeros(())


def gaps(program: Program, marks: Sequence[Mark], t: Tensor, x: Tensor, *data: Tensor) -> Tensor:
    """`(..., J)`: functions of each point that change sign where the marks switch."""
    points = program.arguments[1].shape[:-1]

    def function(x: Tensor) -> list[Tensor]:
        found = (switch.gap() for switch in program.switches((t, x, *data), marks))
        return [torch.cat([_by_point(gap.to(x.dtype), points) for gap in found], -1)]

    return _mapped(program, function, x)[0]
