"""One function of the user's, with its shape checked and its structure known."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from torch_pathint.errors import NonFiniteError, UnsupportedProblemError
from torch_pathint.model.probe import Probe
from torch_pathint.model.refusals import Refusal
from torch_pathint.model.slivers import Slivers, slivers, timing
from torch_pathint.numerics.crossings import tangled
from torch_pathint.numerics.matrices import total
from torch_pathint.numerics.noise import global_seed
from torch_pathint.program import lanes
from torch_pathint.program.graph import Program, jumps_in_x
from torch_pathint.program.modes import FiniteRoots, LateValidation
from torch_pathint.program.recording import record
from torch_pathint.program.sampling import largest_jump
from torch_pathint.program.survey import Survey, takes_arrays
from torch_pathint.program.traits import Traits, edges

Tails = list[tuple[int | None, ...]]
_HUNTED_TIMES = 16
_LOOPED = 32  # calls that cost about as much as one replay


class Term:
    """`function(t, x, ...)`, returning exactly `(*x.shape[:-1], *tail)` in the dtype of `x`.

    The function itself always sees the model's dtype, and states inside the bounds. `tails` lists
    the shapes that a value may have at one point, best first; None stands for any length. With
    `scalar`, a last axis of length one is dropped. With `times` it is called at those alone, each
    with a row of `data`. Otherwise it is a rate, whose `breaks` the steps must land on.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        probe: Probe,
        tails: Tails,
        *,
        scalar: bool = False,
        times: Tensor | None = None,
        data: tuple[Tensor, ...] = (),
    ) -> None:
        self.name, self.probe, self.dtype = name, probe, probe.x.dtype
        try:
            with global_seed(0, probe.x.device):  # trying it must not move the generator on
                self.function = probe.adapted(function, *(column[0] for column in data))
                survey = Survey(self.function, probe.x, probe.confine)
                if times is None:
                    survey.over_span(
                        probe.t_span, probe.samples, probe.known.get(name), probe.period
                    )
                else:
                    survey.at_times(times, *data)
                self.traits = Traits.of(survey)
        except Exception as error:
            error.add_note(
                f"Raised by `{name}` for x of shape {tuple(probe.x.shape)} and dtype {self.dtype}. "
                "It must accept any leading axes (write x[..., i]) and the dtype of `start`, and "
                "return a tensor."
            )
            raise
        self.programs, self.breaks, self._times = survey.programs, survey.breaks, times
        self.rounds = self.function is not function
        self._data, self._foreign = data, survey.random
        self.switches = bool(survey.roots) or not survey.whole or len(survey.breaks) > 0
        fullest = max(self.programs, key=lambda program: len(program.shape))
        self.tail = _tail(
            name,
            fullest.shape,
            probe.x,
            tails,
            constant=not fullest.facts.degree or bool(fullest.draws),
        )
        self.squeeze = scalar and self.tail == (1,)
        self.vectorises = not (self.traits.branches or self.traits.random)
        self._replays = self.traits.whole and any(map(lanes.shares_draws, self.programs))
        self._misleads = self.traits.whole and any(p.draws or p.facts.cut for p in self.programs)
        self._kept: list[Program] = []
        self._stale = False
        self._check_rounding()
        self.slivers: Slivers | None = None
        self.timing = timing(survey)
        if times is not None or probe.period is not None:  # it is a staircase in a switch's time
            self._lose(self.timing - self.traits.smooth)
        elif self.timing and torch.is_grad_enabled():
            self._follow_timing(survey)

    def _check_rounding(self) -> None:
        t0, tf = self.probe.t_span
        rounding = torch.finfo(torch.float32).eps * max(abs(t0), abs(tf))
        if rounding > 1e-3 * (tf - t0) and any(program.rounds_time for program in self.programs):
            raise ValueError(
                f"`{self.name}` turns t into float32, whose rounding of {rounding:.2g} is too "
                "coarse for `t_span`. Subtract t0 first, or count time from a nearer origin"
            )

    def _lose(self, tensors: frozenset[Tensor]) -> None:
        self.traits = replace(self.traits, lost=self.traits.lost | tensors)

    def _follow_timing(self, survey: Survey) -> None:
        solved = self.traits.whole and not self.traits.random
        if not solved or (found := slivers(survey, self.probe.t_span)) is None:
            self._lose(self.timing)
        elif len(found.starts):
            self.slivers = found
            self.traits = replace(self.traits, tensors=self.traits.tensors | {found.shifts})

    @property
    def refusals(self) -> list[Refusal]:
        """The derivatives that no method can take through it."""
        reason = (
            f"`{self.name}` takes it out of autograd, compares it with a draw, or has it time a "
            "switch that coincides with another or falls between the steps of a map or of `dt`"
        )
        timing = Refusal(
            self.timing if self.slivers else (), f"it times a switch in `{self.name}`", 2
        )
        return [Refusal(self.traits.lost, reason, recorded=self.name == "record"), timing]

    @property
    def amended(self) -> bool:
        """Whether a call differs from that of the function itself, in its value or its gradient."""
        return bool(self.slivers or self.rounds or self._misleads or self.traits.detached)

    @property
    def shares_draws(self) -> bool:
        """Whether all points of a call get the same random numbers, and no replay can mend it."""
        if not self.traits.random or self.traits.whole:
            return False
        own = any(program.draws or takes_arrays(program) for program in self.programs)
        return not own or any(map(lanes.shares_draws, self.programs))

    def __call__(self, t: Tensor, x: Tensor, *data: Tensor) -> Tensor:
        if self.slivers is None:
            return self._value(x, data, t)
        return self.slivers(partial(self._value, x, data), t)

    def _value(self, x: Tensor, data: tuple[Tensor, ...], t: Tensor) -> Tensor:
        own, shape = self._inside(x), x.shape[:-1] + self.tail
        try:
            value = self._evaluate(t, own, *data)
        except Exception as error:
            value = self._salvage(error, t, own, data)
        if not isinstance(value, Tensor):
            value = x.new_tensor(value)
        if value.shape != shape or value.dtype != x.dtype or value.device != x.device:
            value = value.to(x).expand(shape)
        return total(value) if self.squeeze else value

    def _inside(self, x: Tensor) -> Tensor:
        return self.probe.confine(x if x.dtype == self.dtype else x.to(self.dtype))

    def _evaluate(self, t: Tensor, x: Tensor, *data: Tensor) -> Any:
        traits, graph = self.traits, torch.is_grad_enabled()
        if self._stale:
            raise RuntimeError(
                f"`{self.name}` leaves torch, and has changed since `solve`; read the paths before "
                "you change it"
            )
        if self._replays or (self._misleads and graph and (x.requires_grad or traits.tensors)):
            return self.replay(t, x, *data)[0]
        x = x.detach() if traits.detached else x
        if graph and (traits.clamps or (traits.roots and self.probe.bounds is not None)):
            with FiniteRoots():
                return self.function(t, x, *data)
        return self.function(t, x, *data)

    def _salvage(self, error: Exception, t: Tensor, x: Tensor, data: tuple[Tensor, ...]) -> Tensor:
        """NaN at the states that are not finite, or that a distribution refuses."""
        bad = ~x.isfinite().all(-1)
        try:
            with LateValidation() as checks:
                value = self._evaluate(t, torch.where(bad[..., None], self.probe.x[0, 0], x), *data)
            for valid in checks.valid:
                if valid.shape[: bad.ndim] == bad.shape:
                    bad = bad | ~valid.reshape(*bad.shape, -1).all(-1)
                elif not valid.all():
                    raise error
            value = torch.as_tensor(value).to(x).expand(bad.shape + self.tail)
        except Exception:
            error.raised_by = self.name  # type: ignore[attr-defined]
            raise error from None
        return value.masked_fill(bad.view(bad.shape + (1,) * len(self.tail)), torch.nan)

    def along(self, t: Tensor, x: Tensor, *data: Tensor) -> Tensor:
        """The values at times `(K,)`, for arguments that have time as their first axis."""
        if not (self.traits.timed or data):
            return self(t[0], x)
        if self.vectorises and len(t) > 1:
            try:
                return torch.vmap(self.__call__)(t, x, *data)
            except (RuntimeError, ValueError):  # if the fault is the function's, the loop raises it
                self.vectorises = False
        replayed = self.traits.branches and self.traits.whole and not (data or self.amended)
        if replayed and len(t) > _LOOPED * len(self.programs):
            return self._by_branch(t, x)
        return torch.stack([self(*point) for point in zip(t, x, *data, strict=True)])

    def _by_branch(self, t: Tensor, x: Tensor) -> Tensor:
        """`along` for a function that branches on t: each program is replayed for all its times."""
        left, places, parts = torch.arange(len(t), device=t.device), [], []
        for program in self.programs:
            holds = (
                torch.vmap(program.holds, (0, None))(t[left], self.probe.x) if len(left) else left
            )
            if len(own := left[holds]):
                with FiniteRoots():
                    replay = torch.vmap(
                        partial(lanes.replay, program, self.tail), randomness="different"
                    )
                    value = replay(t[own], self._inside(x[own]))[0].to(x)
                places.append(own)
                parts.append(total(value) if self.squeeze else value)
                left = left[~holds]
        parts += [self(t[k], x[k])[None] for k in left.tolist()]
        return torch.cat(parts)[torch.cat([*places, left]).argsort()]

    def _program(self, t: Tensor, *data: Tensor) -> Program:
        """The branch that Python takes at this time. A switch's very instant may have its own."""
        if not self.traits.branches:
            return self.programs[0]
        for program in self.programs:
            if program.holds(t, self.probe.x, *data):
                return program
        with global_seed(0, t.device):
            return record(self.function, t, self.probe.x, *data)

    def replay(self, t: Tensor, x: Tensor, *data: Tensor) -> list[Tensor]:
        """The values from the graph, and the log-probability of each point's discrete draws."""
        with FiniteRoots():
            return lanes.replay(self._program(t, *data), self.tail, t, self._inside(x), *data)

    def gaps(self, t: Tensor, x: Tensor, *data: Tensor) -> Tensor:
        """`(..., J)`: functions that change sign where it may jump in x, if that is `located`."""
        program = self._program(t, *data)
        if not (marks := edges(program)):
            return x[..., :0]
        with FiniteRoots():
            return lanes.gaps(program, marks, t, self._inside(x), *data).to(x.dtype)

    def _tried(self) -> list[tuple[Tensor, ...]]:
        """Some times, each with its data, that show the function in all its phases."""
        times = self.probe.spread(self.breaks) if self._times is None else self._times
        count = min(len(times), _HUNTED_TIMES if len(self.breaks) else 1 + 2 * self.traits.timed)
        rows = torch.linspace(0, len(times) - 1, count).long().tolist()
        found = [(times[k], *(column[k] for column in self._data)) for k in rows]
        branches = self.programs[:_HUNTED_TIMES] if self.traits.branches else []
        return found + [(one.arguments[0], *one.arguments[2:]) for one in branches]

    @cached_property
    def jump(self) -> float:
        """The size of the first jump in x that a search can find, or zero."""
        if self.traits.random or not self.traits.jumps:
            return float(any(program.marks(jumps_in_x) for program in self.programs))
        return next(filter(None, (self._jump_at(*point) for point in self._tried())), 0.0)

    @property
    def discontinuous(self) -> bool:
        """Whether it has a jump in x, or could hide one from the search in some phase or corner."""
        phases = len(self.breaks) + 8 if self._times is None and self.traits.timed else 0
        hidden = self.traits.gated or phases > _HUNTED_TIMES
        return self.traits.jumps and (hidden or self.jump > 0)

    @property
    def rough(self) -> bool:
        """Whether it must be taken to jump: it was not seen to be continuous across each switch."""
        unseen = not self.traits.located or (self.traits.timed and self._times is not None)
        return self.traits.jumps and (unseen or self.discontinuous)

    def _jump_at(self, t: Tensor, *data: Tensor) -> float:
        aims = self.traits.located and self._program(t, *data).marks(jumps_in_x)
        gaps = (lambda x: self.gaps(t, x, *data)) if aims else None
        try:
            return largest_jump(lambda x: self._value(x, data, t), gaps, self.probe.x[0, 0])
        except Exception:  # it refuses the states that we invented, and so nothing is proved
            return math.inf

    def remember(self) -> None:
        """Keep the function as it is now, for `unchanged` and `recall`."""
        self._kept = [program.snapshot() for program in self.programs]

    def unchanged(self) -> bool:
        if not self._kept:
            return True
        with global_seed(0, self.probe.x.device):
            try:
                now = [record(self.function, *kept.arguments) for kept in self._kept]
            except Exception:
                return False
        return all(
            kept.key == program.key if self._foreign else kept.same(program)
            for kept, program in zip(self._kept, now, strict=True)
        )

    def recall(self) -> bool:
        """Replay what was remembered if the function has changed since. False if that cannot be."""
        changed = self.programs is not self._kept and not self.unchanged()
        if changed and self.traits.whole:
            self.programs, self._replays = self._kept, True
        self._stale = changed and not self.traits.whole
        return not self._stale


