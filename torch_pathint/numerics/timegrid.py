"""A grid of times that lands on every time that matters."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torch_pathint.numerics.arrays import check_size

MAX_STEPS = 10**8
_SLACK = 1e-4  # a gap this much over a whole number of steps is rounding, and gets no extra step


@dataclass(frozen=True)
class TimeGrid:
    """Nodes `times`, float64 on the CPU. Each observation has a node of its own.

    Observations at one time therefore sit on nodes joined by steps of length zero.
    """

    times: Tensor
    observed: Tensor  # the node of each observation, increasing

    @classmethod
    def build(cls, knots: Tensor, observed: Tensor, dt: float) -> "TimeGrid":
        """Split each gap between knots and sorted observation times into equal steps of <= dt."""
        seen = observed.numpy()  # NumPy sorts what is nearly in order many times faster
        others = np.unique(knots.numpy())
        if len(seen):
            others = others[seen.take(seen.searchsorted(others), mode="clip") != others]
        stops = np.concatenate([seen, others])
        order = stops.argsort(kind="stable")
        gaps = np.diff(stops := stops[order])
        counts = np.ceil(gaps / dt - _SLACK).clip(min=1)
        check_size("The time grid", int(counts.sum()), "Use a longer `dt`.", MAX_STEPS)
        nodes = np.append(0, counts.cumsum()).astype(np.int64)
        if nodes[-1] > len(gaps):
            gap = np.arange(len(gaps)).repeat(np.diff(nodes))
            passed = gaps[gap] * (np.arange(len(gap)) - nodes[gap]) / counts[gap]
            stops = np.append(stops[gap] + passed, stops[-1])
        return cls(torch.from_numpy(stops), torch.from_numpy(nodes[order < len(seen)]))

    @property
    def steps(self) -> int:
        return len(self.times) - 1

    @property
    def lengths(self) -> Tensor:
        return self.times.diff()

    @property
    def middles(self) -> Tensor:
        return self.times[:-1] + self.lengths / 2

    def halved(self) -> "TimeGrid":
        """The grid with every step cut in two."""
        pairs = torch.stack([self.times[:-1], self.middles], 1).flatten()
        return TimeGrid(torch.cat([pairs, self.times[-1:]]), 2 * self.observed)

    def graded(self) -> "TimeGrid":
        """The grid with its last four steps cut into 2, 2, 4 and 8."""
        knots = [self.times]
        for back, parts in enumerate((8, 4, 2, 2)[: self.steps], 1):
            shares = torch.arange(1, parts, dtype=torch.float64) / parts
            knots.append(self.times[-1 - back] + self.lengths[-back] * shares)
        return TimeGrid.build(torch.cat(knots), self.times[self.observed], math.inf)

    def nodes(self, times: Tensor) -> Tensor:
        """The last node at each of the times, so that all observations made then count."""
        return torch.searchsorted(self.times, times, right=True) - 1

    def plot_times(self, between: int) -> Tensor:
        """The ends, the observation times, and up to `between` evenly spaced nodes."""
        stride = 2 ** max(0, math.ceil(math.log2(self.steps / (between + 1))))
        kept = torch.zeros_like(self.times, dtype=torch.bool)
        kept[::stride] = kept[self.observed] = kept[-1] = True
        return self.times[kept].unique_consecutive()
