"""The times that matter to a problem, and the grids that land on them."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torch_pathint.model.problem import Problem
from torch_pathint.model.term import Probe, Term
from torch_pathint.numerics.arrays import check_size, positive
from torch_pathint.numerics.timegrid import MAX_STEPS, TimeGrid


class Schedule:
    """The `outputs`, the `observed` times, and the `breaks` where a function may jump."""

    def __init__(self, problem: Problem, probe: Probe, moving: list[Term], outputs: Any) -> None:
        self.problem, self.probe, self.moving = problem, probe, moving
        self.t_span, self.period = problem.t_span, problem.period
        t0, tf = self.t_span
        self.span = tf - t0
        self._edges = [t for term in moving for t in term.traits.breaks if t0 < t < tf]
        self.breaks = torch.tensor(self._edges if self.period is None else [], dtype=torch.float64)
        self.observed = self.breaks[:0]
        self.outputs = (
            None if outputs is None else self.placed("times", problem.read_times(outputs))
        )
        if self.outputs is not None and len(self.outputs) == 0:
            raise ValueError("`times` is empty; give at least one time, or None")

    def placed(self, name: str, times: Tensor) -> Tensor:
        """The user's times, checked, and freed of rounding at the ends and on a map's steps."""
        times = self.problem.within_span(name, times)
        if self.period is None:
            return times
        steps = (times - self.t_span[0]) / self.period
        if ((steps - steps.round()).abs() > 1e-4).any():
            raise ValueError(f"`{name}` must be whole steps of {self.period:g} from t0 in a map")
        return self._ticks[steps.round().long()]

    @cached_property
    def _ticks(self) -> Tensor:
        """A map's times. One that rounding leaves just short of an input's jump moves up to it."""
        assert self.period is not None
        (t0, tf), steps = self.t_span, round(self.span / self.period)
        check_size("The time grid", steps, "Shorten `t_span`.", MAX_STEPS)
        ticks = (t0 + torch.arange(steps + 1, dtype=torch.float64) * self.period).clamp(max=tf)
        for edge in self._edges:
            k = round((edge - t0) / self.period)
            if 0 < edge - ticks[k] < 1e-4 * self.period:
                ticks[k] = edge
        return ticks

    def step_length(self, dt: float | None) -> float | None:
        """The step that the user fixed, if any."""
        dt = None if dt is None else positive("dt", dt)
        if self.period is not None and dt not in (None, self.period):
            raise ValueError(f"A map has its own step of {self.period:g}; leave out `dt`")
        return self.period or dt

    def grid(self, dt: float) -> TimeGrid:
        """Steps of at most `dt` that land on every observation, output time and jump."""
        ends = self.placed("t_span", torch.tensor(self.t_span, dtype=torch.float64))
        ends = ends if self.period is None else self._ticks
        knots = torch.cat([ends, self.breaks, *([] if self.outputs is None else [self.outputs])])
        return TimeGrid.build(knots, self.observed, dt)

    def first_step(self, steps: int) -> float:
        """A step of at most span / steps that resolves how the functions change with time.

        Grids that halve can all miss a pulse or alias a wave, and so agree on a wrong answer. This
        compares each function at scattered times with its value in the middle of their steps.
        """
        dt, x = self.span / steps, self.probe.x[0, :1] + 0.37
        for term in self.moving:
            if not term.traits.timed:
                continue
            samples = min(4096 if term.vectorises else 256, max(64, 2**20 // x.numel()))
            shares = torch.arange(1, samples + 1, dtype=torch.float64) * 0.6180339887498949 % 1
            times, states = self.t_span[0] + self.span * shares, x.expand(samples, *x.shape)
            values = term.along(times.to(x.device), states).detach()
            variation = (values - values.median(0).values).abs().nansum()
            while dt > self.span / 2**16:
                grid = self.grid(dt)
                middles = grid.middles[grid.nodes(times)].to(x.device)
                missed = (values - term.along(middles, states).detach()).abs().nansum()
                if not missed > 0.2 * variation + 1e-5 * values.abs().nansum():
                    break
                dt /= 2
        return dt
