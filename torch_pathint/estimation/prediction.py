"""Forecasts with their intervals, and the errors of one-step forecasts."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_pathint.errors import UnsupportedProblemError
from torch_pathint.model.likelihood import Likelihood
from torch_pathint.model.model import Model
from torch_pathint.model.problem import Problem
from torch_pathint.numerics.arrays import count, fraction
from torch_pathint.numerics.derivatives import autograd_available
from torch_pathint.numerics.matrices import diagonal, mv, root
from torch_pathint.numerics.noise import derive_seed, generator, resolve_seed
from torch_pathint.numerics.quadrature import normal_rule
from torch_pathint.posterior import Method
from torch_pathint.solving import solve

_JUST = 1e-6  # before an observation, as a share of the time since the last


@dataclass(frozen=True, eq=False)
class Prediction:
    """Moments and a central interval, each `(K, *batch, d)`, and `paths` `(K, draws, *batch, d)`.

    `observed` is the same for new observations, if the problem has Gaussian ones.
    """

    times: Tensor
    mean: Tensor
    std: Tensor
    low: Tensor
    high: Tensor
    paths: Tensor
    observed: "Prediction | None" = None


@autograd_available()
def predict(
    problem: Problem,
    times: Any,
    method: Method | None = None,
    *,
    level: float = 0.95,
    draws: int = 4000,
    seed: int | None = None,
    **options: Any,
) -> Prediction:
    """The state at `times`, which may lie past the end of `t_span`, given all observations.

    `times` may be dates if the observations had them. The intervals are quantiles of `draws` paths.
    New observations get the mean covariance of the errors so far. Other options go to `solve`.

    >>> from torch_pathint import Observations
    >>> problem = Problem(None, 1.0, [0.0], (0, 1), observations=Observations([1], [1.0], std=1.0))
    >>> found = predict(problem, [3.0], seed=0)
    >>> float(found.mean), round(float(found.std) ** 2, 3)
    (0.5, 2.5)
    """
    (t0, tf), times, seed = Model(problem).t_span, problem.read_times(times), resolve_seed(seed)
    tail, draws = (1 - fraction("level", level)) / 2, count("draws", draws, least=2)
    if (times > tf).any():
        if problem.potential or problem.terminal or problem.event:
            raise UnsupportedProblemError(
                "A `potential`, `terminal` or `event` depends on the end time. Widen `t_span`"
            )
        problem, fixed = problem.replace(t_span=(t0, float(times.max()))), problem.fixed
        problem.fixed |= fixed
    post = solve(problem, method, times=times, seed=seed, **options)
    paths, seen = post.sample(draws, derive_seed(seed, 1)), post.smoothed.model.likelihood

    def summary(mean: Tensor, std: Tensor, values: Tensor, observed: Any = None) -> Prediction:
        """The draws give the shape alone, as the moments are known better."""
        z = ((values - values.mean(1, True)) / values.std(1, keepdim=True)).nan_to_num(0, 0, 0)
        z = z.detach().sort(1).values
        low, high = (mean + std * z[:, round(share * (draws - 1))] for share in (tail, 1 - tail))
        return Prediction(post.times, mean, std, low, high, values, observed)

    if seen is None or not seen.gaussian or options.get("record"):
        return summary(post.mean, post.std, paths)
    mask = seen.seen[..., None] & seen.seen[..., None, :]
    noise = ((seen.cov(slice(None)) * mask).sum(0) / mask.sum(0).clamp(min=1)).to(paths)
    values = seen.expected_at(post.times.to(paths.device), paths)
    mean, std = (post.mean, post.std) if seen.term is None else (values.mean(1), values.std(1))
    xi = torch.empty_like(values).normal_(generator=generator(derive_seed(seed, 2), paths.device))
    observed = summary(mean, (std**2 + diagonal(noise)).sqrt(), values + mv(root(noise), xi))
    return summary(post.mean, post.std, paths, observed)


@autograd_available()
def residuals(problem: Problem, method: Method | None = None, **options: Any) -> Tensor:
    """(y - its mean) / its sd, given the observations at earlier times, in the rows of `values`.

    Under the right model they have mean 0 and variance 1, and are uncorrelated in time. The result
    is `(M, *batch, p)`, with NaN for what is missing. Options go to `solve`.

    >>> from torch_pathint import Observations
    >>> seen = Observations([1, 2], [2.0, 1.0], std=1.0)
    >>> residuals(Problem(None, 1.0, [0.0], (0, 2), observations=seen)).round(decimals=3).abs().T
    tensor([[1.4140, 0.0000]])
    """
    model = Model(problem)
    seen, given, t0 = model.likelihood, problem.observations, model.t_span[0]
    if seen is None or given is None or not seen.gaussian:
        raise UnsupportedProblemError("`residuals` needs observations with `std` or `cov`")
    stops, stop = seen.times.unique_consecutive(return_inverse=True)
    parts, first = [], int(stops[0] == t0)
    if first:
        prior = problem.replace(observations=None, potential=None, terminal=None, event=None)
        parts.append(_forecasts(prior, seen, stops[:1], False, method, options))
    if len(later := stops[first:]):
        gaps = later.diff(prepend=later.new_tensor([t0]))
        before = (later - (model.period or _JUST * gaps)).minimum(later.nextafter(later - gaps))
        parts.append(_forecasts(problem, seen, before, bool(model.period), method, options))
    mean, variance = (torch.cat(moments)[stop, None] for moments in zip(*parts, strict=True))
    z = (seen.values - mean) / (variance + diagonal(seen.cov(slice(None)))).sqrt()
    z = torch.where(seen.seen, z, torch.nan)[:, 0].to(model.dtype)
    return z.new_full((len(given.times), *z.shape[1:]), torch.nan).index_copy(
        0, seen.order.to(z.device), z
    )


def _forecasts(
    problem: Problem, seen: Likelihood, times: Tensor, step: bool, method: Any, options: Any
) -> tuple[Tensor, Tensor]:
    """The filter's mean and variance of the operator at the times, or one step of a map later."""
    model = Model(problem)
    period, diffusion = model.period or 0.0, model.diffusion

    def record(t: Tensor, x: Tensor) -> Tensor:
        """The mean over the step's noise, and the variance."""
        if not step:
            mean = seen.expected_at(t[None], x[None])[0]
            return torch.stack([mean, 0 * mean], -2)
        xi, weights = (part.to(x) for part in normal_rule(diffusion.sources))
        noise = diffusion.times(
            diffusion(t, x) * period**0.5, xi.view(len(xi), *[1] * (x.ndim - 1), -1)
        )
        moved = x + noise + (0 if model.drift is None else model.drift(t, x) * period)
        values = seen.expected_at(t[None] + period, moved[None])[0]
        mean = torch.tensordot(weights, values, 1)
        return torch.stack([mean, torch.tensordot(weights, (values - mean) ** 2, 1)], -2)

    plain = seen.term is None and not step
    post = solve(problem, method, times=times, record=None if plain else record, **options)
    if (law := post.filtered) is None:
        raise UnsupportedProblemError(f"`{post.method}` has no filter. Use `method=None`")
    if plain:
        return law.mean, law.std**2
    return law.mean[..., 0, :], law.std[..., 0, :] ** 2 + law.mean[..., 1, :]
