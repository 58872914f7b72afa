"""The optimal cost and control, from any method that gives log Z."""

import contextlib
import dataclasses
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_pathint.control.task import ControlProblem, model_of
from torch_pathint.errors import NonFiniteError, ReliabilityWarning, UnsupportedProblemError
from torch_pathint.gaussian.kalman import Kalman
from torch_pathint.gaussian.method import Gaussian
from torch_pathint.grid.method import Grid
from torch_pathint.grid.values import Values
from torch_pathint.model.model import Model
from torch_pathint.numerics.arrays import as_finite, positive
from torch_pathint.numerics.derivatives import autograd_available, gradients, variable
from torch_pathint.numerics.matrices import dot
from torch_pathint.numerics.noise import resolve_seed
from torch_pathint.numerics.recomputation import CHANGED, deferred
from torch_pathint.particles.method import Particles
from torch_pathint.posterior import Method, Posterior, Settings
from torch_pathint.solving import GRID_WORK, grid_obstacle

_FINE, _SAMPLED = 1e-4, 0.01  # the usual tolerances
_HELD = 256  # queries whose settings are remembered


class _Held(NamedTuple):
    x: Tensor
    log_z: Tensor
    method: Method
    dt: float


class CostToGo(nn.Module):
    """J(t, x) = -lambda log Z, differentiable in x and in the task's parameters.

    The settings that a call resolves (mesh, step, particles, guide and seed) are held for the calls
    after it, so that J is smooth, until they no longer serve. With `control_bounds`, J is a lower
    bound on the cost.

    Args:
        method: as for `solve`.
        tol: the error allowed in J / lambda. None is 1e-4, or 0.01 where particles are used.
        dt, scheme, seed: as for `solve`.

    >>> task = ControlProblem(state_cost=lambda t, x: x**2 / 2, start=[3.0], t_span=(0, 1))
    >>> J = CostToGo(task)
    >>> J(0.0, [[3.0], [0.0]]), J.control(0.0, [3.0])
    (tensor([3.6441, 0.2169]), tensor([-2.2848]))
    """

    @autograd_available()
    def __init__(
        self,
        task: ControlProblem,
        method: Method | None = None,
        *,
        tol: float | None = None,
        dt: float | None = None,
        scheme: str | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(method, Method | None):
            raise TypeError(
                f"`method` must be None or an instance such as `Grid()`, not {method!r}"
            )
        model = model_of(task)
        self.dt, self._precedent = model.schedule.step_length(dt), model.precedent
        self.task, self.method, self.scheme, self.seed = task, method, scheme, resolve_seed(seed)
        self.tol = None if tol is None else positive("tol", tol)
        self._values: Values | None = None
        self._held: dict[Any, _Held] = {}
        self._gridless = False

    @autograd_available()
    def forward(self, t: Any, x: Any) -> Tensor:
        """J `(...)` at states `(..., d)`. `t` is one time, or broadcasts against `(...)`."""
        return self._by_time(self._value, t, x)

    @autograd_available()
    def control(self, t: Any, x: Any) -> Tensor:
        """The optimal control -R^-1 B^T grad J, `(..., m)`, within any bounds. It is a policy."""
        return self._by_time(self._control, t, x)

    def _by_time(self, function: Any, t: Any, x: Any) -> Tensor:
        """Apply a function of the model, one time and states `(n, *batch, d)`."""
        model = model_of(self.task, like=self._precedent)
        x = torch.atleast_1d(as_finite("x", x)).to(model.origin).clone()
        times = model.problem.within_span("t", as_finite("t", t).detach().double().cpu())
        batch, shape = model.batch, x.shape
        try:
            lead = torch.broadcast_shapes(shape[:-1], times.shape, batch)
        except RuntimeError:
            lead = None
        if lead is None or shape[-1] != model.dim or lead[len(lead) - len(batch) :] != batch:
            raise ValueError(
                f"`x` has shape {tuple(shape)} and `t` {tuple(times.shape)}, but must broadcast to "
                f"(..., {', '.join(map(str, model.origin.shape))}) and its leading axes"
            )
        x, times = x.expand(*lead, -1).reshape(-1, *model.origin.shape), times.expand(lead)
        times = times.reshape(len(x), batch.numel())
        if (times != times[:, :1]).any() or len(x) == 0:
            raise ValueError("`x` must not be empty, and the task's batch must share each `t`")
        distinct, which = times[:, 0].unique(return_inverse=True)
        order = which.argsort(stable=True).to(x.device)
        groups = x[order].split(which.bincount().tolist())
        parts = [function(model, *pair) for pair in zip(distinct.tolist(), groups, strict=True)]
        found = torch.cat(parts)[order.argsort()]
        return found.reshape((*lead, *found.shape[1 + len(batch) :]))

    def _value(self, model: Model, t: float, x: Tensor) -> Tensor:
        return -self.task.temperature.to(x) * self._log_z(model, t, x)

    def _control(self, model: Model, t: float, x: Tensor) -> Tensor:
        graph = model.differentiable or (torch.is_grad_enabled() and x.requires_grad)
        with torch.enable_grad():
            state = variable(x)
            (slope,) = gradients(self._log_z(model, t, state), [state], graph)
        amplitude = model.diffusion(x.new_tensor(t, dtype=torch.float64), x)
        return self.task.units(x).bounded(model.diffusion.transposed(amplitude, slope))

    def _log_z(self, model: Model, t: float, x: Tensor) -> Tensor:
        if t >= model.t_span[1]:
            end = x.new_tensor(t, dtype=torch.float64)
            return 0 * x[..., 0] if model.terminal is None else -model.terminal(end, x)
        method = self.method
        if method is None and model.linear and self.scheme != "heun":
            method = Kalman()
        if model.linear and isinstance(method, Kalman | Gaussian) and len(x) > model.dim + 1:
            return self._quadratic(method, model, t, x)
        if (values := self._mesh(model, t, x)) is None:
            return self._solved(method or Particles(), model, t, x)
        log_z, error = values(model, t, x)
        missed = (error > max(_SAMPLED, self.tol or 0)).reshape(len(x), -1).any(1)
        if not missed.any():
            return log_z.to(x.dtype)
        rest = self._solved(method or Particles(), model, t, x[missed])
        return log_z.to(x.dtype).index_put((missed,), rest)

    def _quadratic(self, method: Method, model: Model, t: float, x: Tensor) -> Tensor:
        """log Z of a linear problem is quadratic, so slopes at d + 1 states give it everywhere."""
        graph, centre = model.differentiable, x.detach().median(0).values
        reach = 1 + centre.abs()
        axes = torch.eye(model.dim).to(x).view(-1, *[1] * len(model.batch), model.dim)
        with torch.enable_grad():
            points = variable(torch.cat([centre[None], centre + reach * axes]))
            log_z = self._solved(method, model, t, points)
            (slopes,) = gradients(log_z, [points], graph)
        y = x - centre
        change = torch.einsum("n...i,i...j->n...j", y / reach, slopes[1:] - slopes[0])
        return (log_z if graph else log_z.detach())[0] + dot(slopes[0] + change / 2, y)

    def _mesh(self, model: Model, t: float, x: Tensor) -> Values | None:
        """One mesh for all times and states, if a grid is the method and its size was left open."""
        grid, settings = self.method or Grid(max_work=GRID_WORK), self._settings(_SAMPLED)
        unsuited = self._gridless or (self.method is None and grid_obstacle(model, settings))
        if (
            not isinstance(grid, Grid)
            or grid.points
            or grid.box
            or self.dt
            or model.bounds
            or unsuited
        ):
            return None
        if self._values is None:
            flat = x.detach().reshape(len(x), -1)
            extremes = x.detach()[torch.cat([flat.argmin(0), flat.argmax(0)]).unique()[:8]]
            self._gridless = True
            with torch.no_grad(), contextlib.suppress(UnsupportedProblemError, NonFiniteError):
                post = grid.run(_onward(model, t, extremes), settings)
                found = post.method
                assert isinstance(found, Grid) and found.box and found.points
                dt = post.dt * model.span / (model.t_span[1] - t)
                self._values = Values(found.box, found.points, dt, self.tol or _FINE, grid.max_work)
                self._gridless = False
        return self._values

    def _settings(self, tol: float) -> Settings:
        return Settings(self.dt, self.scheme, tol, self.seed, None, None)

    def _solved(self, method: Method, model: Model, t: float, x: Tensor) -> Tensor:
        numbers = 2**7 if isinstance(method, Particles | Grid) else 2**12 // model.dim
        chunks = x.split(max(1, numbers // model.origin.numel()))
        return torch.cat([self._chunk(method, model, t, part, k) for k, part in enumerate(chunks)])

    def _chunk(self, method: Method, model: Model, t: float, x: Tensor, number: int) -> Tensor:
        """log Z of some states. Particles run again for a gradient, which bounds its memory."""
        settings = self._settings(
            self.tol or (_SAMPLED if isinstance(method, Particles) else _FINE)
        )
        onward, key = _onward(model, t, x), (t, x.shape, x.dtype, x.device, number, type(method))
        if isinstance(method, Kalman) and model.linear and not (model.timed or self.scheme):
            settings = dataclasses.replace(settings, dt=onward.span)  # one step is exact
        # The first chunk may keep its graph, unless `control` will be differentiated through it.
        heavy = isinstance(method, Particles) and (number > 0 or model.differentiable)
        later = heavy and onward.differentiable
        with torch.set_grad_enabled(onward.differentiable and not later):
            post = self._posterior(method, onward, settings, key)
        if not later:
            return post.log_z
        onward.remember()
        method, settings = post.method, dataclasses.replace(settings, dt=post.dt)

        def again(x: Tensor) -> list[Tensor]:
            if not onward.unchanged():
                raise RuntimeError(CHANGED)
            return [method.log_z(_onward(model, t, x), settings)]

        return deferred(again, [post.log_z], [x], onward.tensors)[0]

    def _posterior(self, method: Method, model: Model, settings: Settings, key: Any) -> Posterior:
        """With the settings of the last such query, if the states and the answer are near."""
        held = self._held.get(key)
        if held is not None and _near(held.x, model.origin):
            post = held.method.run(model, dataclasses.replace(settings, dt=held.dt))
            if post.trouble is None and _near(held.log_z, post.log_z):
                return post
        post = method.run(model, settings)
        self._hold(key, model.origin, post)
        if post.trouble is not None:
            warnings.warn(post.trouble, ReliabilityWarning, stacklevel=2)
        return post

    def _hold(self, key: Any, x: Tensor, post: Posterior) -> None:
        self._held[key] = _Held(x.detach(), post.log_z.detach(), post.method, post.dt)
        if len(self._held) > _HELD:
            del self._held[next(iter(self._held))]


def _near(before: Tensor, now: Tensor) -> bool:
    return torch.allclose(now, before, rtol=0.1, atol=0.1 * float(before.abs().max()) + 1e-3)


def _onward(model: Model, t: float, x: Tensor) -> Model:
    """What remains of the problem from the states `x` at time `t`."""
    rest = model.problem.replace(start=x, start_std=None, t_span=(t, model.t_span[1]))
    rest.fixed |= model.problem.fixed
    return Model(rest, like=model.precedent)
