"""`Ensemble`: the square-root ensemble Kalman filter and smoother."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from torch_pathint.chain import Chain, resolving_step
from torch_pathint.errors import UnsupportedProblemError
from torch_pathint.marginals import Paths
from torch_pathint.model.likelihood import Likelihood
from torch_pathint.model.model import Model, check_finite
from torch_pathint.numerics.arrays import check_size, count, positive
from torch_pathint.numerics.matrices import dot, eye, mv, symmetric_root
from torch_pathint.numerics.noise import derive_seed, generator, resolve_seed, standard_normal
from torch_pathint.particles.limits import pathwise_limits
from torch_pathint.particles.rollout import Rollout
from torch_pathint.posterior import Method, Posterior, Settings

_MIXED = 256  # members, up to which they are rotated after each observation
_SURPRISE = 4.0  # the mean squared innovation, in its own units, of a filter that is lost


@dataclass(frozen=True, repr=False)
class Ensemble(Method):
    """For large states with Gaussian observations. It forms nothing of size d x d.

    Its bias is unknown, so `log_z_error` is None.

    Args:
        n: members. They should outnumber the directions in which errors grow.
        inflation: multiplies the spread before each observation. None takes it from the
            innovation each time, by Bocquet's finite-size rule, with a floor of sqrt(1 + 1 / n).

    >>> from torch_pathint import Observations, Problem, solve
    >>> problem = Problem(None, 1.0, [0.0], (0, 1), observations=Observations([1], [1.0], std=1.0))
    >>> round(float(solve(problem, Ensemble(5000), seed=0).mean[-1]), 1)
    0.5
    """

    n: int = 100
    inflation: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", count("n", self.n, least=2))
        if self.inflation is not None and positive("inflation", self.inflation) < 1:
            raise ValueError(f"`inflation` is a factor such as 1.02, not {self.inflation!r}")

    def run(self, model: Model, settings: Settings) -> Posterior:
        seen = model.likelihood
        if model.potential or model.terminal or model.event or (seen and not seen.gaussian):
            raise UnsupportedProblemError(
                "`Ensemble` weighs paths by Gaussian observations alone. Use `Particles()`"
            )
        model.require_density("`Ensemble`")
        model.limits = pathwise_limits(model, settings.scheme, "`Ensemble`", model.functions)
        chain = Chain(model, settings.dt or resolving_step(model, 0.15), settings.scheme)
        seed = resolve_seed(settings.seed)
        rollout = Rollout(chain, self.n, seed, settings.compile, scored=False)
        nodes = chain.grid.nodes(rollout.times).tolist()
        kept = {*nodes, *(node for node in chain.rows if node > min(nodes))}
        check_size("The members", 2 * len(kept) * rollout.size, "Ask for later `times`.", 2**30)
        (x, zero), stream = rollout.start(), generator(derive_seed(seed, 0, 0, 0), model.device)
        stops, figures = {}, [x.new_zeros(4, *model.batch, dtype=torch.float64)]
        for first, node in rollout.legs(nodes, settings.progress):
            x = forecast = rollout.advance(x, zero, first, node)[0]
            inflation = x.new_ones(())
            if seen and node in chain.rows:
                x, inflation, found = _analyse(
                    seen, chain.rows[node], model.confine(x), self.inflation
                )
                figures.append(found)
                x = _mixed(x, stream) if self.n <= _MIXED else x
            if node in kept:
                stops[node] = _Stop(forecast, inflation, x)
        log_z, squares, counts, inflations = torch.stack(figures).sum(0)
        lost = squares > _SURPRISE * counts + 20
        return Posterior(
            log_z,
            None,
            ~lost,
            rollout.times,
            self,
            chain.dt,
            smoothed=_Smoother(model, rollout.times, nodes, stops),
            filtered=_Members(model, rollout.times, nodes, stops),
            diagnostics={
                "steps": chain.grid.steps,
                "squared_innovation": (squares / counts).detach(),
                "inflation": inflations.detach() / len(chain.rows),
            },
            trouble="The observations lie far outside the ensemble, which has lost track or has "
            "the wrong model. Raise `n` or `inflation`"
            if lost.any()
            else None,
        )


class _Stop(NamedTuple):
    forecast: Tensor
    inflation: Tensor
    analysis: Tensor


def _anomalies(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean `(*batch, 1, d)` of members `(n, *batch, d)`, and the rest `(*batch, n, d)`."""
    x = x.double().movedim(0, -2)
    return (mean := x.mean(-2, keepdim=True)), x - mean


