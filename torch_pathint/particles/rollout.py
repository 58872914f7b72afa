"""The one loop that moves particles along a chain."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_pathint.chain import Chain
from torch_pathint.diagnosis import explain
from torch_pathint.model.model import check_finite
from torch_pathint.numerics.arrays import check_size
from torch_pathint.numerics.compilation import Kernel, coordinates_first, for_compiler
from torch_pathint.numerics.noise import Noise, ThreefryNoise, TorchNoise, derive_seed, global_seed
from torch_pathint.numerics.recomputation import LONG, recomputed, twice
from torch_pathint.numerics.scan import each, rows
from torch_pathint.particles.guides import Guide
from torch_pathint.particles.limits import Discontinuities
from torch_pathint.particles.score import Score
from torch_pathint.reporting.progress import progress_bar

COMPILE_FROM = 10**8  # numbers updated: particles x steps x coordinates
CHECKPOINT_FROM = 10**7  # likewise; from here on gradients recompute steps in place of storing them
_SMALL = 2**14  # numbers in one state, below which eager steps share their overhead too
_GRAPH_UP_TO = 2**20  # numbers in one state, below which launching CUDA kernels is the cost
UNROLL = 8  # steps per compiled call, over which a state stays in registers
_PLOT_NUMBERS = 2**23  # spent on output times that were not asked for


def advance(
    chain: Chain,
    guide: Guide | None,
    table: Any,
    times: Tensor,
    x: Tensor,
    log_weights: Tensor,
    noise: Tensor,
) -> tuple[Tensor, Tensor]:
    """Take `len(times)` steps, given the guide's rows for them. This is what gets compiled."""
    for k in range(len(times)):
        xi = noise[k]
        if guide is not None:
            xi, log_ratio = guide.steer(rows(table, k), times[k], x, xi)
            log_weights = log_weights + log_ratio
        x, killed = chain.step(times[k], x, xi)
        log_weights = log_weights if killed is None else log_weights - killed
    return x, log_weights


