"""Dates and durations, as numbers."""

import datetime
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

_DAY = pd.Timedelta(days=1)
_PLAIN_DATE = re.compile(  # the year comes first, or is written out beside the month's name
    r"\s*(\d{4}|\d{8})(\D|$)|(?=.*\d{4}).*(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)", re.I
)
_NO_LENGTH = re.compile(r"^[^A-Za-z:]*$|MS|^P[^T]*[MY]")  # pandas would read ns, ms and minutes


@dataclass(frozen=True)
class Clock:
    """Dates or durations as a count of `unit` since `origin`.

    With `calendar` it follows the local clock, on which every day has the same length.
    """

    origin: Any
    unit: pd.Timedelta
    calendar: bool = False

    @classmethod
    def of(cls, stamps: pd.Index, unit: Any, origin: Any) -> "Clock":
        """The clock for these dates or durations."""
        length = _length(unit)
        if isinstance(stamps, pd.TimedeltaIndex):
            return cls(_duration("origin", origin or datetime.timedelta()), length)
        origin = stamps.min() if origin is None else _date("origin", origin, stamps.tz)
        local = stamps.tz_localize(None)
        in_days = not length % _DAY and not (isinstance(unit, str) and "h" in unit.lower())
        daily = in_days and (local - local.normalize()).nunique() == 1
        return cls(origin, length, daily and stamps.tz is not None)

    def __call__(self, dates: Any) -> Any:
        """`t` for a date, or for a list of them."""
        if np.ndim(dates) == 0:
            return float(self([dates])[0])
        stamps, origin = pd.Index(dates), self.origin
        if isinstance(origin, pd.Timedelta):
            if not isinstance(stamps, pd.TimedeltaIndex):
                stamps = pd.TimedeltaIndex([_duration("times", each) for each in dates])
        elif not isinstance(stamps, pd.DatetimeIndex) or stamps.tz != origin.tz:
            read = [_date("times", each, origin.tz) for each in dates]
            stamps = pd.DatetimeIndex(read, tz=origin.tz)
        if self.calendar:
            stamps, origin = stamps.tz_localize(None), origin.tz_localize(None)
        return np.array((stamps - origin) / self.unit)

    @staticmethod
    def reads(times: Any) -> bool:
        """Whether these are dates or durations, and not yet numbers."""
        if isinstance(times, Tensor):
            return False
        first = next(iter(times), 0) if pd.api.types.is_list_like(times) else times
        kinds = str, datetime.date, datetime.timedelta, pd.Period, np.datetime64, np.timedelta64
        return isinstance(first, kinds)

    def dates(self, times: Any) -> Any:
        """The inverse, for a time or a list of them."""
        if np.ndim(times) == 0:
            return self.dates([float(times)])[0]
        passed = pd.Index(np.asarray(times, float)) * self.unit
        if not self.calendar:
            return self.origin + passed
        local = self.origin.tz_localize(None) + passed
        return local.tz_localize(self.origin.tz, ambiguous=True, nonexistent="shift_forward")


def _length(unit: Any) -> pd.Timedelta:
    if unit is None or pd.api.types.is_integer(unit) or pd.api.types.is_float(unit):
        raise ValueError('Dates need a `unit`, such as "1D", since rates and noise are per unit')
    unit = getattr(unit, "freqstr", unit)
    length = _duration("unit", f"1{unit}" if isinstance(unit, str) and unit.isalpha() else unit)
    if not length > pd.Timedelta(0):
        raise ValueError(f'`unit` must be a positive duration, such as "1D", not {unit!r}')
    return length


def _duration(name: str, value: Any) -> pd.Timedelta:
    error = ValueError(
        f'`{name}` must be a duration of fixed length, such as "1D" or "15min", not {value!r}. '
        'For months or years, give their mean: "30.436875D" or "365.2425D"'
    )
    text = isinstance(value, str) and not _NO_LENGTH.search(value)
    if not (text or isinstance(value, datetime.timedelta | np.timedelta64)):
        raise error
    try:
        return pd.Timedelta(value)
    except ValueError:
        raise error from None


def _date(name: str, value: Any, zone: Any) -> pd.Timestamp:
    """The date in that time zone, which is taken for its own if it names none."""
    value = str(value) if isinstance(value, str) else value
    if isinstance(value, str) and not _PLAIN_DATE.match(value):
        raise ValueError(
            f"`{name}` has {value!r}, which is no date, or one whose day and month are ambiguous. "
            'Write year-month-day, as in "2021-04-13", or use `pd.to_datetime(..., format=...)`'
        )
    if not isinstance(value, str | datetime.date | np.datetime64 | pd.Period):
        raise TypeError(f'`{name}` must be a date, such as "2021-01-01", not {value!r}')
    date = value.to_timestamp() if isinstance(value, pd.Period) else pd.Timestamp(value)
    if date.tz is not None and zone is None:
        raise ValueError(
            f"`{name}` has a time zone, but the observations' dates have none. Give both one, with "
            "`tz_localize`"
        )
    return date.tz_localize(zone) if date.tz is None else date.tz_convert(zone)
