"""What a run keeps of its draws, without storing every path."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_pathint.mcmc.action import Action
from torch_pathint.numerics.convergence import effective_size, r_hat
from torch_pathint.numerics.processes import Processes

Observable = Callable[[Tensor], Tensor]
_KEPT_NUMBERS = 2**24
_WATCHED = 32  # outputs whose every draw is kept, to judge convergence by


@dataclass(frozen=True, eq=False)
class Estimate:
    """The posterior of one quantity. All but `draws` are `(*batch, ...)`."""

    mean: Tensor
    error: Tensor  # of the mean; infinite if the run has not converged
    std: Tensor
    ess: Tensor
    r_hat: Tensor
    autocorrelation_time: Tensor  # 1/2 + the sum of the correlations, in sweeps
    draws: Tensor  # (draws, chains, *batch, ...)

    @classmethod
    def of(cls, draws: Tensor) -> "Estimate":
        (std, mean), ess = torch.std_mean(draws.double(), (0, 1)), effective_size(draws)
        figures = (
            mean,
            std / ess.sqrt(),
            std,
            ess,
            r_hat(draws),
            draws.shape[:2].numel() / (2 * ess),
        )
        return cls(*(figure.to(draws.dtype) for figure in figures), draws)  # type: ignore[call-arg]


class Tally:
    """Running moments of the outputs, thinned draws of them, and full traces of a few numbers."""

    def __init__(
        self, action: Action, times: Tensor, observables: Mapping[str, Observable]
    ) -> None:
        self.action, self.observables = action, observables
        self.times, self.nodes = times.to(action.model.device), action.grid.nodes(times)
        self.memory: dict[str, Any] = {"count": 0, "stride": 1, "kept": [], "watched": []}
        self.memory["observed"] = {name: [] for name in observables}

    def __len__(self) -> int:
        return self.memory["count"]

    def add(self, x: Tensor) -> None:
        model, memory = self.action.model, self.memory
        energy, x = self.action.node_costs(x).sum(0), model.confine(x)
        values = (
            x[self.nodes] if model.record is None else model.record.along(self.times, x[self.nodes])
        )
        values = values.reshape(len(values), *x.shape[1:-1], -1)
        if not len(self):
            memory["shift"] = values[:, :1].clone()
            memory["sums"], memory["squares"] = values.new_zeros(
                2, *values.shape, dtype=torch.float64
            )
        y = (values - memory["shift"]).double()
        memory["sums"] += y
        memory["squares"].addcmul_(y, y)
        if len(self) % memory["stride"] == 0:
            memory["kept"].append(values)
            if len(memory["kept"]) > max(2, _KEPT_NUMBERS // values.numel()):
                memory["kept"], memory["stride"] = memory["kept"][::2], 2 * memory["stride"]

        size = len(values) * values.shape[-1]
        picks = (
            torch.arange(min(size, _WATCHED)) * (size - 1) // max(1, min(size, _WATCHED) - 1)
        ).to(x.device)
        outputs = values[picks // values.shape[-1], ..., picks % values.shape[-1]]
        overall = torch.stack([energy, x.mean((0, -1)), x.square().mean((0, -1))])
        memory["watched"].append(torch.cat([overall, outputs]).movedim(0, -1))
        for name, function in self.observables.items():
            memory["observed"][name].append(_checked(name, function(x), x))
        memory["count"] += 1

    def joined(self, processes: Processes) -> "Tally":
        """The tally of all processes' chains."""
        if processes.size == 1:
            return self

        def merged(rows: list[Tensor], axis: int = 1) -> list[Tensor]:
            every = processes.stack(torch.stack(rows))
            return list(every.movedim(0, axis).flatten(axis, axis + 1))

        whole, own = copy.copy(self), self.memory
        shift = processes.stack(own["shift"])[0]
        moved = (own["shift"] - shift).double()
        squares = own["squares"] + moved * (2 * own["sums"] + len(self) * moved)
        sums, squares = merged([own["sums"] + len(self) * moved, squares], 2)
        whole.memory = own | {"shift": shift, "sums": sums, "squares": squares}
        whole.memory |= {"kept": merged(own["kept"], 2), "watched": merged(own["watched"])}
        whole.memory["observed"] = {name: merged(rows) for name, rows in own["observed"].items()}
        return whole

    def estimates(self) -> tuple[Estimate, dict[str, Estimate]]:
        """For the watched numbers, and for each observable."""
        observed = {
            name: Estimate.of(torch.stack(rows)) for name, rows in self.memory["observed"].items()
        }
        return Estimate.of(torch.stack(self.memory["watched"])), observed

    def moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """The outputs' mean, their variance, and that of the chains' means: `(K, *batch, r)`."""
        means, squares = (self.memory[name] / len(self) for name in ("sums", "squares"))
        variance = (squares.mean(1) - means.mean(1) ** 2).clamp(min=0)
        return self.memory["shift"][:, 0] + means.mean(1), variance, means.var(1)


def _checked(name: str, value: Any, x: Tensor) -> Tensor:
    points = x.shape[1:-1]
    if not isinstance(value, Tensor) or value.shape[: len(points)] != points:
        raise ValueError(
            f"The observable {name!r} gets paths {tuple(x.shape)}, time first, and must return a "
            f"tensor whose shape begins with {tuple(points)}"
        )
    if not math.isfinite(value.sum()):
        raise ValueError(f"The observable {name!r} returned NaN or an infinity")
    return value.to(x.dtype, copy=True)
