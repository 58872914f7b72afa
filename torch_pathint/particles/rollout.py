"""The one loop that moves particles along a chain."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torch_pathint.chain import Chain
from torch_pathint.errors import DivergenceError
from torch_pathint.model.model import check_finite
from torch_pathint.numerics.arrays import check_size
from torch_pathint.numerics.compilation import Kernel, coordinates_first, for_compiler
from torch_pathint.numerics.noise import ThreefryNoise, TorchNoise, derive_seed
from torch_pathint.particles.score import Score
from torch_pathint.reporting.progress import progress_bar

COMPILE_FROM = 10**8  # numbers updated: particles x steps x coordinates
CHECKPOINT_FROM = 10**7  # likewise; from here on gradients recompute steps in place of storing them
UNROLL = 8  # steps per compiled call, over which a state stays in registers
_PLOT_NUMBERS = 2**23  # spent on output times that were not asked for
_HUGE = 1e6


class Rollout:
    """n particles for each batch member, with noise that a seed and a step's number decide."""

    def __init__(self, chain: Chain, n: int, seed: int, compile: bool | None) -> None:
        model = chain.model
        model.require_density("Sampling")
        self.chain, self.model, self.grid, self.n, self.seed = chain, model, chain.grid, n, seed
        self.size = n * model.origin.numel()
        check_size("One state of all particles", self.size, "Use fewer particles.", 2**28)
        work = self.size * self.grid.steps
        compile = work >= COMPILE_FROM if compile is None else compile
        shape = (n, *model.batch, model.diffusion.sources)
        source = ThreefryNoise if compile and model.device.type == "cpu" else TorchNoise
        self.noise = source(derive_seed(seed, 0), shape, model.origin)
        self.kernel = Kernel(Chain.advance, compile, fuse=True)
        self.checkpoints = work >= CHECKPOINT_FROM and model.differentiable
        self.score = Score(chain)
        self.scored = self.score.needed and model.differentiable
        self.still = set((self.grid.lengths == 0).nonzero()[:, 0].tolist())

    @functools.cached_property
    def times(self) -> Tensor:
        """The output times."""
        if self.model.outputs is not None:
            return self.model.outputs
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
        return self.model.start.sample(shape, derive_seed(self.seed, 1))

    def legs(self, stops: Iterable[int], progress: bool | None) -> Iterator[tuple[int, int]]:
        """Pairs of nodes that cover the grid, from (0, 0) on, and end at each stop and observation.

        A leg is at most about the root of the number of steps, which bounds a gradient's memory.
        """
        steps = self.grid.steps
        longest = UNROLL * max(8, math.isqrt(steps) // UNROLL)
        nodes = {*stops, *self.chain.rows, *range(0, steps, longest), steps}
        with progress_bar(steps, f"{self.n} particles", progress) as bar:
            for first, last in itertools.pairwise([0, *sorted(nodes)]):
                yield first, last
                bar.update(last - first)

    def advance(
        self, x: Tensor, log_weights: Tensor, first: int, last: int
    ) -> tuple[Tensor, Tensor]:
        """Move along one leg, adding the potential's share to the log-weights."""
        if first == last or first in self.still:
            return x, log_weights
        if self.checkpoints and last - first > 1 and torch.is_grad_enabled():
            moved, weighed = checkpoint(
                self._run,
                x,
                log_weights,
                first,
                last,
                use_reentrant=False,
                preserve_rng_state=False,
            )
        else:
            moved, weighed = self._run(x, log_weights, first, last)
        if not (moved.sum() * 0 + weighed.max() < math.inf):  # NaN persists, so one test will do
            self._explain(x, first, last)
        return moved, weighed

    def _run(self, x: Tensor, log_weights: Tensor, first: int, last: int) -> tuple[Tensor, Tensor]:
        scored = self.scored and torch.is_grad_enabled()
        while first < last:
            unrolled = self.kernel.compiled and not scored and last - first >= UNROLL
            steps = UNROLL if unrolled else 1
            times, xi = self.chain.times[first : first + steps], self.noise(first, steps)
            if scored:
                x, log_weights = self.score.step(first, x, log_weights, xi[0])
            elif self.kernel.compiled:
                state = for_compiler(coordinates_first(x), 0), for_compiler(log_weights, 0)
                times, xi = for_compiler(times, -1), for_compiler(xi, 1)
                x, log_weights = self.kernel(self.chain, times, *state, xi)
            else:
                x, log_weights = self.chain.advance(times, x, log_weights, xi)
            first += steps
        return x, log_weights

    def weights_at(self, node: int, x: Tensor) -> Tensor | None:
        """The log-weight from the observation and the terminal cost at a node, if there is any."""
        weights = self.chain.weights_at(node, x)
        for name, value in weights.items():
            if not value.max() < math.inf:
                check_finite(name, value, float(self.grid.times[node]), x, allow=-math.inf)
        return functools.reduce(torch.add, weights.values()) if weights else None

    def recorded(self, node: int, x: Tensor) -> Tensor:
        """What is stored of the states at a node."""
        if self.model.record is None:
            return self.model.confine(x)
        return self.model.record(self.grid.times[node].to(x.device), x)

    @torch.no_grad()
    def _explain(self, x: Tensor, first: int, last: int) -> None:
        """Walk a failed leg again, step by step, to name the function, the time and the state."""
        model = self.model
        for k in range(first, last):
            times, t, xi = self.chain.times[k], float(self.grid.times[k]), self.noise(k, 1)[0]
            if not x.abs().max() < _HUGE * (1 + model.origin.abs().max()):
                break
            for term in (model.drift, model.diffusion.term):
                if term is not None:
                    _check(term.name, term(times[0], x), t, x)
            moved, killed = self.chain.step(times, x, xi)
            if model.drift is not None and moved.isnan().any():  # Heun's second look at the drift
                noise = model.diffusion.times(model.diffusion(times[0], x) * times[2].sqrt(), xi)
                guess = x + model.drift(times[0], x) * times[2] + noise
                _check("drift", model.drift(times[0], guess), t, guess)
            if model.potential is not None and killed is not None and moved.isfinite().all():
                for state in (moved,) if self.chain.euler else (x, moved):
                    rate = model.potential(times[1], state)
                    check_finite("potential", rate, float(times[1]), state, allow=math.inf)
            x = moved
        raise DivergenceError(
            f"Paths overflowed by t = {t:.10g}. Use a shorter `dt`; if that does not help, "
            "`drift` drives the process itself to infinity"
        )


def _check(name: str, value: Tensor, t: float, x: Tensor) -> None:
    """An infinite drift or noise is an overflow, which a shorter step may cure; NaN is not."""
    check_finite(name, value.nan_to_num(math.nan, 0, 0), t, x)