class Rollout:
    """n particles for each batch member, with noise that a seed and a step's number decide."""

    def __init__(
        self,
        chain: Chain,
        n: int,
        seed: int,
        compile: bool | None,
        guide: Guide | None = None,
        scored: bool = True,
    ) -> None:
        model = chain.model
        self.chain, self.model, self.grid, self.n, self.seed = chain, model, chain.grid, n, seed
        self.guide = guide
        self.size = n * model.origin.numel()
        check_size("One state of all particles", self.size, "Use fewer particles.", 2**28)
        work = self.size * self.grid.steps
        self.draws = any(term.traits.random for term in model.functions)
        compile = (work >= COMPILE_FROM if compile is None else compile) and not model.random
        shape = (n, *model.batch, model.diffusion.sources)
        source = ThreefryNoise if compile and model.device.type == "cpu" else TorchNoise
        self.noise: Noise = source(derive_seed(seed, 0), shape, model.origin)
        graphs = model.origin.is_cuda and self.size <= _GRAPH_UP_TO
        graphs = graphs and not (model.differentiable or (guide and guide.records))
        self.kernel = Kernel(advance, compile, fuse=True, graphs=graphs)
        self.long = work >= CHECKPOINT_FROM or self.grid.steps >= LONG
        self.checkpoints, self.tensors = self.long and model.differentiable, model.tensors
        self.score: Score | None = None
        if scored and model.differentiable and (jumps := Discontinuities(model)):
            self.score = Score(chain, jumps, seed)
        self.still = set((self.grid.lengths == 0).nonzero()[:, 0].tolist())

    @functools.cached_property
    def times(self) -> Tensor:
        """The output times."""
        if self.model.schedule.outputs is not None:
            return self.model.schedule.outputs
        return self.grid.plot_times(min(127, _PLOT_NUMBERS // self.size))

    @property
    def stored(self) -> int:
        """How many numbers the states and weights at all output times take."""
        model = self.model
        width = model.dim if model.record is None else math.prod(model.record.tail)
        return len(self.times) * self.n * model.batch.numel() * (width + 1)

    def start(self) -> tuple[Tensor, Tensor]:
        """The first states and log-weights."""
        shape = (self.n, *self.model.origin.shape)
        steer = None if self.guide is None else self.guide.start
        x, log_weights = self.model.start.sample(shape, derive_seed(self.seed, 1), steer)
        if self.score:
            x, score = self.score.start(x)
            log_weights = log_weights + score
        return self.chain.first_state(x), log_weights

    def _seeded(self, *purpose: int) -> Any:
        """A context in which the model's own draws follow the seed."""
        if not self.draws:
            return contextlib.nullcontext()
        return global_seed(derive_seed(self.seed, 6, *purpose), self.model.device)

    def legs(self, stops: Iterable[int], progress: bool | None) -> Iterable[tuple[int, int]]:
        """Pairs of nodes that cover the grid, from (0, 0) on, and end at each stop and observation.

        A leg is at most about the root of the number of steps, which bounds a gradient's memory.
        """
        steps = self.grid.steps
        longest = UNROLL * max(1 if self.checkpoints else 8, math.isqrt(steps) // UNROLL)
        nodes = {*stops, *self.chain.rows, *range(0, steps, longest), steps}
        legs = list(itertools.pairwise([0, *sorted(nodes)]))
        return progress_bar(legs, f"{self.n} particles", progress)

    def advance(
        self, x: Tensor, log_weights: Tensor, first: int, last: int
    ) -> tuple[Tensor, Tensor]:
        """Move along one leg, adding the potential's share to the log-weights."""
        if first == last or first in self.still:
            return x, log_weights
        x, log_weights = self.checked(self.move, x, log_weights, first, last)
        return x, log_weights

    def checked(
        self, move: Callable[..., Any], x: Tensor, log_weights: Tensor, first: int, last: int
    ) -> Sequence[Tensor]:
        """A function like `move`, which may return more. A large gradient calls it again."""
        move = functools.partial(move, first=first, last=last)
        if self.checkpoints and last - first > 1 and torch.is_grad_enabled():
            steps = LONG if self.score else self.grid.steps  # a score differentiates as it goes
            move = recomputed(move, steps, self.tensors)
        found = move(x, log_weights)
        if not (found[0].sum() * 0 + found[1].max() < math.inf):  # NaN persists: one test will do
            if self.guide is not None:
                self.guide.careful = True
            times = self.chain.times[first:last]
            explain(self.chain, times, x, lambda k, state: self._steered(first + k, state)[0])
        return found

    def move(self, x: Tensor, log_weights: Tensor, first: int, last: int) -> tuple[Tensor, Tensor]:
        """`advance` with no check, and so with no wait for the device."""
        while first < last:
            unrolled = (self.kernel.compiled or self.size < _SMALL) and not (
                self.score or self.draws
            )
            steps = UNROLL if unrolled and last - first >= UNROLL else 1
            with self._seeded(0, first):
                x, log_weights = self._steps(x, log_weights, first, steps)
            first += steps
        return x, log_weights

    def _steps(
        self, x: Tensor, log_weights: Tensor, first: int, steps: int
    ) -> tuple[Tensor, Tensor]:
        if self.score and torch.is_grad_enabled():
            return self._scored(self.score, first, x, log_weights)
        times, xi = self.chain.times[first : first + steps], self.noise(first, steps)
        table = self.guide and rows(self.guide.arriving, slice(first + 1, first + 1 + steps))
        if not self.kernel.compiled or twice.get():  # compiled code has one derivative
            return advance(self.chain, self.guide, table, times, x, log_weights, xi)
        table = table and each(for_compiler, table)
        state = (
            for_compiler(coordinates_first(x), 0),
            for_compiler(log_weights, log_weights.ndim + 1 - x.ndim),
        )
        times, xi = for_compiler(times), for_compiler(xi, 1)
        return self.kernel(self.chain, self.guide, table, times, *state, xi)

    def _scored(
        self, score: Score, k: int, x: Tensor, log_weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        xi, log_ratio = self._steered(k, x)
        if self.guide is None:  # a score's mean is zero, so its sample mean is noise alone
            x, killed, gained = score.step(k, x, xi, xi)
            gained = gained - (log_weights.detach().softmax(0).nan_to_num(0) * gained).sum(0)
        elif self.guide.undone:
            x, killed, gained = score.step(k, x, xi, xi)
        else:
            x, killed, gained = score.step(k, x, xi, self.noise(k, 1)[0])
            gained = self.guide.scored(gained)
        return x, log_weights + log_ratio - killed + gained

    def _steered(self, k: int, x: Tensor) -> tuple[Tensor, Tensor | float]:
        """The noise of step k, and its log-weight."""
        z = self.noise(k, 1)[0]
        if self.guide is None:
            return z, 0.0
        return self.guide.steer(rows(self.guide.arriving, k + 1), self.chain.times[k], x, z)

    def weights_at(self, node: int, x: Tensor) -> Tensor | None:
        """The log-weight from the observation and the terminal cost at a node, if there is any."""
        with self._seeded(1, node):
            weights = self.chain.weights_at(node, x)
        for name, value in weights.items():
            if not value.max() < math.inf:
                check_finite(
                    name,
                    value,
                    float(self.grid.times[node]),
                    self.chain.position(x),
                    allow=-math.inf,
                )
        return functools.reduce(torch.add, weights.values()) if weights else None

    def recorded(self, node: int, x: Tensor) -> Tensor:
        """What is stored of the states at a node."""
        x = self.chain.position(x)
        if self.model.record is None:
            return self.model.confine(x)
        with self._seeded(2, node):
            return self.model.record(self.grid.times[node].to(x.device), x)
