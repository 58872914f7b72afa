"""Model-predictive path integral control."""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from torch_pathint.control.plants import Continuous, Discrete
from torch_pathint.control.task import ControlProblem
from torch_pathint.errors import ExtinctionError
from torch_pathint.numerics.arrays import as_tensor, check_size, count, positive
from torch_pathint.numerics.compilation import Kernel
from torch_pathint.numerics.derivatives import autograd_available
from torch_pathint.numerics.noise import (
    Noise,
    ThreefryNoise,
    TorchNoise,
    derive_seed,
    global_seed,
    global_state,
    resolve_seed,
)
from torch_pathint.particles.rollout import UNROLL, advance

COMPILE_FROM = 2**15  # samples x steps x environments
_THREEFRY_FROM = 2**16  # normals for one command
_WHOLE = 64  # steps; a fixed horizon up to this is one compiled call
_SLOW, _STRETCH = 4, 3.0
Plant = Continuous | Discrete


def stretched(z: Tensor) -> tuple[Tensor, Tensor]:
    """Samples `(steps, n, *envs, m)` from standard normal ones, and their log-weights.

    White noise seldom pushes one way for long, and so finds a better manoeuvre late. Half of the
    samples are therefore stretched along the slowest cosines, and all weighed as that mixture.
    """
    (steps, n), upto = z.shape[:2], partial(torch.arange, dtype=z.dtype, device=z.device)
    orders = upto(min(_SLOW, steps))[:, None]
    phases = (upto(steps) + 0.5) * (math.pi / steps)
    cosines = (orders * phases).cos() * ((2 - (orders == 0).to(z)) / steps).sqrt()
    later = (upto(n) >= n / 2).view(-1, *[1] * (z.ndim - 2))
    slow = torch.tensordot(cosines, z, 1)
    extra = slow * ((_STRETCH - 1) * later)
    excess = (slow + extra).square().sum((0, -1)) * ((1 - _STRETCH**-2) / 2)
    log_odds = math.log((n // 2 + 1e-30) / (n - n // 2))
    log_density = softplus(excess + log_odds - len(slow) * z.shape[-1] * math.log(_STRETCH))
    return z + torch.tensordot(cosines.T, extra, 1), -log_density


def mirrored(plant: Plant, x: Tensor, plan: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
    """The first states and the inputs of the samples z, and then of -z."""
    sign = 1 - 2 * torch.arange(2, dtype=z.dtype, device=z.device).view(2, *[1] * (z.ndim - 1))
    inputs = plant.inputs(plan[:, None, None], z[:, None] * sign).flatten(1, 2)
    return x.expand(inputs.shape[1], *x.shape), inputs


def improve(
    plant: Plant, move: Callable[..., Any], times: Tensor, x: Tensor, plan: Tensor, half: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The samples' mean under their weights, its first control, and the largest log-weight.

    The `plan` `(steps, *envs, m)` is in noise units. It is never clamped, which would bias it.
    """
    z, log_weights = stretched(half)
    x, inputs = mirrored(plant, x, plan, z)
    x, gains = move(plant, None, None, times, x, x.new_zeros(x.shape[:-1]), inputs)
    gains = gains - plant.final_cost(times[-1, 1], x) + 0 * x.sum(-1)  # so that NaN shows
    cost = torch.einsum("k...i,kn...i->n...", plant.cost_slope(plan), z)
    log_weights = torch.cat([log_weights - cost, log_weights + cost]) + plant.gain * gains
    plan = plan + torch.einsum("n...,kn...i->k...i", torch.sub(*log_weights.softmax(0).chunk(2)), z)
    return plan, plant.units.bounded(plan[0]), log_weights.amax(0)


class MPPI:
    """A controller that improves its plan by one round of importance sampling at each call.

    The task's temperature sets both the sampling noise and the weights.

    Args:
        samples: paths for each environment and command, in mirrored pairs.
        horizon: how far ahead to plan; the terminal cost applies there. None plans up to tf.
        dt: the time between commands, and the step of the plan.
        compile: None compiles from 2^15 samples x steps x environments on.

    >>> task = ControlProblem(terminal_cost=lambda x: x**2 / 2, start=[1.0], t_span=(0, 1))
    >>> controller = MPPI(task, samples=50_000, horizon=1.0, dt=0.25, seed=0, compile=False)
    >>> round(controller.command([1.0]).item(), 1)
    -0.5
    """

    @autograd_available()
    def __init__(
        self,
        task: ControlProblem | Discrete,
        samples: int = 1024,
        horizon: float | None = None,
        dt: float = 0.05,
        *,
        scheme: str | None = None,
        seed: int | None = None,
        compile: bool | None = None,
    ) -> None:
        self.samples, self.dt = count("samples", samples, least=2), positive("dt", dt)
        self.seed, self.compile, self.calls = resolve_seed(seed), compile, 0
        self.t0, tf = task.t_span if isinstance(task, ControlProblem) else (0.0, 1.0)
        self.recedes = horizon is not None
        ahead = tf - self.t0 if horizon is None else positive("horizon", horizon)
        self.steps = max(1, round(ahead / self.dt))
        if not self.recedes:
            self.dt = ahead / self.steps
        check_size("The samples", self.steps * self.samples, "Use fewer, or a longer `dt`.", 2**28)
        self.plant: Plant = (
            task if isinstance(task, Discrete) else Continuous(task, self.steps, self.dt, scheme)
        )
        self._clock = self.plant.times.new_tensor([1, 1, 0])
        self._plan: Tensor | None = None
        self.reset()

    @classmethod
    @autograd_available()
    def from_dynamics(
        cls,
        dynamics: Callable[[Tensor, Tensor], Tensor],
        running_cost: Callable[[Tensor, Tensor], Tensor],
        noise_cov: Any,
        samples: int = 1024,
        horizon: int = 40,
        *,
        temperature: float = 1.0,
        terminal_cost: Callable[[Tensor], Tensor] | None = None,
        control_bounds: tuple[Any, Any] | None = None,
        seed: int | None = None,
        compile: bool | None = None,
    ) -> "MPPI":
        """A controller for `dynamics(state, action)` and `running_cost(next_state, action)`.

        Both take `(K, d)` and `(K, m)`. `horizon` counts steps. `noise_cov`, a number, `(m,)` or
        `(m, m)`, is the covariance of the sampled actions; as a tensor it sets dtype and device.
        """
        functions, steps = (dynamics, running_cost, terminal_cost), count("horizon", horizon)
        plant = Discrete(functions, noise_cov, steps, temperature, control_bounds)
        return cls(plant, samples, steps, 1.0, seed=seed, compile=compile)

    def reset(self, where: Any = None) -> None:
        """Forget the plan and restart the clock; or forget the plans where a mask is true."""
        if where is None:
            self._plan, self._planned_at, self._next = None, self.t0, self.t0
        elif self._plan is not None:
            done = torch.as_tensor(where, device=self._plan.device)
            if done.dtype != torch.bool or done.shape != self._plan.shape[1:-1]:
                raise ValueError("`where` must hold one boolean for each environment")
            self._plan = self._plan.masked_fill(done[..., None], 0)

    @property
    def plan(self) -> Tensor:
        """The controls that the last command planned, `(steps, *envs, m)`."""
        if self._plan is None:
            raise AttributeError("There is no `plan` before the first `command`")
        return self.plant.units.bounded(self._plan)

    @property
    def compiled(self) -> bool:
        """Whether the last command ran compiled."""
        return self.calls > 0 and self._kernel.compiled

    def command(self, x: Any) -> Tensor:
        """The control `(*envs, m)` for states `(*envs, d)`, `dt` after the last command."""
        return self(self._next, x)

    @torch.no_grad()
    @autograd_available()
    def __call__(self, t: Tensor | float, x: Any) -> Tensor:
        """The same at a given time, which makes this a policy."""
        t, x, plant = float(t), self._state(x), self.plant
        plan = self._shifted(t, x.shape[:-1])
        half = self._noise(self.calls * 8, 8).flatten()[: self._normals]
        half = half.view(self.steps, plant.controls, -1, *x.shape[:-1]).movedim(1, -1)[: len(plan)]
        times = torch.add(plant.times[: len(plan)], self._clock, alpha=t - self.t0)
        with self._seeded(x.device):
            if self._whole:
                better, u, peak = self._kernel(plant, advance, times, x, plan, half)
            else:
                better, u, peak = improve(plant, self._in_pieces, times, x, plan, half)
        if not math.isfinite(peak.sum()):
            plant.explain(times, *mirrored(plant, x, plan, stretched(half)[0]))
            raise ExtinctionError(
                f"All {self.samples} samples have an infinite cost. Use more, or a finite penalty"
            )
        self._plan, self._next, self.calls = better, t + self.dt, self.calls + 1
        return u

    @contextlib.contextmanager
    def _seeded(self, device: torch.device) -> Iterator[None]:
        """The plant's own draws follow the seed. One that makes none is spared the cost of that."""
        if self.calls and not self.plant.random:
            yield
            return
        with global_seed(derive_seed(self.seed, 1, self.calls), device):
            before = global_state(device)
            yield
            self.plant.random |= not torch.equal(before, global_state(device))

    def _state(self, x: Any) -> Tensor:
        like = self.plant.like
        x = as_tensor("x", x).detach().to(like).contiguous()
        if x.ndim == 0 or (like.ndim and x.shape[-like.ndim :] != like.shape):
            wanted = ", ".join(map(str, like.shape)) or "d"
            raise ValueError(f"`x` has shape {tuple(x.shape)}, but must be (..., {wanted})")
        if not math.isfinite(x.sum()):
            raise ValueError("`x` must be finite")
        return x

    def _shifted(self, t: float, envs: torch.Size) -> Tensor:
        """The last plan, less the steps that have passed since."""
        plan, passed = self._plan, math.floor((t - self._planned_at) / self.dt + 0.5)
        self._planned_at += passed * self.dt
        if plan is None or plan.shape[1:-1] != envs or passed < 0:
            self._prepare(envs)
            plan = self.plant.like.new_zeros(0, *envs, self.plant.controls)
        left = self.steps - (0 if self.recedes else round((self._planned_at - self.t0) / self.dt))
        plan = plan[max(0, passed) :]
        return torch.cat(
            [plan, plan.new_zeros(min(self.steps, max(1, left)) - len(plan), *plan.shape[1:])]
        )

    def _prepare(self, envs: torch.Size) -> None:
        like, paths = self.plant.like, 2 * math.ceil(self.samples / 2) * envs.numel()
        self._normals = self.steps * self.plant.controls * paths // 2
        check_size("The samples", 2 * self._normals, "Use fewer, or fewer environments.", 2**28)
        compile = paths * self.steps >= COMPILE_FROM if self.compile is None else self.compile
        self._whole = self.recedes and self.steps <= _WHOLE
        function: Any = improve if self._whole else advance
        last = self._kernel if self.calls else None
        self._kernel: Kernel = Kernel(
            function, compile, static=True, fuse=True, graphs=like.is_cuda, after=last
        )
        large = compile and like.device.type == "cpu" and self._normals >= _THREEFRY_FROM
        source = ThreefryNoise if large else TorchNoise
        self._noise: Noise = source(
            derive_seed(self.seed, 0), (math.ceil(self._normals / 8),), like
        )

    def _in_pieces(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        """`advance`, in calls of two lengths, so that a long or shrinking plan compiles twice."""
        *model, times, x, log_weights, inputs = arguments
        k = 0
        while k < len(times):
            piece = slice(k, k := k + (UNROLL if len(times) - k >= UNROLL else 1))
            state = x.contiguous(), log_weights, inputs[piece].contiguous()
            x, log_weights = self._kernel(*model, times[piece], *state)
        return x, log_weights
