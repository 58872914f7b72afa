"""Modes that keep the host program's settings from reaching the library's own tensors."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext, _device_constructors


class OwnTensorsOnCpu(TorchFunctionMode):
    """Under a default device, a tensor that our code makes without naming one is on the CPU.

    Times, seeds and indices belong there. The user's functions keep the host's default, and so do
    the standard problems, which stand in for them.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or function not in _device_constructors():
            return function(*args, **kwargs)
        caller: Any = sys._getframe()
        while caller.f_code.co_name == "__torch_function__":
            caller = caller.f_back
        package, _, module = caller.f_globals.get("__name__", "").partition(".")
        if kwargs.get("device") is None and package == "torch_pathint" and module != "systems":
            converts = function is torch.as_tensor and isinstance(args[0], Tensor)
            kwargs = kwargs | {"device": args[0].device if converts else "cpu"}
        return function(*args, **kwargs)


class OrdinaryOperands(TorchFunctionMode):
    """Autograd cannot save a tensor made in inference mode, so an operation gets a copy of it."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        writes = name in _WRITERS or (name.endswith("_") and not name.endswith("__"))
        if writes and args and isinstance(args[0], Tensor) and args[0].is_inference():
            with torch.inference_mode():
                return function(*args, **kwargs)
        if torch.is_grad_enabled() and name != "__get__":
            args, kwargs = _ordinary(args), {key: _ordinary(v) for key, v in kwargs.items()}
        return function(*args, **kwargs)


_WRITERS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


def _ordinary(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_ordinary, value))
    return value.detach().clone() if isinstance(value, Tensor) and value.is_inference() else value


def needed_modes() -> list[TorchFunctionMode]:
    """Those that the host's settings call for, and that are not yet in force."""
    active = {type(mode) for mode in _get_current_function_mode_stack()}
    wanted = {
        OwnTensorsOnCpu: DeviceContext in active,
        OrdinaryOperands: torch.is_inference_mode_enabled(),
    }
    return [mode() for mode, needed in wanted.items() if needed and mode not in active]


def require_trainable(name: str, module: nn.Module) -> None:
    """Refuse parameters to which autograd would silently give no gradient."""
    for key, weight in module.named_parameters():
        if weight.requires_grad and weight.is_inference():
            raise ValueError(
                f"`{name}` has the parameter {key!r}, which was made under `torch.inference_mode` "
                "and so has no gradient. Make it outside that mode"
            )
