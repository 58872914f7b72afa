"""Dynamics that remember their past, made Markovian by extra coordinates."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributions, nn
from torch.nn.functional import pad

from torch_pathint.model.laws import tensors
from torch_pathint.model.model import Model
from torch_pathint.model.problem import Problem
from torch_pathint.numerics.arrays import as_finite
from torch_pathint.numerics.derivatives import autograd_available


@autograd_available()
def coloured_noise(problem: Problem, correlation_time: Any) -> Problem:
    """The problem with dW replaced by eta dt, where E eta(t) eta(s) = exp(-|t - s| / tau) / 2 tau.

    The state becomes (x, eta), with eta stationary from the start. `correlation_time` is tau: a
    number, or one for each source of noise. As it shrinks, the Stratonovich equation returns.

    >>> coloured_noise(Problem(None, 1.0, [0.0], (0, 1)), 0.5).start_std
    tensor([0., 1.])
    """
    with torch.no_grad():  # the widened problem follows any switch times itself
        model = Model(problem)
    d, m, diffusion = model.dim, model.diffusion.sources, model.diffusion
    tau = _positive("correlation_time", correlation_time, model)
    if tau.shape not in ((1,), (m,)):
        raise ValueError(f"`correlation_time` must be a number, or {m} of them")

    def drift(t: Tensor, state: Tensor) -> Tensor:
        x, eta = state[..., :d], state[..., d:]
        push = diffusion.times(diffusion(t, x), eta)
        return torch.cat(
            [push if model.drift is None else model.drift(t, x) + push, -eta / tau], -1
        )

    noise = pad(torch.diag_embed((1 / tau).expand(m)), (0, 0, d, 0))
    return _widened(model, drift, noise, (2 * tau).rsqrt().expand(m))


@autograd_available()
def memory_kernel(
    problem: Problem, weights: Any, rates: Any, signal: Callable[..., Tensor] | None = None
) -> Problem:
    """The problem with the integral of K(t - s) signal(s, x(s)) ds, from t0 on, added to its drift.

    K(s) = sum_j weights[j] exp(-rates[j] s), and each `weights[j]` is a number or `(d,)`. `signal`
    is `(t, x) -> (..., d)`, by default x. The state becomes x, and then d coordinates for each j.

    >>> memory_kernel(Problem(None, 1.0, [2.0], (0, 1)), [-1.0, 0.5], [1.0, 4.0]).start
    tensor([2., 0., 0.])
    """
    with torch.no_grad():  # the widened problem follows any switch times itself
        model = Model(problem)
    _require_values(weights=weights)
    d, diffusion, rates = model.dim, model.diffusion, _positive("rates", rates, model)[:, None]
    weights, extra = (
        torch.atleast_1d(as_finite("weights", weights)).to(model.origin),
        len(rates) * d,
    )
    if weights.shape not in ((len(rates),), (len(rates), d)):
        raise ValueError(f"`weights` must have a number, or {d}, for each of {len(rates)} `rates`")
    source = None if signal is None else model.term("signal", signal, [(d,)])

    def drift(t: Tensor, state: Tensor) -> Tensor:
        x, past = state[..., :d], state[..., d:].unflatten(-1, (-1, d))
        push = (weights.view(len(rates), -1) * past).sum(-2)
        change = (x if source is None else source(t, x))[..., None, :] - rates * past
        own = push if model.drift is None else model.drift(t, x) + push
        return torch.cat([own, change.flatten(-2)], -1)

    def noise(t: Tensor, state: Tensor) -> Tensor:
        return pad(diffusion.matrix(diffusion(t, state[..., :d])), (0, 0, 0, extra))

    return _widened(model, drift, noise, model.origin.new_zeros(extra))


def _require_values(**given: Any) -> None:
    """These are read once, so a parameter that changed later would be ignored."""
    for name, value in given.items():
        if any(isinstance(tensor, nn.Parameter) for tensor in tensors(value)):
            raise TypeError(
                f"`{name}` is read once here, and cannot be a `Parameter`. Build the problem "
                "anew from a plain tensor, as the `build` of `fit` does"
            )


def _positive(name: str, given: Any, model: Model) -> Tensor:
    _require_values(**{name: given})
    values = torch.atleast_1d(as_finite(name, given)).to(model.origin)
    if values.ndim > 1 or not (values > 0).all():
        raise ValueError(f"`{name}` must be a positive number, or a list of them")
    return values


def _widened(model: Model, drift: Any, noise: Any, spread: Tensor) -> Problem:
    """The problem on the longer state, whose new coordinates start as N(0, spread^2)."""
    problem, d, start, extra = model.problem, model.dim, model.start, len(spread)
    if model.period is not None or start.law is not None or isinstance(problem.start, nn.Module):
        raise ValueError("This needs continuous time, and a fixed or Gaussian `start`")

    _require_values(start=problem.start, start_std=problem.start_std)

    def narrowed(function: Any, place: int) -> Any:
        """The function, reading only x from the argument in that place."""
        if function is None:
            return None
        return lambda *args: function(*args[:place], args[place][..., :d], *args[place + 1 :])

    mean, std = pad(start.mean, (0, extra)), pad(spread, (d, 0))
    changes: dict[str, Any] = {"start": mean, "start_std": std}
    if start.std is not None:
        changes["start_std"] = std + pad(start.std, (0, extra))
    elif start.correlated is not None:
        cov = pad(start.correlated, (0, extra, 0, extra)) + torch.diag(std**2 + 1e-30 * (std == 0))
        changes = {"start": distributions.MultivariateNormal(mean, cov), "start_std": None}
    if (seen := problem.observations) is not None:
        functions = {"operator": narrowed(seen.operator or (lambda t, x: x), 1)}
        if seen.log_likelihood is not None:
            functions = {"log_likelihood": narrowed(seen.log_likelihood, 1)}
        changes["observations"] = seen.through(**functions)
    if problem.event is not None:
        changes["event"] = type(problem.event)(narrowed(problem.event.g, 0))
    if model.bounds is not None:
        sides = zip(model.bounds, (-torch.inf, torch.inf), strict=True)
        changes["bounds"] = [pad(edge.expand(d), (0, extra), value=far) for edge, far in sides]
    costs = {"potential": narrowed(problem.potential, 1), "terminal": narrowed(problem.terminal, 0)}
    wide = problem.replace(drift=drift, diffusion=noise, **costs, **changes)
    wide.add_module("original", problem)  # so that `parameters()` still finds them
    return wide
