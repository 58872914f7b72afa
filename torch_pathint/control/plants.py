"""The two kinds of model that `MPPI` plans on. Both step as a `Chain` does.

In a plant's `units` the sampling noise is standard, and `gain` turns its costs into log-weights.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_pathint.chain import Chain
from torch_pathint.control.task import ControlProblem, Units, control_limits, model_of
from torch_pathint.diagnosis import explain
from torch_pathint.errors import NonFiniteError
from torch_pathint.model.model import check_finite
from torch_pathint.model.rounding import require_resolved
from torch_pathint.numerics.arrays import in_own_dtype, positive
from torch_pathint.numerics.matrices import eye, mv
from torch_pathint.numerics.timegrid import TimeGrid

_RANGE = 4  # the least width of the bounds, in standard deviations of the samples


class Continuous:
    """A `ControlProblem`, in `steps` steps of `dt` from its t0."""

    def __init__(self, task: ControlProblem, steps: int, dt: float, scheme: str | None) -> None:
        self.model = model = model_of(task)
        require_resolved(model, dt, "the plan")
        times = model.t_span[0] + dt * torch.arange(steps + 1, dtype=torch.float64)
        self.chain = Chain(model, TimeGrid(times, torch.zeros(0, dtype=torch.long)), scheme)
        self.step, self.times = self.chain.step, self.chain.times
        self.like, self.controls, self.random = model.origin, task.controls, model.random
        units = task.units(model.origin)
        self._noise_units = Units(units.root.detach() * math.sqrt(dt), units.bounds)
        # Samples far wider than the bounds would find plans that only luck can follow. So the
        # temperature falls as far as the loosest control needs, and the others narrow further.
        narrowing = model.origin.new_ones(self.controls)
        if units.bounds is not None:
            spread = self._noise_units.to_control(narrowing.diag()).norm(dim=0)
            narrowing = (_RANGE * spread / (units.bounds[1] - units.bounds[0])).clamp(min=1)
        root = self._noise_units.root
        self.units = Units(root * (narrowing[:, None] if units.full else narrowing), units.bounds)
        self.gain = narrowing.min() ** 2
        axes = self._noise_units.to_noise(self.units.to_control(eye(narrowing)))
        self._metric = self.gain * axes @ axes.T

    def inputs(self, plan: Tensor, z: Tensor) -> Tensor:
        """What `step` takes. As in the task, the bounds hold the control and leave the noise free.

        What the plan has beyond a bound then acts as that bound's Lagrange multiplier.
        """
        return self._noise_units.to_noise(self.units.bounded(plan) + self.units.to_control(z))

    def cost_slope(self, plan: Tensor) -> Tensor:
        """The gradient of the control's cost, as a log-weight."""
        return mv(self._metric, plan)

    def final_cost(self, t: Tensor, x: Tensor) -> Tensor | float:
        return 0 if self.model.terminal is None else self.model.terminal(t, x)

    def explain(self, times: Tensor, x: Tensor, inputs: Tensor) -> None:
        end = x
        for row, xi in zip(times, inputs, strict=True):
            end, cost = self.step(row, end, xi)
            if not end.isfinite().all() or (cost is not None and not cost.min() > -math.inf):
                explain(self.chain, times, x, lambda k, state: inputs[k])
        if (terminal := self.model.terminal) is not None:
            check_finite(terminal.name, terminal(row[1], end), float(row[1]), end, math.inf)


class Discrete:
    """Functions of flat batches `(K, d)` and `(K, m)`, as pytorch_mppi calls them."""

    def __init__(
        self,
        functions: tuple[
            Callable[..., Tensor], Callable[..., Tensor], Callable[..., Tensor] | None
        ],
        noise_cov: Any,
        steps: int,
        temperature: float,
        control_bounds: Any,
    ) -> None:
        self.dynamics, self.running_cost, self.terminal_cost = functions
        self.gain = 1 / positive("temperature", temperature)
        self.random = False  # as far as is known; a first command shows it
        cov = in_own_dtype("noise_cov", noise_cov).detach()
        cov = cov if cov.ndim > 1 else torch.atleast_1d(cov).diag()
        if cov.shape != (len(cov), len(cov)) or torch.linalg.cholesky_ex(cov).info:
            raise ValueError("`noise_cov` must be positive, or a positive definite (m, m) matrix")
        self.like, self.controls = cov.new_zeros(()), len(cov)
        root = torch.linalg.cholesky(cov.inverse())
        root = root if root.tril(-1).any() else root.diag()
        self.units = Units(root, control_limits(control_bounds, len(cov)))
        self.times = torch.zeros(steps, 3, dtype=torch.float64, device=cov.device)

    def inputs(self, plan: Tensor, z: Tensor) -> Tensor:
        """There is no noise but the sampled action, so all of that is clamped."""
        return self.units.bounded(plan + z)

    def cost_slope(self, plan: Tensor) -> Tensor:
        return plan

    def step(self, times: Tensor, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        u = u.flatten(0, -2)
        moved = self.dynamics(x.flatten(0, -2).clone(), u)  # it may work in place
        cost = self.running_cost(moved, u)
        if moved.shape != (len(u), x.shape[-1]) or cost.shape not in ((len(u),), (len(u), 1)):
            raise ValueError(
                f"For {len(u)} states, `dynamics` and `running_cost` must return shapes "
                f"{(len(u), x.shape[-1])} and {(len(u),)}, not {tuple(moved.shape)} and "
                f"{tuple(cost.shape)}"
            )
        return moved.view(x.shape).to(x.dtype), cost.view(x.shape[:-1]).to(x.dtype)

    def final_cost(self, t: Tensor, x: Tensor) -> Tensor | float:
        if self.terminal_cost is None:
            return 0
        return self.terminal_cost(x.flatten(0, -2)).view(x.shape[:-1]).to(x.dtype)

    def explain(self, times: Tensor, x: Tensor, inputs: Tensor) -> None:
        for k, u in enumerate(inputs):
            x, cost = self.step(times[k], x, u)
            if not (x.isfinite().all() and cost.min() > -math.inf):
                name = "running_cost" if x.isfinite().all() else "dynamics"
                raise NonFiniteError(f"`{name}` returned NaN or an infinity, {k + 1} steps ahead")
        if not torch.as_tensor(self.final_cost(times[-1], x)).min() > -math.inf:
            raise NonFiniteError("`terminal_cost` returned NaN or minus infinity")
