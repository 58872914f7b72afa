"""The posterior that Markov chains give."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_pathint.marginals import Paths
from torch_pathint.mcmc.tally import Estimate, Tally
from torch_pathint.numerics.matrices import diagonal
from torch_pathint.posterior import Posterior

MAX_R_HAT, LEAST_ESS = 1.05, 100
_MAX_BETWEEN = 0.4  # the share of any output's variance that may lie between the chains


class Verdict(NamedTuple):
    """The worst figures, `(*batch,)`, among the watched numbers and the observables."""

    ess: Tensor
    r_hat: Tensor
    converged: Tensor
    typical_ess: Tensor
    observables: dict[str, Estimate]


def judge(tally: Tally) -> Verdict:
    (watched, observed), batch = tally.estimates(), tally.action.model.batch
    ess, r_hat = (
        torch.cat([getattr(e, name).reshape(*batch, -1) for e in (watched, *observed.values())], -1)
        for name in ("ess", "r_hat")
    )
    _, variance, between = tally.moments()
    apart = (between > _MAX_BETWEEN * variance).any(-1).any(0)
    converged = (r_hat.amax(-1) <= MAX_R_HAT) & (ess.amin(-1) >= LEAST_ESS) & ~apart
    return Verdict(ess.amin(-1), r_hat.amax(-1), converged, ess.median(-1).values, observed)


class Draws(Paths):
    """Moments from every draw, and correlations and samples from those that were kept."""

    def __init__(self, tally: Tally, verdict: Verdict) -> None:
        super().__init__(tally.action.model)
        self.kept = torch.stack(tally.memory["kept"], 1)  # (K, draws, chains, *batch, r)
        self.centre, self.variance, between = tally.moments()
        typical = self.variance / verdict.typical_ess[..., None]
        self.sampling = (between / self.kept.shape[2]).maximum(typical)  # the variance of `centre`

    def _mean(self) -> Tensor:
        return self.centre

    def _variance(self) -> Tensor:
        return self.variance

    def _cov(self) -> Tensor:
        y = self.kept.flatten(1, 2) - self.centre[:, None]
        cov = torch.einsum("kn...i,kn...j->k...ij", y, y)
        scale = (self.variance / diagonal(cov)).nan_to_num(0, 0).sqrt()
        return cov * scale[..., None] * scale[..., None, :]

    def _sample(self, n: int, generator: torch.Generator) -> Tensor:
        return self._drawn_from(self.kept.flatten(1, 2), n, generator)

    def chains(self, n: int, seed: int | None) -> Tensor:
        return self.shaped(self.kept).transpose(0, 2)


@dataclass(eq=False, repr=False)
class SampledPosterior(Posterior):
    """What `PathMCMC` returns. Its `log_z` is None.

    Attributes:
        mean_error: the standard error of `mean`; infinite if the chains have not converged.
        draws: `(K, draws, chains, *batch, d)`, thinned if they would be over 2^24 numbers.
        observables: an `Estimate` for each name.
    """

    mean_error: Tensor = dataclasses.field(kw_only=True)
    draws: Tensor = dataclasses.field(kw_only=True)
    observables: dict[str, Estimate] = dataclasses.field(kw_only=True)

    def headline(self) -> str:
        found: dict[str, Any] = self.diagnostics
        lines = [
            f"{found['draws']} draws from each of {self.draws.shape[2]} chains: ESS at least "
            f"{found['ess'].min():.0f}, R-hat at most {found['r_hat'].max():.3f}"
            + ("" if self.reliable.all() else " NOT RELIABLE")
        ]
        for name, value in self.observables.items():
            if value.mean.numel() == 1:
                lines.append(f"{name} = {value.mean.item():.6g} +- {value.error.item():.2g}")
        return "\n".join(lines)
