"""A long recursion that forgets its start, run as many segments at once."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_ROUNDS = 8
_LOOK = 4  # steps between comparisons
State = Sequence[Tensor]


def in_segments(
    step: Callable[..., State],
    inputs: Sequence[Tensor],
    first: Tensor,
    guess: Tensor,
    agree: Callable[[Tensor, Tensor], bool],
) -> list[Tensor] | None:
    """The results of `x, *rest = step(x, *row)` for each row of the inputs, from x = `first`.

    `step` takes segments on a leading axis. They start from `guess`, and then each from the end of
    the one before, until the states `agree` with the last round's. Derivatives have then settled
    too, provided that `guess` is far from right. None if that takes too many rounds.
    """
    count = len(inputs[0])
    length = math.isqrt(count)
    places = torch.arange(math.ceil(count / length) * length).view(-1, length).clamp(max=count - 1)
    table = list(zip(*(field[places.T].unbind() for field in inputs), strict=True))
    found: list[State] = []
    ends = guess.expand(len(places), *first.shape)
    for attempt in range(_ROUNDS):
        x = torch.cat([first[None], ends[:-1]])
        for k, row in enumerate(table):
            state = step(x, *row)
            x = state[0]
            settled = attempt and k % _LOOK == 0 and agree(x, found[k][0])
            found[k : k + 1] = [state]
            if settled:
                return [torch.stack(f, 1).flatten(0, 1)[:count] for f in zip(*found, strict=True)]
        ends = x
    return None
