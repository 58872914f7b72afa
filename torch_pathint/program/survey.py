"""Recording every branch of a function that a problem can take, and finding where it switches."""

import contextlib
import random
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_pathint.numerics.noise import generator, global_seed
from torch_pathint.program import instants, sampling
from torch_pathint.program.graph import Mark, Program
from torch_pathint.program.instants import Roots
from torch_pathint.program.lanes import point_axis
from torch_pathint.program.operations import Kind
from torch_pathint.program.recording import MixedPointsError, record

_MAX_BRANCHES = 256  # beyond these, a function is sampled as if it had left torch
_RECORDED = 16  # of the stretches in which samples show it to be smooth
_SAMPLED_NODES = 2**20  # operations spent on sampling, so that a heavy function gets fewer samples
_SPARSE = 256


class Survey:
    """The `programs` of `function(t, x, *data)`, at states `(p, q, *batch, d)` and near them.

    Attributes:
        breaks: the times at which it jumps, bends, or begins or ends a short pulse.
        roots: those of them that were solved for, by program.
        whole: false if it was sampled, so that it may have branches that no program holds.
    """

    def __init__(
        self, function: Callable[..., Any], x: Tensor, confine: Callable[[Tensor], Tensor]
    ) -> None:
        self.function, self.x, self.confine = function, x, confine
        self.programs: list[Program] = []
        self.breaks = torch.zeros(0, dtype=torch.float64)
        self.roots: list[tuple[Program, Roots]] = []
        self.whole = True

    def add(self, t: Tensor, *data: Tensor) -> Program:
        """Record at one time. Where Python sees x, scattered states may show other branches."""
        program = record(self.function, t := t.to(self.x.device), self.x, *data)
        self.programs.append(program)
        if program.decisions.degree:
            z = torch.empty_like(self.x).normal_(generator=generator(0, self.x.device))
            for spread in (0.3, 3, 300):
                x = self.confine(self.x + spread * z * (1 + self.x.abs()))
                with contextlib.suppress(Exception):  # these states are our own invention
                    self.programs.append(record(self.function, t, x, *data))
        return program

    def at_times(self, times: Tensor, *data: Tensor) -> None:
        """For a function that is called at these times alone, with these rows of data."""
        rows = [times.to(self.x.device), *data]
        while len(rows[0]) and len(self.programs) < _MAX_BRANCHES:
            program = self.add(*(column[0] for column in rows))
            if not program.decisions.timed:
                return
            if not program.whole:
                break
            left = ~self._holds(program, *rows)
            rows = [column[left] for column in rows]
        if len(rows[0]):
            self._record_odd(self._samples(*rows), torch.arange(len(rows[0])), *rows)

    def over_span(
        self,
        t_span: tuple[float, float],
        samples: Callable[[int], Tensor],
        known: Tensor | None,
        period: float | None,
    ) -> None:
        """For a function that is called at any time, or at each `period` from t0.

        `samples(n)` are up to about n such times, for what the graph cannot tell. `known` are the
        breaks of a function like this one.
        """
        pieces, close = torch.tensor([t_span], dtype=torch.float64), instants.rounding(t_span)
        while len(pieces) and len(self.programs) < _MAX_BRANCHES:
            program = self.add(pieces[0].mean())
            if not program.facts.timed:
                return
            found = instants.roots(program, pieces, t_span)
            self.roots += [(program, roots) for roots in found]
            times = torch.cat([self.breaks, *(roots.times for roots in found)])
            self.breaks = instants.merged(times, t_span)
            if program.decisions.timed and not program.whole:
                break
            pieces = instants.split(pieces, self.breaks, close)
            pieces = pieces[~self._holds(program, pieces.mean(1)).cpu()]
        if len(pieces) or any(map(_hides_switches, self.programs)):
            self._sample_span(t_span, samples, known, branches=bool(len(pieces)))
        elif period is None:
            for program in (program for program in self.programs if program.curves):
                times = samples(instants.SAMPLES)
                curves = partial(instants.curves, program)
                sampled = sampling.breaks(curves, times, curves(times))
                self.breaks = instants.merged(torch.cat([self.breaks, sampled]), t_span)
        elif self.programs[0].decisions.timed:  # a test such as `t == 3` holds at one step alone
            steps = ((self.breaks - t_span[0]) / period).round()
            self._complete(t_span[0] + period * torch.cat([steps.new_zeros(1), steps]).unique())

    def _complete(self, times: Tensor) -> None:
        for program in self.programs:
            times = times[~self._holds(program, times).cpu()] if len(times) else times
        self.at_times(times)

    def _holds(self, program: Program, times: Tensor, *data: Tensor) -> Tensor:
        if not program.decisions.timed:
            return torch.ones_like(times, dtype=torch.bool)
        holds = torch.vmap(lambda t, *data: program.holds(t, self.x, *data))
        return holds(times.to(self.x.device), *data)

    def _sample_span(
        self,
        t_span: tuple[float, float],
        samples: Callable[[int], Tensor],
        known: Tensor | None,
        branches: bool,
    ) -> None:
        work = max(len(program.nodes) for program in self.programs) + 1
        tries = [samples(min(instants.SAMPLES, max(_SPARSE, _SAMPLED_NODES // work)))]
        if known is not None and len(tries[0]) > _SPARSE:  # a sample in each stretch that it had
            tries.insert(0, torch.cat([samples(_SPARSE), _middles(known, t_span)]).unique())
        solved, steady = self.breaks, not self.random
        for times in tries:
            values = self._samples(times)
            if steady and len(times) > 2:
                found = sampling.breaks(self._samples_flat, times, values.flatten(1))
                self.breaks = instants.merged(torch.cat([solved, found]), t_span)
            if known is not None and len(known) == len(self.breaks):
                break
        if branches:
            rows = torch.searchsorted(times, _middles(self.breaks, t_span))
            self._record_odd(values, rows.clamp(max=len(times) - 1), times)

    def _samples_flat(self, times: Tensor) -> Tensor:
        return self._samples(times).flatten(1)

    def _samples(self, times: Tensor, *data: Tensor) -> Tensor:
        """`(N, p q, k)` on the CPU: the values at states along a line, if it accepts those."""
        x, times = self.x, times.to(self.x.device)
        steps = torch.arange(x.shape[0] * x.shape[1]).to(x).view(*x.shape[:2], *[1] * (x.ndim - 2))
        slant = 0.05 + 0.02 * torch.arange(x.shape[-1]).to(x).cos()

        def values(x: Tensor) -> Tensor:
            def one(t: Tensor, *data: Tensor) -> Tensor:
                return torch.as_tensor(self.function(t, x, *data))

            if not any(program.decisions.timed or program.draws for program in self.programs):
                with contextlib.suppress(RuntimeError), torch.no_grad():
                    return torch.vmap(one, chunk_size=1024)(times, *data)
            found, read = [], any(program.facts.tensors for program in self.programs)
            for row in zip(times, *data, strict=True):
                found.append((value := one(*row)).detach())
                if value.requires_grad and not read:
                    read = bool(self.add(*row))
            return torch.stack(torch.broadcast_tensors(*found))

        try:
            found = values(self.confine(x + steps * slant * (1 + x.abs())))
        except Exception:
            found = values(x)
        lanes = steps.numel() if found.shape[1:3] == x.shape[:2] else 1
        found = found if found.is_floating_point() else found.double()
        return found.cpu().reshape(len(times), lanes, -1)

    def _record_odd(self, values: Tensor, rows: Tensor, *columns: Tensor) -> None:
        """Record at some of the rows, at times all over, and where the values bend most in x."""
        self.whole = False
        evenly = torch.linspace(0, len(values) - 1, 5).long()
        chosen = {*evenly.tolist(), *rows[:: 1 + len(rows) // _RECORDED].tolist()}
        for order in range(1, min(4, values.shape[1])):
            chosen.add(int(values.diff(order, 1).nan_to_num(1).abs().amax((1, 2)).argmax()))
        for row in sorted(chosen):
            self.add(*(column[row] for column in columns))

    @cached_property
    def random(self) -> bool:
        """Whether two calls can differ although torch's generator is seeded alike.

        This raises if the value at one point depends on the others.
        """
        return any(map(self._differs, self.programs[:_RECORDED]))

    @torch.no_grad()
    def _differs(self, program: Program) -> bool:
        t, x, *data = program.arguments
        if program.stateful or not torch.equal(x, self.x):
            return False

        def value(x: Tensor) -> Tensor:
            with global_seed(0, x.device) if program.draws else contextlib.nullcontext():
                return torch.as_tensor(self.function(t, x, *data)).to(x, copy=True)

        states = _generator_states()
        first = value(x)
        if states != _generator_states():
            return True
        if takes_arrays(program):  # a rare event shows among many points
            many = x[:1, :1].expand(64, 64, *x.shape[2:])
            if not record(self.function, t, many, *data).same(
                record(self.function, t, many, *data)
            ):
                return True
        if not _alike(first, value(x), 0):
            return True
        if program.facts.degree and not program.draws and first.shape[:2] == x.shape[:2]:
            moved, second = x.clone(), first
            moved[-1] = self.confine(x[-1] + 0.4 * (1 + x[-1].abs()))
            with contextlib.suppress(Exception):  # these states are our own invention
                second = value(moved)
            slack = 1e-2 if program.decisions.degree else 1e-4  # an inner solver may adapt to all
            if not _alike(first[:-1], second[:-1], slack):
                raise MixedPointsError(
                    "The value at one point depends on the other points of the call. Reduce over "
                    "the last axis alone, and state interacting particles as coordinates of one x"
                )
        return False


def takes_arrays(program: Program) -> bool:
    """Whether something made outside torch has a value for each point."""
    points = program.arguments[1].shape[:-1]
    arrays = (value for value in program.inputs.values() if isinstance(value, Tensor))
    return any(point_axis(array.shape, points) is not None for array in arrays)


def _hides_switches(program: Program) -> bool:
    def hidden(mark: Mark) -> bool:
        timely = mark.facts.time_degree and not (mark.facts.degree or mark.facts.random)
        return bool(timely) and mark.kind is Kind.JUMP and not instants.solvable(program, mark)

    return bool(program.marks(hidden))


def _middles(breaks: Tensor, t_span: tuple[float, float]) -> Tensor:
    return torch.cat([breaks, breaks.new_tensor(t_span)]).unique().unfold(0, 2, 1).mean(1)


def _generator_states() -> Sequence[Any]:
    numpy: Any = np.random.get_state(legacy=False)
    words = [np.asarray(word).tobytes() for word in numpy["state"].values()]
    return random.getstate(), words, numpy["has_gauss"]


def _alike(a: Tensor, b: Tensor, slack: float) -> bool:
    size = float(a.nan_to_num(0, 0, 0).abs().max())
    return a.shape == b.shape and torch.allclose(a, b, 0, (slack + 1e-6) * size, equal_nan=True)
