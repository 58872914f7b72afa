"""A recursion over time in logarithmic depth and linear work."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Steps = TypeVar("Steps", bound=tuple[Any, ...])
State = TypeVar("State", bound=tuple[Tensor, ...])


def each(function: Callable[..., Tensor], *records: Any) -> Any:
    """Apply a function field by field to named tuples of tensors, which may be nested."""
    found = [
        each(function, *fields) if isinstance(fields[0], tuple) else function(*fields)
        for fields in zip(*records, strict=True)
    ]
    return type(records[0])(*found)


def rows(record: Steps, index: int | slice | Tensor) -> Steps:
    """Index every field along time."""
    return each(lambda field: field[index], record)


def joined(*parts: Tensor) -> Tensor:
    """Concatenate along time, and broadcast along the other axes."""
    if len(shapes := {part.shape[1:] for part in parts}) == 1:
        return torch.cat(parts)
    shape = torch.broadcast_shapes(*shapes)
    return torch.cat([part.expand(-1, *shape) for part in parts])


def interleave(even: Tensor, odd: Tensor) -> Tensor:
    """Rows `even[0], odd[0], even[1], ...`."""
    merged = odd.new_empty(len(even) + len(odd), *odd.shape[1:])
    merged[0::2], merged[1::2] = even, odd
    return merged


def scan(
    steps: Steps,
    initial: State,
    compose: Callable[[Steps, Steps], Steps],
    apply: Callable[[Steps, State], State],
) -> State:
    """All n + 1 states of `state = apply(step, state)` over n steps.

    Time is the first axis of every field, and has length 1 in `initial`. `compose(a, b)` is the
    single step that does `a` and then `b`. Solving the recursion for pairs of steps gives every
    other state, and one more application fills in the rest.
    """
    n = len(steps[0])
    if n <= 4:  # too few for pairing to save operations
        states = [initial]
        for k in range(n):
            states.append(apply(rows(steps, slice(k, k + 1)), states[-1]))
        return each(lambda *fields: torch.cat(fields), *states)
    firsts = rows(steps, slice(0, None, 2))
    pairs = compose(rows(firsts, slice(n // 2)), rows(steps, slice(1, None, 2)))
    even = scan(pairs, initial, compose, apply)
    return each(interleave, even, apply(firsts, rows(even, slice((n + 1) // 2))))
