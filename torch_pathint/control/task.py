"""The statement of a control problem, and the `Problem` that solves it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_pathint.model.adapters import Renamed
from torch_pathint.model.model import Model
from torch_pathint.model.probe import Precedent
from torch_pathint.model.problem import Function, Problem, Statement, as_bounds
from torch_pathint.numerics.arrays import as_finite, attach
from torch_pathint.numerics.derivatives import autograd_available
from torch_pathint.numerics.matrices import inverse, mm, mv

Policy = Callable[[Tensor, Tensor], Tensor]


class ControlProblem(Statement):
    """Choose u(t, x) to minimise an expected cost.

        dx = (drift(t, x) + B u) dt + sqrt(lambda) B R^-1/2 dW
        cost = E[terminal_cost(x(tf)) + integral (state_cost(t, x) + u.R.u / 2) dt]

    Args:
        drift: `(t, x) -> (..., d)`. None is zero.
        actuation: B. A number, a `(d,)` diagonal, a `(d, m)` matrix, or a function of `(t, x)`
            that returns `(..., d)` or `(..., d, m)`.
        state_cost: `(t, x) -> (...)`.
        terminal_cost: `x -> (...)`.
        control_cost: R, positive definite. A number, an `(m,)` diagonal or an `(m, m)` matrix.
        temperature: lambda, which sets the strength of the noise.
        control_bounds: `(low, high)`, each a number, `(m,)` or None. Controls are clamped to them.
        start, t_span, start_std, bounds: as for `Problem`.

    >>> from torch_pathint import solve
    >>> task = ControlProblem(state_cost=lambda t, x: x**2 / 2, start=[3.0], t_span=(0, 1))
    >>> round(-float(solve(task.problem).log_z), 4)
    3.6441
    """

    drift: Function | None
    actuation: Function | Tensor
    state_cost: Function | None
    terminal_cost: Function | None
    control_cost: Tensor
    temperature: Tensor
    start_std: Tensor | None

    @autograd_available()
    def __init__(
        self,
        drift: Function | None = None,
        actuation: Any = 1.0,
        *,
        state_cost: Function | None = None,
        terminal_cost: Function | None = None,
        control_cost: Any = 1.0,
        temperature: Any = 1.0,
        control_bounds: tuple[Any, Any] | None = None,
        start: Any,
        t_span: Any,
        start_std: Any = None,
        bounds: tuple[Any, Any] | None = None,
    ) -> None:
        super().__init__()
        for name, cost in (("state_cost", state_cost), ("terminal_cost", terminal_cost)):
            if cost is not None and not callable(cost):
                arguments = "t, x" if name == "state_cost" else "x"
                raise TypeError(f"`{name}` must be None or a function: `lambda {arguments}: ...`")
            setattr(self, name, cost)
        constant = not callable(actuation)
        attach(self, "actuation", as_finite("actuation", actuation) if constant else actuation)
        attach(self, "control_cost", as_finite("control_cost", control_cost))
        attach(self, "temperature", as_finite("temperature", temperature))
        free = Problem(drift, _Actuation(self), start, t_span, start_std=start_std, bounds=bounds)
        for name in ("drift", "start", "start_std"):
            attach(self, name, getattr(free, name))
        self.t_span, self.bounds, self.fixed = free.t_span, free.bounds, free.fixed
        shape = Model(free).diffusion
        self.controls, self._diagonal = shape.sources, shape.diagonal
        self.control_bounds = control_limits(control_bounds, self.controls)
        self._check()

    def _check(self) -> None:
        cost, m = self.control_cost.detach(), self.controls
        if self.temperature.ndim or not self.temperature > 0:
            raise ValueError(f"`temperature` must be one positive number, not {self.temperature}")
        if cost.shape not in ((), (1,), (m,), (m, m)):
            raise ValueError(
                f"`control_cost` has shape {tuple(cost.shape)}, but must be a number, a diagonal "
                f"({m},) or a matrix ({m}, {m}), since `actuation` has {m} controls"
            )
        cost = cost if cost.ndim == 2 else cost.expand(m).diag()
        if (cost - cost.T).abs().max() > 1e-4 * cost.max() or torch.linalg.eigvalsh(cost)[0] <= 0:
            raise ValueError("`control_cost` must be positive, or symmetric and positive definite")

    def replace(self, **changes: Any) -> "ControlProblem":
        """A copy with some arguments changed. It shares parameters with this task."""
        return self._replaced(ControlProblem, changes)

    @property
    def problem(self) -> Problem:
        """The `Problem` whose -temperature * log Z is the cost-to-go. It shares parameters."""
        self._check()
        noise, given = _Noise(self), (self.actuation, self.control_cost, self.temperature)
        varies = any(callable(value) or value.requires_grad for value in given)
        problem = Problem(
            self.drift,
            noise if varies else noise(None, None),
            self.start,
            self.t_span,
            start_std=self.start_std,
            potential=None if self.state_cost is None else _Cost(self, "state_cost"),
            terminal=None if self.terminal_cost is None else _Cost(self, "terminal_cost"),
            bounds=self.bounds,
        )
        problem.fixed |= self.fixed
        return problem

    def units(self, like: Tensor) -> "Units":
        """The conversions of controls as the parameters are now, in the dtype of `like`."""
        cost = self.control_cost.to(like) / self.temperature.to(like)
        root = torch.linalg.cholesky_ex((cost + cost.mT) / 2).L if cost.ndim == 2 else cost.sqrt()
        return Units(root, self.control_bounds)

    def guide(self, policy: Policy) -> Policy:
        """The policy as a drift of the unit noise, for `Particles(guide=...)` on `problem`."""

        def push(t: Tensor, x: Tensor) -> Tensor:
            units = self.units(x)
            return units.to_noise(units.clamp(checked_control(policy(t, x), x, self.controls)))

        return push


@autograd_available()
def model_of(task: ControlProblem, times: Any = None, like: Precedent | None = None) -> Model:
    if not isinstance(task, ControlProblem):
        raise TypeError(f"`task` must be a ControlProblem, not {type(task).__name__}")
    return Model(task.problem, times, like=like)


class Units:
    """A control u is the drift W^T u of the unit noise, for a `root` W W^T = R / lambda."""

    def __init__(self, root: Tensor, bounds: tuple[Tensor, Tensor] | None) -> None:
        self.root, self.full = root, root.ndim == 2
        self.bounds = bounds and (bounds[0].to(root), bounds[1].to(root))

    def to_noise(self, u: Tensor) -> Tensor:
        return mv(self.root.mT, u) if self.full else self.root * u

    def to_control(self, push: Tensor) -> Tensor:
        return mv(inverse(self.root).mT, push) if self.full else push / self.root

    def clamp(self, u: Tensor) -> Tensor:
        return u if self.bounds is None else u.clamp(*self.bounds)

    def bounded(self, push: Tensor) -> Tensor:
        return self.clamp(self.to_control(push))


def control_limits(bounds: Any, m: int) -> tuple[Tensor, Tensor] | None:
    """`control_bounds`, checked."""
    if bounds is None:
        return None
    low, high = as_bounds("control_bounds", bounds)
    if {low.shape, high.shape} - {(), (1,), (m,)}:
        raise ValueError(f"Each side of `control_bounds` must be a number, or {m} numbers")
    return low, high


def checked_control(u: Any, x: Tensor, m: int) -> Tensor:
    """What a policy returned for `x`, as `(..., m)`. One control may serve all states."""
    u, shape = torch.as_tensor(u, dtype=x.dtype, device=x.device), (*x.shape[:-1], m)
    if u.shape not in (shape, (m,), ()):
        raise ValueError(
            f"`policy` returned shape {tuple(u.shape)} for x of shape {tuple(x.shape)}, but must "
            f"return {shape}"
        )
    return u.expand(shape)


class _Cost(Renamed):
    """One of a task's costs, over the temperature."""

    def __init__(self, task: ControlProblem, name: str) -> None:
        super().__init__(name)
        self.task = task

    def forward(self, *point: Tensor) -> Tensor:
        return (
            getattr(self.task, self.name)(*point) * self.task.temperature.to(point[-1]).reciprocal()
        )


class _Actuation(Renamed):
    def __init__(self, task: ControlProblem) -> None:
        super().__init__("actuation")
        self.task = task

    def forward(self, t: Tensor, x: Tensor) -> Tensor:
        given = self.task.actuation
        return torch.as_tensor(given(t, x) if callable(given) else given)


class _Noise(_Actuation):
    """sigma = B W^-T."""

    def forward(self, t: Tensor, x: Tensor) -> Tensor:
        gain = super().forward(t, x)
        gain = gain if gain.is_floating_point() else gain.double()
        root = self.task.units(gain.double() if x is None else x).root
        if root.ndim < 2:
            return gain / root
        undo, gain = inverse(root).mT, gain.to(root)
        return gain[..., None] * undo if self.task._diagonal else mm(gain, undo)
