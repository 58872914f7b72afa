"""Times, values and errors from a pandas frame."""

import difflib
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch

from torch_pathint.model.clock import Clock
from torch_pathint.model.labels import labelled, std_by_label
from torch_pathint.numerics.arrays import as_tensor

_NAME = str | tuple  # of a column of errors, where a number is an error itself
_TIME_NAME = re.compile(r"t|(?i:(time|date|datetime|timestamp|year|month|week|day|hour)s?)")
_UNNAMED = r"Unnamed: \d+"
_ID_NAME = re.compile(rf"{_UNNAMED}|.*[a-z](Id|ID)|(?i:(.*[ _.])?id|subject|patient|group|series)")
_DATE_TEXT = r"\s*\d{1,4}[-/. ](\d{1,2}|[A-Za-z]{3,})[-/. ]\d{1,4}"
_DATE_KINDS = {"datetime64", "datetime", "date", "timedelta64", "timedelta", "period"}


def read(frame: Any, time: Any, values: Any, std: Any, unit: Any, origin: Any) -> tuple[Any, ...]:
    """The times, the values `(M, p)`, `std`, and the `Clock` if there is one."""
    frame = pd.DataFrame(frame)
    if frame.empty:
        raise ValueError(f"The frame is empty: it has shape {frame.shape}")
    parts = list(std.values()) if isinstance(std, Mapping) else _listed(frame, std, (list, tuple))
    named = [part for part in parts if isinstance(part, _NAME)]
    errors = {name: _numbers(frame, name) for name in named}
    names = _value_names(frame, values, [time, *named])
    stamps = _stamps(frame, time, [] if values is None else [*names, *named])
    if values is None:
        _refuse_identifiers(frame, names, time, stamps)
    table = pd.concat([_numbers(frame, name) for name in names], axis=1)
    if errors or isinstance(std, Mapping):
        std = _errors(std if isinstance(std, Mapping) else parts, errors, names, len(frame))
    if labelled(std):
        std = as_tensor("std", std_by_label(std, table, table.index, stamps))
    if stamps.hasnans:
        blank = stamps.isna()
        if blank.all() or table[blank].notna().any(axis=None):
            raise ValueError(
                f"Some rows have no time, such as row {frame.index[blank][0]}; drop them with "
                "`frame.dropna(subset=...)`"
            )
        table.loc[blank], stamps = float("nan"), stamps.fillna(stamps[~blank][0])
    stamps = stamps.to_timestamp() if isinstance(stamps, pd.PeriodIndex) else stamps
    stamps = pd.to_datetime(stamps) if stamps.inferred_type == "date" else stamps
    if isinstance(stamps, pd.DatetimeIndex | pd.TimedeltaIndex):
        clock = Clock.of(stamps, unit, origin)
        return clock(stamps), table, std, clock
    if not pd.api.types.is_numeric_dtype(stamps):
        row = stamps.to_series().astype(str).str.match(r"\s*[-+.]?\d").argmin()  # such as "Total"
        raise TypeError(
            f"The times, such as {stamps[row]!r} in row {frame.index[row]}, are neither numbers "
            "nor dates; convert with `pd.to_datetime` or `pd.to_numeric`"
        )
    if unit is not None or origin is not None:
        raise ValueError("`unit` and `origin` are for dates, but the times are numbers")
    return stamps, table, std, None


def _listed(frame: pd.DataFrame, given: Any, kinds: Any) -> list[Any]:
    """One entry or several, as a list. A tuple may be one name with several levels."""
    one_name = isinstance(given, tuple) and frame.columns.nlevels == len(given) > 1
    one_name = one_name and not any(isinstance(part, tuple) for part in given)
    return list(given) if isinstance(given, kinds) and not one_name else [given]


def _column(frame: pd.DataFrame, name: Any) -> pd.Series:
    if not pd.api.types.is_hashable(name):
        raise TypeError(f"A column is given by its name, not by a {type(name).__name__}")
    if name not in frame.columns:
        own = {str(label).strip().casefold(): label for label in frame.columns}
        near = difflib.get_close_matches(str(name).strip().casefold(), own, 1)
        hint = f"Did you mean {own[near[0]]!r}? " if near else ""
        if frame.shape[1] == 1 and re.search("[;,|\t]", str(frame.columns[0])):
            hint = "Was the file read with the right `sep`? "
        raise ValueError(
            f"The frame has no column {name!r}. {hint}Its columns are {frame.columns[:20].tolist()}"
        )
    if (column := frame[name]).ndim > 1:
        raise ValueError(
            f"{name!r} names several columns, {column.columns.tolist()}; rename them, or give "
            "every level of the name"
        )
    return column


