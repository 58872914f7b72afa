"""Conversion and checking of the numbers that users pass."""

import itertools
import math
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

MAX_NUMBERS = 2**31
_FLOATS = {  # the narrow ones, coarsest first, each with its name in NumPy
    torch.bfloat16: None,
    torch.float16: np.dtype("float16"),
    torch.float32: np.dtype("float32"),
}
_ROUNDING = 0.02  # the share of the gap between times that their rounding may reach


def as_tensor(name: str, data: Any) -> Tensor:
    """A tensor as it is; numbers, lists, NumPy and pandas as float64, with NaN for gaps."""
    if isinstance(data, Tensor):
        if data.is_complex():
            raise TypeError(f"`{name}` must be an array of real numbers: got {data.dtype}")
        return data if data.is_floating_point() else data.double()
    if (held := next((x for x in _leaves(data) if isinstance(x, Tensor)), None)) is not None:
        return torch.stack([as_tensor(name, item).to(held.device) for item in data])
    try:
        array = np.ma.asarray(data)
        if array.dtype.kind in "mMc":
            advice = "; convert dates to a count of days or seconds" * (array.dtype.kind != "c")
            raise TypeError(f"got {array.dtype}{advice}")
        if array.dtype == object and hasattr(data, "isna"):
            array = np.ma.array(np.where(data.isna(), np.nan, array))
        tensor = torch.from_numpy(np.ma.filled(array.astype(np.float64, order="C"), np.nan))
    except (TypeError, ValueError) as error:
        raise TypeError(f"`{name}` must be an array of real numbers: {error}") from None
    device = torch.get_default_device()
    return tensor if device.type == "meta" else tensor.to(device)  # "meta" would lose the numbers


def _leaves(data: Any) -> Iterator[Any]:
    """The numbers and arrays in nested lists."""
    if isinstance(data, list | tuple):
        for item in data:
            yield from _leaves(item)
    else:
        yield data


def needing_gradient(data: Any) -> list[Tensor]:
    """The tensors that require a gradient, in a tensor or in nested lists."""
    return [leaf for leaf in _leaves(data) if isinstance(leaf, Tensor) and leaf.requires_grad]


def snapshot(tensor: Tensor) -> Tensor:
    """A copy that passes gradients on, and that autograd can use wherever the original was made."""
    with torch.inference_mode(False), torch.enable_grad():
        if 0 in tensor.stride() and not tensor.requires_grad:
            return compact(tensor).clone().expand(tensor.shape)
        return tensor.clone()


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


def as_times(name: str, data: Any, since: float | None = None) -> Tensor:
    """A new float64 vector on the CPU, whatever the model's dtype and device.

    Times that rounding has spoilt are refused. `since` is the time that they follow, if known.
    """
    try:
        given = torch.atleast_1d(as_finite(name, data))
    except TypeError as error:
        raise TypeError(
            f"{error}. For dates, use `Observations.from_frame(..., unit=...)` and its `clock`"
        ) from None
    times = snapshot(given.detach().to("cpu", torch.float64))
    if times.ndim != 1:
        raise ValueError(f"`{name}` must have one axis, but has shape {tuple(times.shape)}")
    arrays = [x for x in _leaves(data) if type(x) not in (int, float, range)]
    dtypes = {x.dtype if isinstance(x, Tensor) else np.asarray(x).dtype for x in arrays}
    narrow = [kind for kind in _FLOATS if {kind, _FLOATS[kind]} & dtypes]
    if narrow and len(times):
        _check_floats(name, times.numpy(), torch.finfo(narrow[0]), since)
    if (times.abs() >= 2**53).any():
        _check_integers(name, [x.tolist() if hasattr(x, "tolist") else x for x in _leaves(data)])
    return times


def _check_floats(name: str, times: np.ndarray, kind: torch.finfo, since: float | None) -> None:
    """Refuse times whose dtype is too coarse for their gaps."""
    distinct = np.unique(times)
    repeats = len(distinct) < len(times)
    if len(distinct) == 1 and since is not None and abs(times[0] - since) > kind.eps * abs(since):
        distinct = np.sort([times[0], since])
    spacing = np.ldexp(kind.eps, np.frexp(distinct)[1] - 1) * (distinct != 0)
    shares = spacing[1:] / np.diff(distinct) if len(distinct) > 1 else spacing
    if spacing.max() > 1:  # even whole ticks of a clock are merged
        spoilt = repeats or shares.max() > _ROUNDING
    else:  # up to half of the gaps may lie between two roundings of one time
        whole = spacing.max() < 1 and not (times % 1).any()
        spoilt = not whole and np.quantile(shares, 1 / 3, method="lower") > _ROUNDING
    if spoilt:
        raise ValueError(
            f"`{name}` is {kind.dtype}, whose rounding near {np.abs(times).max():.6g} is to "
            f"multiples of {spacing.max():.3g}: too coarse for these times. Make them float64 or "
            "integers from the outset, or count them from a nearer origin"
        )


def _check_integers(name: str, times: list[Any]) -> None:
    """Refuse whole times that are too large for float64 to keep their gaps."""
    exact = sorted({t for t in _leaves(times) if isinstance(t, int)})
    for early, late in itertools.pairwise(exact):
        gap, rounded = late - early, float(late) - float(early)
        if abs(rounded - gap) > _ROUNDING * gap:
            raise ValueError(
                f"`{name}` has {early} and {late}, and rounding to float64 turns their gap of "
                f"{gap} into {rounded:.0f}. Subtract the first time while they are integers"
            )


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