def _mixed(x: Tensor, stream: torch.Generator) -> Tensor:
    """A random rotation that keeps the mean and covariance, and stops outliers from growing."""
    (mean, spread), n = _anomalies(x), len(x)
    frames = standard_normal((2, n, n), spread, stream)
    frames[..., 0] = 1
    before, after = torch.linalg.qr(frames).Q[..., 1:]
    return (mean + after @ before.T @ spread).movedim(-2, 0).to(x.dtype)


def _analyse(
    seen: Likelihood, row: int, x: Tensor, inflation: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The ensemble transform, worked in the smaller of the members' and the observations' space."""
    rows, n = slice(row, row + 1), len(x)
    residual, whiten = seen.residual(x[None], rows)[0].double(), seen.whiten[row]
    check_finite(seen.name, residual, float(seen.times[row]), x)
    miss, seen_spread = _anomalies(mv(whiten, residual) if seen.correlated else whiten * residual)
    miss, s, (mean, spread) = miss[..., 0, :], -seen_spread / math.sqrt(n - 1), _anomalies(x)
    wide = s.shape[-1] > n
    gram = s @ s.mT if wide else s.mT @ s

    def weights(variance: Tensor) -> Tensor:
        """Of the members in the mean's increment, if their variance is multiplied."""
        system = gram + eye(gram) / variance[..., None, None]
        if wide:
            return torch.linalg.solve(system, mv(s, miss)[..., None])[..., 0]
        return mv(s, torch.linalg.solve(system, miss[..., None])[..., 0])

    variance = torch.full_like(miss[..., 0], (inflation or 1) ** 2)
    for _ in range(0 if inflation else 3):
        size = weights(variance).square().sum(-1) / (n - 1)
        variance = ((n - 1) / (n + 1) * (1 + 1 / n + size)).clamp(min=1 + 1 / n)
    w, factor = weights(variance), variance.sqrt()[..., None, None]
    mean = mean + w[..., None, :] @ spread / math.sqrt(n - 1)
    square = dot(miss, miss - mv(s.mT, w))
    system = gram * factor**2 + eye(gram)
    half, s, spread = symmetric_root(system), s * factor, spread * factor
    if wide:
        spread = torch.linalg.solve(half, spread)
    else:
        spread = spread - s @ torch.linalg.solve(system + half, s.mT @ spread)
    gain = seen.log_peak[row, 0] - square / 2 - torch.logdet(half)
    figures = torch.broadcast_tensors(gain, square, seen.seen[row, 0].sum(-1), factor[..., 0, 0])
    return (mean + spread).movedim(-2, 0).to(x.dtype), factor, torch.stack(figures)


class _Members(Paths):
    """The filter."""

    def __init__(self, model: Model, times: Tensor, nodes: list[int], stops: dict[int, _Stop]):
        super().__init__(model)
        self._times, self._nodes, self._stops = times, nodes, stops

    def _states(self) -> dict[int, Tensor]:
        return {node: stop.analysis for node, stop in self._stops.items()}

    @cached_property
    def _values(self) -> Tensor:
        states, model = self._states(), self.model
        x = model.confine(torch.stack([states[node] for node in self._nodes]))
        if model.record is None:
            return x
        return model.record.along(self._times.to(x.device), x).reshape(*x.shape[:-1], -1)

    def _mean(self) -> Tensor:
        return self._values.mean(1)

    def _variance(self) -> Tensor:
        return self._values.var(1)

    def _cov(self) -> Tensor:
        y = self._values - self._values.mean(1, keepdim=True)
        check_size("`cov`", y[:, 0].numel() * y.shape[-1], "Read `std` or `sample`.")
        return torch.einsum("kn...i,kn...j->k...ij", y, y) / (y.shape[1] - 1)

    def _sample(self, n: int, generator: torch.Generator) -> Tensor:
        return self._drawn_from(self._values, n, generator)


class _Smoother(_Members):
    """Rauch, Tung and Striebel's recursion, as a regression among the members.

    Inflation counts as noise, so it weakens the link to the past.
    """

    def _states(self) -> dict[int, Tensor]:
        *earlier, last = self._stops
        states, later = {last: self._stops[last].analysis}, last
        for node in reversed(earlier):
            stop, x = self._stops[later], self._stops[node].analysis
            mean, spread = _anomalies(stop.forecast)
            change = states[later].movedim(0, -2) - mean - stop.inflation * spread
            scale = spread.detach().norm(dim=-2, keepdim=True).clamp(min=1e-150)
            solved = torch.linalg.pinv(spread / scale, rtol=1e-6)
            parts = change / (scale * stop.inflation**2), solved, _anomalies(x)[1]
            wide = x.shape[-1] > len(x)
            shift = parts[0] @ parts[1] @ parts[2] if wide else parts[0] @ (parts[1] @ parts[2])
            states[later := node] = x + shift.movedim(-2, 0).to(x.dtype)
        return states