def tangled_thresholds(terms: Sequence[Term]) -> list[Refusal]:
    """The refusal, if any, of thresholds that lie exactly on another jump of these functions."""
    terms = [term for term in terms if term.traits.jumps and term.traits.located]
    tensors = frozenset().union(*(term.traits.thresholds for term in terms))
    if not (tensors and torch.is_grad_enabled()):
        return []
    x = terms[0].probe.scattered(8)
    points = (term.programs[0].arguments for term in terms)
    gaps = [term.gaps(t, x, *data) for term, (t, _, *data) in zip(terms, points, strict=True)]
    reason = (
        "it places a jump exactly on another one, where log Z may have a kink. Move it a little"
    )
    return [Refusal(tensors, reason)] if tangled(torch.cat(gaps, -1), list(tensors)) else []


@contextlib.contextmanager
def invented_states(method: str) -> Iterator[None]:
    """A search that visits states which no path may reach takes the blame for a failure there."""
    try:
        yield
    except NotImplementedError as error:
        raise UnsupportedProblemError(
            f"{method} needs a derivative that torch lacks: {error}. Use `Particles()`"
        ) from error
    except Exception as error:
        if (name := getattr(error, "raised_by", None)) is None:
            raise
        raise NonFiniteError(
            f"{method} tried `{name}` at states of its own choice, and it raised {error!r}. "
            "Declare `bounds`, or use `Particles()`"
        ) from error


