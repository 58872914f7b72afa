"""Why a run of steps left numbers that are not finite."""

import math
from collections.abc import Callable
from typing import NoReturn

import torch
from torch import Tensor

from torch_pathint.chain import Chain
from torch_pathint.errors import DivergenceError
from torch_pathint.model.model import check_finite

_HUGE = 1e6


@torch.no_grad()
def explain(
    chain: Chain, rows: Tensor, state: Tensor, noise: Callable[[int, Tensor], Tensor]
) -> NoReturn:
    """Walk the steps again, one by one, to name the function, the time and the state.

    `rows` are the steps' rows of `chain.times`, and `noise(k, state)` is the xi of the kth.
    """
    model, limit = chain.model, _HUGE * (1 + state.abs().max())
    for k, times in enumerate(rows):
        t, x = float(times[0] if chain.euler else times[0] - times[2] / 2), chain.position(state)
        if not x.abs().max() < limit:
            break
        for term in (model.drift, model.diffusion.term, model.reach):
            if term is not None:
                _check(term.name, term(times[0], x), t, x)
        xi = noise(k, state)
        state = chain.step(times, state, xi)[0]
        moved = chain.position(state)
        if model.drift is not None and moved.isnan().any():  # Heun's second look at the drift
            shock = model.diffusion.times(chain.amplitude(times, x), xi)
            guess = x + model.drift(times[0], x) * times[2] + shock
            _check("drift", model.drift(times[0], guess), t, guess)
        if model.potential is not None and moved.abs().max() < _HUGE * (1 + x.abs().max()):
            for end in (moved,) if chain.euler else (x, moved):
                rate = model.potential(times[1], end)
                check_finite(model.potential.name, rate, float(times[1]), end, allow=math.inf)
    raise DivergenceError(
        f"Paths overflowed by t = {t:.10g}. Use a shorter `dt`; if that does not help, "
        "`drift` drives the process itself to infinity"
    )


def _check(name: str, value: Tensor, t: float, x: Tensor) -> None:
    """An infinite drift or noise is an overflow, which a shorter step may cure; NaN is not."""
    check_finite(name, value.nan_to_num(math.nan, 0, 0), t, x)