def _numbers(frame: pd.DataFrame, name: Any) -> pd.Series:
    column = _column(frame, name)
    if pd.api.types.is_numeric_dtype(column):
        return column
    numbers = pd.to_numeric(column.astype(object), errors="coerce")
    if len(bad := column[numbers.isna() & column.notna()]):
        raise TypeError(
            f"Column {name!r} must hold numbers, but has {bad.iloc[0]!r} in row {bad.index[0]}. "
            "Name the columns to use in `values`, or read the file with the right `na_values`, "
            "`decimal` and `thousands`"
        )
    return numbers


def _value_names(frame: pd.DataFrame, values: Any, used: list[Any]) -> list[Any]:
    if values is None:
        blank = frame.loc[:, frame.isna().all()].filter(regex=_UNNAMED)  # a trailing separator
        names = [name for name in frame.columns if name not in (*used, *blank)]
    else:
        names = _listed(frame, values, (list, tuple, range, pd.Index, np.ndarray))
    if not names:
        raise ValueError(f"No column is left for `values` among {frame.columns.tolist()}")
    return names


def _stamps(frame: pd.DataFrame, time: Any, data: list[Any]) -> pd.Index:
    """The time of each row. The columns in `data` are known to be something else."""
    index = frame.index
    if time is None and index.nlevels > 1:
        raise ValueError(
            f"The frame has a MultiIndex with levels {list(index.names)}. Select one series with "
            "`frame.xs(...)`, or name the level of the times in `time`"
        )
    if time is None and index.name is None and pd.api.types.is_integer_dtype(index):
        for name, column in frame.items():
            if name not in data and frame.shape[1] > 1 and _holds_times(name, column):
                raise ValueError(
                    f"`time` is left out, so row numbers would be the times, though column "
                    f"{name!r} seems to hold them. Give `time={name!r}`, or else name the index "
                    "with `frame.rename_axis(...)`"
                )
    if time is None:
        return index.infer_objects()
    if isinstance(time, str) and time in index.names and time not in frame:
        return index.get_level_values(time)
    if (column := _column(frame, time)).dtype == "float16":  # which no index can hold
        raise ValueError(f"The rounding of float16 is too coarse for times; {time!r} needs float64")
    return pd.Index(column).infer_objects()


def _holds_times(name: Any, column: pd.Series) -> bool:
    kind = pd.api.types.infer_dtype(column)
    if kind == "string" and column.str.match(_DATE_TEXT).any():
        return True
    return kind in _DATE_KINDS or bool(_TIME_NAME.fullmatch(str(name).strip()))


def _refuse_identifiers(frame: pd.DataFrame, names: list[Any], time: Any, stamps: pd.Index) -> None:
    """With `values` left out, what tells the series of a long table apart would be a value."""
    index, found = frame.index, []
    if len(names) > 1:
        found += [name for name in names if _ID_NAME.fullmatch(str(name).strip())]
        found += [name for name in names if _splits(_column(frame, name), stamps)]
    if index.nlevels > 1 and stamps.has_duplicates:
        found += [level for level in index.names if level != time]
    if found:
        raise ValueError(
            f"{found[0]!r} seems to identify the rows or series of a long table. Name the observed "
            "columns in `values`, and make one `Observations` for each series, with `frame.groupby`"
        )


def _splits(column: pd.Series, stamps: pd.Index) -> bool:
    """Whether a column parts the rows into series: times repeat, or restart, only between them."""
    if stamps.is_unique and stamps.is_monotonic_increasing:
        return False
    if column.hasnans or (pd.api.types.is_float_dtype(column) and (column % 1).any()):
        return False
    group, rank = pd.factorize(column)[0], pd.factorize(stamps, sort=True)[0]
    if not 0 < group.max() < len(group) // 2:
        return False
    if stamps.has_duplicates:
        return pd.MultiIndex.from_arrays([group, rank]).is_unique
    changes, restarts = group[1:] != group[:-1], rank[1:] < rank[:-1]
    return changes.sum() == group.max() and not (restarts & ~changes).any()


def _errors(parts: Any, columns: dict[Any, pd.Series], names: list[Any], rows: int) -> Any:
    """`std` as a table, from a column's name or a number for each value."""
    if isinstance(parts, Mapping):
        if absent := [name for name in names if name not in parts]:
            raise ValueError(f"`std` has no entry for the column {absent[0]!r}")
        parts = [parts[name] for name in names]
    if len(parts) not in (1, len(names)):
        raise ValueError(f"`std` has {len(parts)} entries for the {len(names)} columns {names}")
    found = [as_tensor("std", columns[part] if isinstance(part, _NAME) else part) for part in parts]
    if any(part.shape not in ((), (1,), (rows,)) for part in found):
        raise ValueError("Each entry of `std` must be a column's name or a number")
    return torch.stack([part.to(found[0].device).expand(rows) for part in found], -1)
