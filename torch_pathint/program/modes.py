"""Two small changes to how a user's function runs, for states at or beyond its domain's edge."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_POWERS = torch.pow, Tensor.pow, Tensor.__pow__
_ROOTS = torch.sqrt, Tensor.sqrt


class FiniteRoots(TorchFunctionMode):
    """The root of an exact zero has slope zero, as a state that is held on a bound requires."""

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        fractional = call in _POWERS and len(args) == 2 and isinstance(args[0], Tensor)
        if fractional and not isinstance(args[1], Tensor):
            fractional = 0 < args[1] < 1
        if kwargs or not (fractional or call in _ROOTS):
            return call(*args, **(kwargs or {}))
        zero = args[0] == 0
        if fractional:
            zero = zero & (args[1] > 0) & (args[1] < 1)
        return torch.where(zero, 0, call(torch.where(zero, 1, args[0]), *args[1:]))


class LateValidation(TorchFunctionMode):
    """A distribution's checks of its arguments all pass, and what they saw is kept in `valid`."""

    def __init__(self) -> None:
        super().__init__()
        self.valid: list[Tensor] = []

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(call, "__name__", "") != "_is_all_true":
            return call(*args, **(kwargs or {}))
        self.valid.append(args[0])
        return True
