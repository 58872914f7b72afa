"""Times, values and errors from a pandas frame."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Clock:
    """Dates or durations as a count of `unit` since `origin`."""

    origin: Any
    unit: pd.Timedelta

    def __call__(self, dates: Any) -> Any:
        """`t` for a date, or for a list of them."""
        if np.ndim(dates) == 0:
            return float(self([dates])[0])
        if isinstance(self.origin, pd.Timestamp):
            dates = pd.DatetimeIndex(dates)
            dates = dates if dates.tz else dates.tz_localize(self.origin.tz)
        else:
            dates = pd.TimedeltaIndex(dates)
        return np.array((dates - self.origin) / self.unit)

    @staticmethod
    def reads(times: Any) -> bool:
        """Whether these are dates or durations, and not yet numbers."""
        return np.asarray(times).dtype.kind not in "iuf"

    def dates(self, times: Any) -> pd.Index:
        """The inverse, for a list of times."""
        return self.origin + pd.Index(np.asarray(times, float)) * self.unit


def read(frame: Any, time: Any, values: Any, std: Any, unit: Any, origin: Any) -> tuple[Any, ...]:
    """The times, the values `(M, p)`, `std`, and the `Clock` if there is one."""
    frame = pd.DataFrame(frame)
    stamps = frame.index if time is None else pd.Index(frame[time])
    named = [name for name in (std if isinstance(std, list) else [std]) if isinstance(name, str)]
    if values is None:
        values = [name for name in frame.columns if name != time and name not in named]
    table = frame[values if isinstance(values, list) else [values]]
    std = frame[named] if named else std
    std = std.to_frame() if isinstance(std, pd.Series) and len(std) == len(frame) else std
    stamps = stamps.to_timestamp() if isinstance(stamps, pd.PeriodIndex) else stamps
    if stamps.hasnans:
        raise ValueError("Some rows have no time; drop them with `frame.dropna(subset=...)`")
    if not isinstance(stamps, pd.DatetimeIndex | pd.TimedeltaIndex):
        if not pd.api.types.is_numeric_dtype(stamps):
            raise TypeError(
                "The times are neither numbers nor dates; convert with `pd.to_datetime`"
            )
        if unit is not None or origin is not None:
            raise ValueError("`unit` and `origin` are for dates, but the times are numbers")
        return stamps, table, std, None
    if unit is None or isinstance(unit, int | float):
        raise ValueError('Dates need a `unit`, such as "1D", since rates and noise are per unit')
    if isinstance(stamps, pd.TimedeltaIndex):
        origin = pd.Timedelta(origin or 0)
    else:
        origin = stamps.min() if origin is None else pd.Timestamp(origin)
        origin = origin if origin.tz else origin.tz_localize(stamps.tz)
    clock = Clock(origin, pd.to_timedelta(f"1{unit}" if str(unit).isalpha() else unit))
    return clock(stamps), table, std, clock
