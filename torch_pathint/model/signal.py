"""An input that varies in time."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_pathint.model.labels import times_by_label
from torch_pathint.numerics.arrays import as_finite, as_times, attach, one_of


class Signal(nn.Module):
    """A function of time given by samples, for use inside a drift or a potential.

    `values` is `(M, ...)` and `signal(t)` has the shape of one row. By default each value holds
    from its time to the next; `interpolation="linear"` joins them. The first and last values
    extend outwards. Unlike a Python `if`, a signal compiles and vectorises, and steps land on its
    times. Values given as a tensor keep their dtype and their gradient; others become the default
    dtype. Times given as a tensor that requires a gradient get one.

    >>> push = Signal([0.0, 1.0], [2.0, -1.0])
    >>> push(0.5), push(1.0)
    (tensor(2.), tensor(-1.))
    """

    learned: Tensor | None
    time_bits: Tensor
    order: Tensor
    values: Tensor

    def __init__(self, times: Any, values: Any, *, interpolation: str = "previous") -> None:
        super().__init__()
        one_of("interpolation", interpolation, ("previous", "linear"))
        learned = isinstance(times, Tensor) and times.requires_grad
        attach(self, "learned", times if learned else None)
        times, order = as_times("times", times_by_label(times, values)).sort()
        table = as_finite("values", values)
        if table is not values:
            table = table.to(torch.get_default_dtype())
        if len(times) == 0 or table.shape[:1] != times.shape:
            raise ValueError(
                f"`values` needs one row for each of the {len(times)} `times`, and at least one, "
                f"but has shape {tuple(table.shape)}"
            )
        if (times.diff() == 0).any():
            raise ValueError("A Signal's `times` repeat; keep one value for each time")
        self.linear = interpolation == "linear" and len(times) > 1
        # As integers, the times follow the module's device but are spared by `.float()`.
        attach(self, "time_bits", times.view(torch.int64).to(table.device))
        attach(self, "order", order.to(table.device))
        attach(self, "values", table)

    @property
    def times(self) -> Tensor:
        """The sorted times, float64."""
        return self._sorted()[0]

    def _sorted(self) -> tuple[Tensor, Tensor]:
        """The times, and the row of each. Times that are learned may pass one another."""
        if self.learned is None:
            return self.time_bits.view(torch.float64), self.order
        return tuple(self.learned.to(self.order.device, torch.float64).reshape(-1).sort())  # type: ignore[return-value]

    def forward(self, t: Tensor | float) -> Tensor:
        times, order = self._sorted()

        def row(position: Tensor) -> Tensor:
            return self.values.index_select(0, order.index_select(0, position))[0]

        t = torch.as_tensor(t, dtype=torch.float64, device=times.device).reshape(1).clone()
        position = torch.bucketize(t, times, right=True) - 1
        if not self.linear:
            return row(position.clamp(min=0))
        position = position.clamp(0, len(times) - 2)
        before, after = times[position], times[position + 1]
        fraction = ((t - before) / (after - before)).clamp(0, 1)[0].to(self.values.dtype)
        return row(position) * (1 - fraction) + row(position + 1) * fraction
