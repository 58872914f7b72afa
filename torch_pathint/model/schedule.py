"""The times that matter to a problem, and the grids that land on them."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torch_pathint.model.probe import Probe
from torch_pathint.model.problem import Problem
from torch_pathint.model.term import Term
from torch_pathint.numerics.arrays import check_size, positive
from torch_pathint.numerics.timegrid import MAX_STEPS, TimeGrid
from torch_pathint.program.instants import SHORT, merged, rounding


class Schedule:
    """The `outputs`, the `observed` times, and the `breaks` where a function may jump."""

    def __init__(self, problem: Problem, probe: Probe, moving: list[Term], outputs: Any) -> None:
        self.problem, self.probe, self.moving = problem, probe, moving
        self.t_span, self.period = problem.t_span, problem.period
        t0, tf = self.t_span
        self.span = tf - t0
        self.observed = none = torch.zeros(0, dtype=torch.float64)
        self._edges = merged(torch.cat([none, *(term.breaks for term in moving)]), self.t_span)
        self._slivers = torch.cat([none, *(t.slivers.ends.cpu() for t in moving if t.slivers)])
        self.outputs = None
        if outputs is not None:
            self.outputs = self.placed("times", problem.read_times(outputs))
        if self.outputs is not None and len(self.outputs) == 0:
            raise ValueError("`times` is empty; give at least one time, or None")

    @cached_property
    def breaks(self) -> Tensor:
        """One that only rounding parts from an observation or an output time is moved onto it."""
        if self.period is not None:
            return self._edges[:0]
        breaks = torch.cat([self._edges, self._slivers]).unique()
        stops = torch.cat([self.observed, *([] if self.outputs is None else [self.outputs])])
        if not (len(breaks) and len(stops)):
            return breaks
        stops, close = stops.sort().values, rounding(self.t_span)
        near = stops[torch.searchsorted(stops, breaks - close).clamp(max=len(stops) - 1)]
        return torch.where((near - breaks).abs() <= close, near, breaks)

    @property
    def switches(self) -> bool:
        """Whether some function may jump in time, if only at an end of the span."""
        return any(term.switches for term in self.moving)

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
        if (t0 * 1024) % 1 or (self.period * 1024) % 1:  # else the ticks are exact
            nearest = ((self._edges - t0) / self.period).round().long()
            late = self._edges - ticks[nearest]
            short = (late > 0) & (late < 1e-4 * self.period)
            ticks[nearest[short]] = self._edges[short]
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
        knots = [ends, self.breaks, self.within_pulses(dt)]
        knots += [] if self.outputs is None else [self.outputs]
        return TimeGrid.build(torch.cat(knots), self.observed, dt)

    @cached_property
    def pulses(self) -> Tensor:
        """The stretches `(P, 2)` between two breaks that are far shorter than most."""
        stretches = (
            torch.cat([self._edges, self._edges.new_tensor(self.t_span)]).unique().unfold(0, 2, 1)
        )
        shares = stretches.diff()[:, 0] / self.span
        short = (shares < min(SHORT, 1 / (8 * len(shares)))) & (shares > 1e-5 / len(shares))
        return stretches[short & (self.period is None)]

    def within_pulses(self, dt: float) -> Tensor:
        """Knots that give each pulse its share of the steps, so that `dt` refines it too."""
        if not len(self.pulses):
            return self._edges[:0]
        parts = math.ceil(min(self.span / dt / 2, MAX_STEPS) / (len(self._edges) + 1))
        shares = torch.arange(1, parts, dtype=torch.float64) / parts
        return (self.pulses[:, :1] + self.pulses.diff() * shares).flatten()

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
            usual = values.median(0).values
            variation = (values - usual).abs().nansum() + samples * self._pulsed(term, x, usual)
            while dt > self.span / 2**16:
                grid = self.grid(dt)
                middles = grid.middles[grid.nodes(times)].to(x.device)
                missed = (values - term.along(middles, states).detach()).abs().nansum()
                if not missed > 0.2 * variation + 1e-5 * values.abs().nansum():
                    break
                dt /= 2
        return dt

    def _pulsed(self, term: Term, x: Tensor, usual: Tensor) -> Tensor | float:
        """What the pulses, which scattered times miss, add to a function's mean variation."""
        pulses = self.pulses[:256].to(x.device)
        if not len(pulses):
            return 0.0
        values = term.along(pulses.mean(1), x.expand(len(pulses), *x.shape)).detach()
        return ((values - usual).abs().flatten(1).nansum(1) * pulses.diff()[:, 0]).sum() / self.span
