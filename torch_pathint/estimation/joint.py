"""Parameters and paths, sampled together.

Given a path, its quadratic variation fixes the noise strength, so a sampler that takes turns
freezes as the step shrinks. Here the path is integrated out: the parameters move by Metropolis's
rule on log Z, and paths are drawn given them. With particles, each Z is a fresh unbiased estimate.
"""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torch_pathint.errors import ReliabilityWarning
from torch_pathint.estimation.objective import Objective
from torch_pathint.estimation.search import MAX_HESSIAN, Search
from torch_pathint.mcmc.result import LEAST_ESS, MAX_R_HAT
from torch_pathint.mcmc.tally import Estimate
from torch_pathint.numerics.arrays import count
from torch_pathint.numerics.noise import derive_seed, generator, resolve_seed
from torch_pathint.reporting.progress import progress_bar

_FREEDOM = 6  # of the Student's t from which independent proposals come
_MISFIT = 0.2  # in log Z, between the held settings and those chosen afresh for a draw


@dataclass(frozen=True, eq=False, repr=False)
class JointSample:
    """What `Fit.sample` returns.

    Attributes:
        params: an `Estimate` for each name, whose `draws` are `(draws, chains, ...)`.
        times, paths: `(K,)` and `(K, paths, *batch, d)`; lists of those for a list of problems.
        path_params: the parameters `(paths, ...)` that go with each path.
    """

    params: dict[str, Estimate]
    times: Any
    paths: Any
    path_params: dict[str, Tensor]
    acceptance: float
    reliable: bool

    def __repr__(self) -> str:
        def shown(values: Tensor) -> str:
            return ", ".join(f"{value:.4g}" for value in values.flatten().tolist())

        lines = [
            f"{name} = {shown(e.mean)}; sd {shown(e.std)}; ESS {shown(e.ess.round())}"
            for name, e in self.params.items()
        ]
        return "\n".join(lines + ["NOT RELIABLE"] * (not self.reliable))


@torch.no_grad()
def sample_jointly(
    search: Search, objective: Objective, draws: int, chains: int, paths: int, times: Any, seed: Any
) -> JointSample:
    if search.cov is None:
        raise ValueError(f"`sample` takes at most {MAX_HESSIAN} parameters")
    draws, chains, paths = (
        count("draws", draws, 8),
        count("chains", chains, 2),
        count("paths", paths),
    )
    parameters, seed = objective.parameters, resolve_seed(seed)
    try:
        u, acceptance = _chains(objective, search.u, _first_spread(search), draws, chains, seed)
        picked = u.transpose(0, 1).flatten(0, 1)[
            torch.linspace(0, draws * chains - 1, paths).long()
        ]
        outputs, drawn, misfit = _paths(objective, picked, times, seed)
    finally:
        built = parameters.load(search.u)[1]
    params = {name: Estimate.of(v) for name, v in parameters.named(parameters.natural(u)).items()}
    trouble = None
    if not all(e.r_hat.max() <= MAX_R_HAT and e.ess.min() >= LEAST_ESS for e in params.values()):
        trouble = "The chains have not converged. Take more `draws`, or give a `log_prior`"
    elif misfit > _MISFIT + 3 * objective.error:
        trouble = f"log Z is off by {misfit:.2g} in the posterior's tails. Fit with a smaller `tol`"
    if trouble is not None:
        params = {name: replace(e, error=e.error + math.inf) for name, e in params.items()}
        warnings.warn(trouble, ReliabilityWarning, stacklevel=5)
    which = slice(None) if isinstance(built, list | tuple) else 0
    path_params = parameters.named(parameters.natural(picked))
    return JointSample(params, outputs[which], drawn[which], path_params, acceptance, not trouble)


def _first_spread(search: Search) -> Tensor:
    """The Hessian's, cut back for logarithms and for what it leaves open."""
    assert search.cov is not None and search.loose is not None
    spread, cut = (
        torch.linalg.cholesky(search.cov),
        search.objective.parameters.positive | search.loose,
    )
    return spread / torch.where(cut, spread.norm(dim=1).clamp(min=1), 1)[:, None]


def _chains(
    objective: Objective, centre: Tensor, spread: Tensor, draws: int, chains: int, seed: int
) -> tuple[Tensor, float]:
    """Draws `(draws, chains, n)`. Two proposals in three are independent, and one is a short step.

    Both take their shape from the Hessian at first, and then from the draws of the warm-up.
    """
    stream, n, warmup = generator(seed, centre.device), len(centre), max(30, draws // 4)

    def normal(*shape: int) -> Tensor:
        return centre.new_empty(shape).normal_(generator=stream)

    def costs(points: Tensor) -> Tensor:
        seeds = torch.randint(1, 2**62, (chains,), generator=stream).tolist()
        jacobians = (points * objective.parameters.positive).sum(1)
        return points.new_tensor(list(map(objective.value, points, seeds))) - jacobians

    def proposal_cost(points: Tensor) -> Tensor:
        z = torch.linalg.solve_triangular(spread, (points - centre).T, upper=False)
        return (_FREEDOM + n) / 2 * (z.square().sum(0) / _FREEDOM).log1p()

    u = centre + 1.5 * normal(chains, n) @ spread.T
    cost, accepted = costs(u), 0.0
    found: list[Tensor] = []
    for k in progress_bar(range(warmup + draws), "parameters", objective.settings.progress):
        if k in (warmup // 2, warmup):
            seen = torch.cat(found[k // 4 :])
            blend = 4 * n / (4 * n + len(seen))
            cov = (1 - blend) * seen.T.cov().view(n, n) * 1.2 + blend * spread @ spread.T
            centre, spread = seen.mean(0).lerp(centre, blend), torch.linalg.cholesky(cov)
        step = normal(chains, n) @ spread.T
        if k % 3:
            new = centre + step * normal(chains, _FREEDOM).square().mean(1, True).rsqrt()
            correction = proposal_cost(u) - proposal_cost(new)
        else:
            new, correction = u + step * (2 / n**0.5), torch.zeros_like(cost)
        proposed = costs(new)
        taken = torch.rand(chains, generator=stream).log() < cost - proposed - correction
        u, cost = torch.where(taken[:, None], new, u), torch.where(taken, proposed, cost)
        found.append(u)
        accepted += float(taken.double().mean()) * (k >= warmup)
    return torch.stack(found[warmup:]), accepted / draws


def _paths(
    objective: Objective, points: Tensor, times: Any, seed: int
) -> tuple[list[Tensor], list[Tensor], float]:
    """For each series, times and paths; and how far the held log Z tends to be from a fresh one."""
    outputs = [post.times if times is None else times for post in objective.posts]
    plain, drawn, misses = replace(objective, log_prior=None), [], []
    for k, u in enumerate(progress_bar(points, "paths", objective.settings.progress)):
        posts = objective.solve(u, outputs)
        drawn.append([post.sample(1, derive_seed(seed, k, j)) for j, post in enumerate(posts)])
        misses.append(plain.value(u) + sum(float(post.log_z.sum()) for post in posts))
    paths = [torch.cat(series, 1) for series in zip(*drawn, strict=True)]
    return [post.times for post in posts], paths, float(torch.tensor(misses).square().mean().sqrt())
