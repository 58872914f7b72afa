"""Measurements of the path at given times."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torch_pathint.model.labels import cov_by_label, labelled, std_by_label, times_by_label
from torch_pathint.numerics.arrays import (
    as_tensor,
    as_times,
    attach,
    compact,
    needing_gradient,
    snapshot,
)
from torch_pathint.numerics.matrices import semidefinite


class Observations(nn.Module):
    """Values y that weigh a path by p(y | x(t)), by default N(y; operator(t, x), std^2).

    Args:
        times: `(M,)`, in any order. They may repeat.
        values: `(M, *batch, p)`, or `(M,)` for one scalar series. NaN is missing.
        std: broadcasts against `values` as given; a frame's one column may also take `(M,)`.
            Zero is an exact observation.
        cov: in place of `std`; broadcasts to `(M, *batch, p, p)`.
        operator: `(t, x) -> (..., p)`, by default the identity.
        log_likelihood: `(t, x, y) -> (...)`, in place of the Gaussian; `y` is `(*batch, p)`.
            If it returns one term per component, `(..., p)`, single components may be missing.

    Lists, NumPy arrays and pandas objects are accepted, and the last are matched by label. The
    data are copied. A `Parameter`, a tensor that requires a gradient, and a single error for all
    observations stay the caller's own, and are read afresh by each call.

    >>> Observations([0.5, 1.2], [-0.8, 0.4], std=0.2)
    Observations(times=2, batch=(), components=1)
    """

    values: Tensor
    std: Tensor | None
    cov: Tensor | None
    operator: Callable[..., Tensor] | None
    log_likelihood: Callable[..., Tensor] | None
    clock: Any = None  # from `from_frame`, if the times were dates

    def __init__(
        self,
        times: Any,
        values: Any,
        *,
        std: Any = None,
        cov: Any = None,
        operator: Callable[..., Tensor] | None = None,
        log_likelihood: Callable[..., Tensor] | None = None,
    ) -> None:
        super().__init__()
        rows = [data.index for data in (values, times) if labelled(data)][:1]
        self.times = as_times("times", times_by_label(times, values))
        self.fixed = needing_gradient(times)  # no gradient can reach these
        attach(self, "values", _kept(torch.atleast_1d(as_tensor("values", values))))
        std, cov = std_by_label(std, values, *rows), cov_by_label(cov, values)
        for name, given in (("std", std), ("cov", cov)):
            error = None if given is None else as_tensor(name, given)
            attach(self, name, None if error is None else _kept(error, len(self.times)))
        self.one_column = labelled(values) and values.shape[1:] == (1,)
        for name, function in (("operator", operator), ("log_likelihood", log_likelihood)):
            if function is not None and not callable(function):
                raise TypeError(f"`{name}` must be a function, such as `lambda t, x: x[..., :1]`")
            setattr(self, name, function)

        if sum(option is not None for option in (std, cov, log_likelihood)) != 1:
            raise ValueError("Give exactly one of `std`, `cov` and `log_likelihood`")
        if operator is not None and log_likelihood is not None:
            raise ValueError(
                "`log_likelihood` receives the state itself; apply `operator` inside it"
            )
        if len(self.values) != len(self.times):
            raise ValueError(
                f"`values` has {len(self.values)} rows for {len(self.times)} `times`; "
                "put time on the first axis"
            )
        if self.values.isinf().any():
            raise ValueError("`values` holds an infinity; mark a missing value with NaN")
        self.noise()

    @classmethod
    def from_frame(
        cls,
        frame: Any,
        time: Any = None,
        values: Any = None,
        *,
        unit: Any = None,
        origin: Any = None,
        **errors: Any,
    ) -> "Observations":
        """The observations in a pandas `DataFrame` or `Series`.

        Args:
            time: the column or index level of the times; None is the index.
            values: a column or a list of them; None is all that are not used otherwise.
            unit: for dates or durations, the length of one unit of `t`, such as "1D" or "15min".
            origin: the date of t = 0; None is the earliest. `clock` converts other dates.
            errors: as for the constructor. `std` may also name a column, or be a list or a
                dictionary with a name or a number for each value.

        >>> import pandas as pd
        >>> series = pd.Series([1.0, 2.0], pd.to_datetime(["2020-01-01", "2020-01-15"]))
        >>> Observations.from_frame(series, unit="7D", std=0.1).times.tolist()
        [0.0, 2.0]
        """
        from torch_pathint.model.frames import read  # pandas is slow to import

        times, table, errors["std"], clock = read(
            frame, time, values, errors.get("std"), unit, origin
        )
        seen = cls(times, table, **errors)
        seen.clock = clock
        return seen

    @property
    def table(self) -> Tensor:
        """The values as `(M, *batch, p)`."""
        return self.values[:, None] if self.values.ndim == 1 else self.values

    def noise(self) -> Tensor | None:
        """The checked `std` as `(M, *batch, p)`, or `cov` as `(M, *batch, p, p)`.

        A missing component is given unit variance and no correlation.
        """
        seen = ~self.table.isnan()
        complete = bool(seen.all())
        if self.std is not None:
            std = self.std[:, None] if self.one_column and self.std.ndim == 1 else self.std
            std = _broadcast("std", std.to(seen.device), self.values.shape)
            std = std[:, None] if std.ndim == 1 else std
            std = std if complete else torch.where(seen, std, 1)
            if not (compact(std).isfinite() & (compact(std) >= 0)).all():
                raise ValueError("`std` must be finite and not negative wherever there is a value")
            return std
        if self.cov is None:
            return None
        p = seen.shape[-1]
        if p > 1 and self.cov.shape[-2:] != (p, p):
            raise ValueError(f"`cov` must end in ({p}, {p}); for independent errors, give `std`")
        cov = _broadcast("cov", self.cov.to(seen.device), (*seen.shape, p))
        unit = torch.eye(p, dtype=cov.dtype, device=cov.device)
        cov = cov if complete else torch.where(seen[..., None] & seen[..., None, :], cov, unit)
        own = compact(cov).expand(*compact(cov).shape[:-2], p, p)
        if not (own.isfinite().all() and torch.allclose(own, own.mT) and semidefinite(own).all()):
            raise ValueError("`cov` must be finite, symmetric and positive semidefinite")
        return cov

    def between(self, low: Any, high: Any) -> "Observations":
        """The observations made at times with low < t <= high. With a `clock`, dates will do."""
        low, high = (float(self.timed(edge)) for edge in (low, high))
        kept, noise = (self.times > low) & (self.times <= high), self.noise()
        given: dict[str, Any] = (
            {} if noise is None else {"cov" if self.std is None else "std": noise[kept]}
        )
        functions = {"operator": self.operator, "log_likelihood": self.log_likelihood}
        part = Observations(self.times[kept], self.table[kept], **given, **functions)
        part.clock, part.fixed = self.clock, self.fixed
        return part

    def through(self, **functions: Any) -> "Observations":
        """The same data, with another `operator` or `log_likelihood`."""
        values = self.values
        if self.one_column and self.std is not None and self.std.ndim == 1:
            values = values[:, 0]
        other = Observations(self.times, values, std=self.std, cov=self.cov, **functions)
        other.clock, other.fixed = self.clock, self.fixed
        return other

    def timed(self, times: Any) -> Any:
        """Dates as values of `t`, if there is a `clock`; anything else as it is."""
        return self.clock(times) if self.clock and self.clock.reads(times) else times

    def extra_repr(self) -> str:
        count, *batch, p = self.table.shape
        return f"times={count}, batch={tuple(batch)}, components={p}"


def _kept(data: Tensor, rows: int | None = None) -> Tensor:
    """A copy, unless this is a parameter or, given the number of `rows`, one error for them all."""
    shared = rows is not None and (data.ndim == 0 or data.numel() == 1 < rows)
    return (
        data if shared or data.requires_grad or isinstance(data, nn.Parameter) else snapshot(data)
    )


def _broadcast(name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    try:
        return tensor.broadcast_to(shape)
    except RuntimeError:
        raise ValueError(
            f"`{name}` has shape {tuple(tensor.shape)}, which does not broadcast to "
            f"{tuple(shape)}; give a number, or an array with an axis for each of those, such as "
            "`std[:, None]` for an error in each row"
        ) from None
