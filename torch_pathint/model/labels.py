"""pandas objects that belong together, matched by their labels."""

import re
from typing import Any

import torch

from torch_pathint.numerics.arrays import as_tensor


def labelled(data: Any) -> bool:
    """Whether this is a pandas `Series` or `DataFrame`."""
    return hasattr(data, "iloc")


def one_row(name: str, values: Any) -> Any:
    """The values at one time as a table, in which a series keeps its labels."""
    if labelled(values) and values.ndim == 1:
        return values.to_frame().T
    return torch.atleast_1d(as_tensor(name, values))[None]


def times_by_label(times: Any, values: Any) -> Any:
    """The times in the order of the rows of `values`, if both have labels."""
    if not (labelled(times) and labelled(values)):
        return times
    return _ordered("times", times, 0, values.index)


def std_by_label(std: Any, values: Any, *rows: Any) -> Any:
    """`std`, arranged to broadcast against `values`. `rows` are the labels that its rows go by."""
    columns = _columns(values)
    if not labelled(std):
        return std
    if std.ndim == 2:
        std = _by_column("std", std, 1, columns)
        std = _ordered("std", std, 0, *rows) if rows and len(std) > 1 else std
        return std.iloc[:, 0] if _axes(values) == 1 and std.shape[1] == 1 else std
    if columns is None and (_axes(values) > 1 or len(std) == 1):
        return std
    if columns is not None and _runs_along(std.index, columns, rows):
        return _ordered("std", std, 0, columns)
    std = _ordered("std", std, 0, *rows) if rows else std
    return std.to_frame() if _axes(values) == 2 else std


def cov_by_label(cov: Any, values: Any) -> Any:
    """`cov`, with its rows and columns in the order of the columns of `values`."""
    if not labelled(cov) or cov.ndim != 2 or cov.shape[0] != cov.shape[1]:
        return cov
    cov = _by_column("cov", cov, 0, _columns(values))
    return _by_column("cov", _by_column("cov", cov, 1, _columns(values)), 1, cov.index)


def _axes(values: Any) -> int:
    if isinstance(values, list | tuple):
        return 1 + (_axes(values[0]) if values else 0)
    return getattr(values, "ndim", 0)


def _columns(values: Any) -> Any:
    if not labelled(values):
        return None
    return (values.to_frame() if values.ndim == 1 else values).columns


def _runs_along(own: Any, columns: Any, rows: Any) -> bool:
    """Whether a series has an entry for each column, as against one for each row."""
    across = _among(columns, own).all(), len(own) == len(columns)
    down = max((_among(labels, own).all(), len(own) == len(labels)) for labels in rows)
    if _numbered(own):  # its labels then say less than its length
        across, down = across[::-1], down[::-1]
    if across == down and any(across) and len(columns) > 1 and len(rows[0]) > 1:
        raise ValueError(
            "`std` could go with the rows of `values` or with its columns. Name the columns and "
            "label `std` with those names, or give a frame like `values`"
        )
    return across > down


def _by_column(name: str, data: Any, axis: int, columns: Any) -> Any:
    """Errors may have names of their own, such as "y_error"; those go by position."""
    own = data.axes[axis]
    if columns is None:
        return data
    if _among(columns, own).any():
        return _ordered(name, data, axis, columns)
    for label, column in zip(own, columns, strict=False):
        if not _mentions(label, column) and any(_mentions(label, other) for other in columns):
            raise ValueError(
                f"`{name}` has {label!r} where `values` has {column!r}. Give it the same labels, "
                "or put its columns in the same order"
            )
    return data


def _mentions(label: Any, column: Any) -> bool:
    whole, part = (set(re.findall(r"[^\W_]+", str(text).casefold())) for text in (label, column))
    return isinstance(column, str | tuple) and part <= whole


def _ordered(name: str, data: Any, axis: int, *options: Any) -> Any:
    """`data` in the order of the first labels that it has. Mere row numbers go by position."""
    own, wanted = data.axes[axis], options[0]
    for labels in options[: 1 if _numbered(own) else None]:
        if own.equals(labels):
            return data
        if own.is_unique and _among(labels, own).all():
            return data.reindex(labels, axis=axis)
    if len(own) == len(wanted) and (_numbered(own) or _numbered(wanted)):
        return data
    absent = wanted[~_among(wanted, own)].tolist()
    cause = f"it lacks {absent[0]!r}" if absent else "some of its labels repeat"
    raise ValueError(
        f"The labels of `{name}` do not match those of `values`: {cause}. Give it the same "
        "labels, or use `.to_numpy()` to go by position"
    )


def _among(labels: Any, own: Any) -> Any:
    return labels.to_flat_index().isin(own.to_flat_index())


def _numbered(labels: Any) -> bool:
    return labels.name is None and labels.tolist() == list(range(len(labels)))
