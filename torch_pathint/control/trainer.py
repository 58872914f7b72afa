"""The state of a training run, and the steps that move it on."""

import contextlib
import copy
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_pathint.control import losses, warm_start
from torch_pathint.control.evaluation import extrapolated, standard_error
from torch_pathint.control.loop import ClosedLoop, Paths
from torch_pathint.errors import DivergenceError, NonFiniteError
from torch_pathint.nn.policies import LinearPolicy
from torch_pathint.numerics.noise import derive_seed, global_seed
from torch_pathint.numerics.processes import ALONE, Processes

_CHECK_PATHS = 512
_WARM_PASSES = 16
_TRIAL = 100  # updates
_MAX_STEPS = 1024  # of time, where the step was left open
_STEP_ERROR = 0.05  # what halving the step may save, as a share of the control's own cost
_TIE = 0.005  # a later policy replaces the best unless it costs this much more, as the same share
_CLOSE = 0.001  # a gap below this share counts as none
_RISE, _DECAY = 20, 300  # updates over which the learning rate rises, and then halves
_AVERAGED = 50  # updates
_PLAIN = "step", "close", "setbacks", "best", "lowest", "least_gap", "usual_norm"


class Check(NamedTuple):
    """The averaged policy, measured on the same Brownian paths each time."""

    cost: float
    gap: float
    ess: float
    times: Tensor
    paths: Paths