def _tail(
    name: str,
    shape: tuple[int, ...],
    x: Tensor,
    tails: Tails,
    constant: bool,
) -> tuple[int, ...]:
    """The shape of the value at one point."""
    points = tuple(x.shape[:-1])
    if constant and shape[:2] != points[:2]:  # without point axes it broadcasts
        tails = sorted(tails, key=lambda tail: len(tail) < min(len(shape), 2))  # (d, m) goes first
        for tail in tails:
            own = (1,) * (len(tail) - len(shape)) + shape
            sizes = tuple(own[i - len(tail)] if n is None else n for i, n in enumerate(tail))
            wanted = points[2:] + sizes
            pairs = zip(own[::-1], wanted[::-1], strict=False)
            if len(own) <= len(wanted) and all(a in (1, b) for a, b in pairs):
                return sizes
    elif shape[: len(points)] == points:
        own = shape[len(points) :]
        for tail in tails:
            if len(own) == len(tail) and all(
                n in (None, a) for a, n in zip(own, tail, strict=True)
            ):
                return own
    options = " or ".join(str(points + tail).replace("None", "m") for tail in tails)
    raise ValueError(
        f"`{name}` returned shape {shape} for x of shape {tuple(x.shape)}, but must return "
        f"{options}. Index coordinates as x[..., i], sum them with .sum(-1), and give `start` "
        "the batch shape of any batched parameter."
    )
