"""The search for the objective's minimum, and the curvature there.

`torch.optim.LBFGS` cannot bound its steps or back away from parameters that fail, and an objective
whose settings are held is good only near where they were chosen.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from torch_pathint.estimation.objective import FAILURES, MAX_HESSIAN, Objective

_MEMORY = 30  # steps, of L-BFGS; the settings are also chosen anew this often
_STALL = 10, 0.1  # steps, and the gain over them below which a large model has converged
_ROUNDS = 6
_SEEDS = 6
_LOPSIDED = 0.01  # a Hessian less symmetric than this has a kink within its differences
_FLAT = 1e-5  # an eigenvalue of the Hessian, in units of its diagonal, that counts as zero


class _Differences(NamedTuple):
    share: float  # of an error bar, that a step should be
    first: float  # the step to try
    slack: float  # by which it may be too short
    central: bool = True


_NARROW = _Differences(1e-3, 3e-5, 30, central=False)
_KINKED = _Differences(0.02, 0.01, 3)
_WIDE = _Differences(0.02, 1e-3, 30)
_UNEVEN = _Differences(0.3, 0.03, 3)
_SAMPLED = _Differences(1.0, 0.1, 3)


@dataclass
class Search:
    """`cov` is the inverse Hessian, and `loose` marks the coordinates that it leaves open."""

    objective: Objective
    u: Tensor
    max_steps: int
    report: Callable[[int, Tensor, float, Tensor], None]
    steps: int = 0
    cov: Tensor | None = None
    loose: Tensor | None = None
    pairs: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def excess(self, gradient: Tensor) -> float:
        """What is left to gain, by the present curvature."""
        return float(-gradient @ self._direction(gradient)) / 2

    def moved_by(self, other: Objective) -> bool:
        """Whether another objective clearly has its optimum elsewhere."""
        gradient, noise = self._noisy_gradient(other)
        return self.excess(gradient) > (0.05 + 5 * noise / _SEEDS if other.sampled else 0.01)

    def _noisy_gradient(self, objective: Objective) -> tuple[Tensor, float]:
        """The mean over some seeds, and the `excess` that chance alone gives one of them."""
        if not objective.sampled:
            return objective(self.u)[1], 0.0
        found = torch.stack([objective(self.u, seed + 1)[1] for seed in range(_SEEDS)])
        return found.mean(0), sum(map(self.excess, found - found.mean(0))) / (_SEEDS - 1)

    @property
    def enough(self) -> float:
        return 0.1 if self.objective.sampled else 1e-3

    def minimise(self) -> bool:
        """Whether it converged: a Newton step would move less than a twentieth of an error bar."""
        for _ in range(_ROUNDS):
            stopped = self.descend()
            self.objective.hold(self.u)
            if len(self.u) > MAX_HESSIAN:
                return stopped
            gradient, self.pairs = self.objective(self.u)[1], []
            downhill = self._measure(gradient)
            noise = self._noisy_gradient(self.objective)[1] if self.objective.sampled else 0
            if downhill is None and self.excess(gradient) < self.enough + min(1, 3 * noise):
                if (leap := self._leap()) is not None:
                    self.u, self.cov = self.u + leap, None
                    continue
                step = self._direction(gradient)
                if self.objective.parameters.size(step, self.u) < 0.1:
                    self.u = self.u + step
                return True
            if not stopped:
                break
            self.u = self.u if downhill is None else self.u + 0.1 * downhill
        return False

    def _leap(self) -> Tensor | None:
        """A better point some powers of ten away: log Z is flat in the log of a tiny parameter."""
        assert self.cov is not None and self.loose is not None
        wide = self.objective.parameters.positive & (self.loose | (self.cov.diag() > 4))
        units = torch.eye(len(self.u), dtype=torch.float64)[wide] * math.log(10)
        leaps = [power * unit for unit in units for power in range(-4, 7) if power]
        for a, b in itertools.combinations(units[:4], 2):
            leaps += [power * (a + sign * b) for power in (-2, -1, 1, 2, 3) for sign in (-1, 1)]
        value = self.objective.value
        best = min(leaps, key=lambda leap: value(self.u + leap), default=None)
        if best is None:
            return None
        margin = self.objective.roughness + 0.01 * bool((best < 0).any())  # zero may be the optimum
        return best if value(self.u + best) < value(self.u) - margin else None

    def _direction(self, gradient: Tensor) -> Tensor:
        """The two-loop recursion."""
        q, shares = -gradient, []
        for s, y in reversed(self.pairs):
            shares.append(s @ q / (s @ y))
            q = q - shares[-1] * y
        if self.cov is not None:
            q = self.cov @ q
        elif self.pairs:
            s, y = self.pairs[-1]
            q = q * (s @ y) / (y @ y)
        for (s, y), share in zip(self.pairs, reversed(shares), strict=True):
            q = q + (share - y @ q / (s @ y)) * s
        return q

    def descend(self) -> bool:
        """Take steps until they gain nothing; false if they run out first."""
        objective, size = self.objective, self.objective.parameters.size
        objective.hold(self.u)
        (loss, gradient), gains = objective(self.u), []
        while self.excess(gradient) > self.enough / 10 or not (self.pairs or self.cov is not None):
            if self.steps >= self.max_steps or objective.parameters.vanished(self.u):
                return False
            if (found := self._step(loss, gradient)) is None:
                break
            step, change = found[0], found[2] - gradient
            if step @ change > 1e-8 * step.norm() * change.norm():
                self.pairs = [*self.pairs[1 - _MEMORY :], (step, change)]
            gains.append(loss - found[1])
            self.u, self.steps, (loss, gradient) = self.u + step, self.steps + 1, found[1:]
            self.report(self.steps, self.u, loss, gradient)
            if len(gains) >= _STALL[0] and sum(gains[-_STALL[0] :]) < _STALL[1]:
                break
            assert objective.held_at is not None
            if size(self.u - objective.held_at, self.u) > 0.7 or self.steps % _MEMORY == 0:
                objective.hold(self.u)
                loss, gradient = objective(self.u)
        return True

    def _step(self, loss: float, gradient: Tensor) -> tuple[Tensor, float, Tensor] | None:
        """A backtracking search. Where values are too rough to compare, slopes decide."""
        step, most = self._direction(gradient), 1 if self.pairs or self.cov is not None else 0.3
        step = step / max(1.0, self.objective.parameters.size(step, self.u) / most)
        for _ in range(12 if step.any() else 0):
            try:
                new, slope = self.objective(self.u + step)
            except FAILURES:
                new, slope = math.inf, gradient
            expected = float(gradient @ step)
            level = new <= loss + self.objective.roughness and slope @ step <= -expected / 2
            if new <= loss + 1e-3 * expected or level:
                return step, new, slope
            step = step * min(0.5, max(0.1, -expected / (2 * (new - loss - expected))))
        return None

    def _measure(self, gradient: Tensor) -> Tensor | None:
        """Set `cov` and `loose`. If this is a saddle, return a direction that leads down."""
        least = torch.where(self.objective.parameters.positive, 1e-6, 1e-12 / (1 + self.u**2))
        for how in self._differences():
            hessian = torch.stack([self._column(k, gradient, how) for k in range(len(self.u))])
            scale = hessian.diag().abs().maximum(least).rsqrt()
            if ((hessian - hessian.T) * scale * scale[:, None]).abs().max() < _LOPSIDED:
                break
        values, vectors = torch.linalg.eigh((hessian + hessian.T) / 2 * scale * scale[:, None])
        flat = values < _FLAT
        self.loose = vectors[:, flat].square().sum(1) > 1e-3
        vectors = vectors * scale[:, None]
        self.cov = (
            vectors * torch.where(flat, values.abs().clamp(min=0.01), values) ** -1 @ vectors.T
        )
        reach = vectors[:, 0].abs().max()
        return vectors[:, 0] / reach if values[0] < -max(0.01, 0.1 * float(reach) ** 2) else None

    def _differences(self) -> list[_Differences]:
        """Those to try for the Hessian, narrowest first."""
        objective = self.objective
        if objective.sampled:
            return [_SAMPLED]
        if objective.blind or objective.cornered:
            return [_UNEVEN]
        return [_NARROW, _KINKED] if objective.posts[0].log_z.dtype == torch.float64 else [_WIDE]

    def _column(self, k: int, gradient: Tensor, how: _Differences) -> Tensor:
        """Differences of the gradient over a fair share of the error bar."""
        share, h, slack, central = how
        unit, column = torch.eye(len(self.u), dtype=torch.float64)[k], torch.zeros_like(self.u)
        for _ in range(4):
            try:
                up = self.objective(self.u + h * unit)[1]
                down = self.objective(self.u - h * unit)[1] if central else gradient
            except FAILURES:
                h /= 10
                continue
            column = (up - down) / (h * (1 + central))
            wanted = min(
                share * float(column[k].abs().rsqrt()),
                0.3 * share**0.5 * max(1, abs(float(self.u[k]))),
            )
            if wanted / slack <= h <= 5 * wanted:
                break
            h = wanted
        return column
