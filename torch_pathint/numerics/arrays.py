"""Conversion and checking of the numbers that users pass."""

import math
import numbers
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

MAX_NUMBERS = 2**31


def as_tensor(name: str, data: Any) -> Tensor:
    """A tensor as it is; numbers, lists, NumPy and pandas as float64, with NaN for gaps."""
    if isinstance(data, Tensor):
        return data if data.is_floating_point() else data.double()
    if isinstance(data, list | tuple) and _holds_tensor(data):
        return torch.stack([as_tensor(name, item) for item in data])
    try:
        array = np.ma.asarray(data)
        if array.dtype.kind in "mMc":
            raise TypeError(f"got {array.dtype}; convert dates to a count of days or seconds")
        if array.dtype == object and hasattr(data, "isna"):
            array = np.ma.array(np.where(data.isna(), np.nan, array))
        return torch.from_numpy(np.ma.filled(array.astype(np.float64, order="C"), np.nan))
    except (TypeError, ValueError) as error:
        raise TypeError(f"`{name}` must be an array of real numbers: {error}") from None


def _holds_tensor(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return any(_holds_tensor(item) for item in data)
    return isinstance(data, Tensor)


def as_finite(name: str, data: Any) -> Tensor:
    """`as_tensor`, refusing NaN and infinities."""
    tensor = as_tensor(name, data)
    if not tensor.isfinite().all():
        raise ValueError(f"`{name}` must be finite; remove or replace its NaN or infinite entries")
    return tensor


def in_own_dtype(name: str, data: Any) -> Tensor:
    """`as_finite`, as float32 or float64 if the data say which, and else in the default dtype."""
    tensor, dtype = as_finite(name, data), str(getattr(data, "dtype", "")).lower()
    if dtype == "float32":
        return tensor.float()
    return tensor if "float" in dtype else tensor.to(torch.get_default_dtype())


def as_times(name: str, data: Any) -> Tensor:
    """A float64 vector on the CPU, whatever the model's dtype and device."""
    times = torch.atleast_1d(as_finite(name, data)).detach().to("cpu", torch.float64)
    if times.ndim != 1:
        raise ValueError(f"`{name}` must have one axis, but has shape {tuple(times.shape)}")
    return times


def compact(tensor: Tensor) -> Tensor:
    """The view that undoes `expand`."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def attach(module: nn.Module, name: str, value: Any) -> None:
    """Store a value so that it follows `module.to` and stays the caller's own object."""
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        module.register_buffer(name, value)
    else:
        setattr(module, name, value)


def positive(name: str, value: Any) -> float:
    """The value as a float, which must be finite and above zero."""
    if not isinstance(value, numbers.Real | Tensor) or not 0 < float(value) < math.inf:
        raise ValueError(f"`{name}` must be a positive number, not {value!r}")
    return float(value)


def fraction(name: str, value: Any) -> float:
    """The value as a float, which must lie strictly between 0 and 1."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) < 1:
        raise ValueError(f"`{name}` must be a number between 0 and 1, not {value!r}")
    return float(value)


def count(name: str, value: Any, least: int = 1) -> int:
    """The value as an int; a whole float such as 1e5 is accepted."""
    if not isinstance(value, numbers.Real) or float(value) < least or value % 1:
        raise ValueError(f"`{name}` must be a whole number of at least {least}, not {value!r}")
    return int(float(value))


def one_of(name: str, value: Any, options: tuple[Any, ...]) -> None:
    """Refuse a value that is not among the options."""
    if value not in options:
        raise ValueError(f"`{name}` must be one of {options}, not {value!r}")


def check_size(what: str, size: int, remedy: str, limit: int = MAX_NUMBERS) -> None:
    """Refuse a job before it allocates more than `limit` numbers."""
    if size > limit:
        raise ValueError(
            f"{what} would take {size:.3g} numbers; the limit is {limit:.3g}. {remedy}"
        )