class Trainer:
    """Adam on the policy, with a running average of its weights, of which the best is kept.

    Nothing depends on how many steps will be taken, and all randomness follows from the seed and
    the step's number. A run that is resumed from a regular check therefore matches an unbroken one.
    """

    def __init__(
        self, loop: ClosedLoop, batch: int, lr: float, seed: int, refine: bool, processes: Processes
    ) -> None:
        assert isinstance(loop.policy, nn.Module)
        self.loop, self.policy = loop, loop.policy.eval()  # so that one path never affects another
        self.batch, self.lr, self.seed, self.refine = batch, lr, seed, refine
        self.processes = processes
        self.weights = [weight for weight in self.policy.parameters() if weight.requires_grad]
        if not self.weights:
            raise ValueError("`policy` has no parameters to train")
        self.step = self.halvings = 0
        self.close = self.setbacks = 0  # checks in a row with no gap, and clearly behind the best
        self.best: dict[str, Any] = {}
        self.lowest: Tensor | None = None  # the paths' costs at the best check so far
        self.least_gap = 0.0  # and the gap then
        self._begin()

    @property
    def optimal(self) -> bool:
        return self.close >= 4

    def _begin(self) -> None:
        self.optimiser = torch.optim.Adam(self.weights, self.lr, betas=(0.9, 0.99), fused=True)
        self.average = [weight.detach().clone() for weight in self.weights]
        self.usual_norm = torch.inf

    def state_dict(self) -> dict[str, Any]:
        state = {"latest": self.policy.state_dict(), "optimiser": self.optimiser.state_dict()}
        return state | {name: getattr(self, name) for name in (*_PLAIN, "halvings", "average")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.policy.load_state_dict(state["latest"])
        self.optimiser.load_state_dict(state["optimiser"])
        for name in _PLAIN:
            setattr(self, name, state[name])
        self.average = [a.to(w) for a, w in zip(state["average"], self.weights, strict=True)]
        while self.halvings < state["halvings"]:
            self._halve()

    def _agree(self) -> None:
        """Work that every process does for itself may round differently, so the first decides."""
        if self.processes.size > 1:
            self.load_state_dict(self.processes.from_first(self.state_dict))

    def retreat(self) -> None:
        """Go on from the best weights."""
        self.policy.load_state_dict(self.best)
        self._begin()

    def _halve(self) -> bool:
        if possible := self.refine and 2 * self.loop.grid.steps <= _MAX_STEPS:
            self.loop, self.halvings = self.loop.halved(), self.halvings + 1
        return possible

    @contextlib.contextmanager
    def _attempt(self, *purpose: int) -> Iterator[int]:
        """A seed, also for the global generator. If paths overflow, the step is halved."""
        seed = derive_seed(self.seed, *purpose)
        try:
            with global_seed(seed, self.loop.model.device):
                yield seed
        except DivergenceError:
            if not self._halve():
                raise

    def prepare(self, warm: bool) -> None:
        """Set the scales of a new policy, and let it copy the Gaussian approximation."""
        paths = None
        while paths is None:
            with self._attempt(1) as seed, torch.no_grad():
                paths = self.loop.run(2 * losses.PARTS * self.batch, seed)
        with self._attempt(1):
            lessons = warm_start.lessons(self.loop, paths, seed) if warm else None
            if isinstance(self.policy, LinearPolicy) and not self.policy.calibrated:
                size = warm_start.typical_control(self.loop, lessons or paths, bool(lessons))
                self.policy.calibrate((lessons or paths).x, size)
            if lessons:
                fit = lessons.x[:-1], lessons.u, self.batch
                list(
                    self._descend(losses.fit_controls(self.loop, *fit, passes=_WARM_PASSES), ALONE)
                )
                self._swap()
        self.step = 0
        self._begin()
        self._agree()

    def race(self, contenders: list[losses.Loss]) -> int:
        """Which loss does best in a short trial. It takes a clear lead to beat the first."""
        start, loop, results = copy.deepcopy(self.state_dict()), self.loop, []
        for loss in contenders:
            costs = torch.full((), torch.inf)
            with contextlib.suppress(NonFiniteError):
                list(self.advance(loss, _TRIAL))
                self.check()
                costs = torch.as_tensor(self.lowest)
            results.append(costs)
            self.loop, self.halvings = loop, start["halvings"]
            self.load_state_dict(copy.deepcopy(start))
        best = min(range(len(results)), key=lambda k: float(results[k].mean()))
        return best if results[0].isinf().all() or _clearly(results[0] - results[best], 0) else 0

    def advance(self, loss: losses.Loss, stop: int) -> Iterator[tuple[float, float]]:
        """Update until step `stop`, and yield each loss with its gradient's norm."""
        while self.step < stop:
            with self._attempt(0, self.step) as seed:
                share = self.processes.share(self.batch, least=2), self.processes.seed(seed)
                values = itertools.islice(loss(self.loop, *share), stop - self.step)
                figures = list(self._descend(values, self.processes))
                yield from figures

    def _descend(
        self, values: Iterator[Tensor], processes: Processes
    ) -> Iterator[tuple[float, float]]:
        while True:
            with processes.together():
                value = next(values, None)
            if value is None:
                return
            self.optimiser.zero_grad()
            value.backward(inputs=self.weights)
            value = value.detach()
            grads = [torch.zeros_like(w) if w.grad is None else w.grad for w in self.weights]
            processes.average([value, *grads])
            for weight, grad in zip(self.weights, grads, strict=True):
                weight.grad = grad
            norm = float(nn.utils.clip_grad_norm_(self.weights, 3 * self.usual_norm))
            if not (value.isfinite() and norm < torch.inf):
                raise NonFiniteError(
                    f"The loss is {value.item():.4g}, with a gradient of norm {norm:.4g}, at step "
                    f"{self.step + 1}. Lower `lr`, or check the costs and their derivatives. An "
                    'infinite cost needs `loss="cross_entropy"`'
                )
            if norm > 0:
                usual = self.usual_norm
                self.usual_norm = (
                    norm if usual == torch.inf else 0.9 * usual + 0.1 * min(norm, 3 * usual)
                )
            self.step += 1
            rate = min(1, self.step / _RISE) / (1 + self.step / _DECAY)
            self.optimiser.param_groups[0]["lr"] = self.lr * rate
            self.optimiser.step()
            for mean, weight in zip(self.average, self.weights, strict=True):
                mean.lerp_(weight.detach(), max(1 / _AVERAGED, 10 / (self.step + 9)))
            yield value.item(), norm

    def _swap(self) -> None:
        for mean, weight in zip(self.average, self.weights, strict=True):
            mean.data, weight.data = weight.data, mean.data

    @torch.no_grad()
    def check(self) -> Check:
        """Measure the averaged policy; keep it unless it is clearly worse; shorten a long step."""
        self._swap()
        try:
            loop, coarse, fine = self._on_two_grids()
            weights = copy.deepcopy(self.policy.state_dict())
        finally:
            self._swap()
        # The log-weights have the mean of -cost, and far less variance near the optimum.
        costs = fine.per_start(-extrapolated(coarse.log_weights, fine.log_weights)).cpu()
        shifts = loop.units.to_noise(coarse.u) * loop.root_dt
        effort = float(shifts.square().sum((0, -1)).mean()) / 2
        gaps = extrapolated(coarse.gaps(), fine.gaps())
        gap = gaps.mean().clamp(min=0)
        if self.lowest is None or costs.mean() < self.lowest.mean():
            self.lowest, self.least_gap = costs, float(gap)
        # Where paths change route, the gap shows a loss that the costs' noise hides.
        worse = _clearly(costs - self.lowest, _TIE * effort)
        worse = worse or _clearly(gaps, 2 * self.least_gap + _TIE * effort)
        self.best, self.setbacks = (self.best, self.setbacks + 1) if worse else (weights, 0)
        saving = fine.per_start(fine.log_weights - coarse.log_weights)
        if _clearly(saving * saving.mean().sign(), _STEP_ERROR * (effort + 0.5)):
            self._halve()
        self.close = self.close + 1 if gap <= _CLOSE * effort else 0
        self._agree()
        cost, gap = (loop.task.temperature * value for value in (costs.mean(), gap))
        return Check(float(cost), float(gap), float(fine.ess().mean()), loop.grid.times, coarse)

    def _on_two_grids(self) -> tuple[ClosedLoop, Paths, Paths]:
        while True:
            with self._attempt(2) as seed:
                coarse = self.loop.run(_CHECK_PATHS, seed, grouped=True, merge=2)
                fine = self.loop.halved().run(_CHECK_PATHS, seed, grouped=True, keep={0})
                return self.loop, coarse, fine


def _clearly(samples: Tensor, limit: float) -> bool:
    """Whether the mean, over paths and the batch, is above the limit by more than its noise."""
    samples = samples.reshape(len(samples), -1).mean(1)
    return bool(samples.mean() > limit + 2 * standard_error(samples))
