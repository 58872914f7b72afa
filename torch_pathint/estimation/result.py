"""What `fit` returns."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_pathint.estimation.joint import JointSample, sample_jointly
from torch_pathint.estimation.objective import Objective
from torch_pathint.estimation.search import Search
from torch_pathint.numerics.arrays import fraction
from torch_pathint.numerics.derivatives import autograd_available
from torch_pathint.posterior import Method


@dataclass(eq=False, repr=False)
class Fit:
    """Estimates, in dictionaries by name.

    Attributes:
        stderr: from the Hessian; infinite for what the data leave open. With more than 64 numbers
            to fit it is empty, and `cov`, which is of all the numbers in order, is None.
        log_z: summed over all series; the default method's, if that checked it.
        log_z_error: None if `log_z` is an approximation that was not checked.
        problem: what `build` gives at `params`.
        method: that of the first series, with its settings resolved.
    """

    params: dict[str, Tensor]
    stderr: dict[str, Tensor]
    cov: Tensor | None
    log_z: Tensor
    log_z_error: float | None
    converged: bool
    steps: int
    problem: Any
    method: Method
    trouble: str | None
    _search: Search = field(kw_only=True)
    _judge: Objective = field(kw_only=True)

    @classmethod
    @torch.no_grad()
    def of(cls, search: Search, exact: Objective | None, converged: bool, trouble: Any) -> "Fit":
        judge, parameters, u = exact or search.objective, search.objective.parameters, search.u
        cov, stderr = None, {}
        if search.cov is not None:
            cov = search.cov * parameters.slope(u) * parameters.slope(u)[:, None]
            stderr = parameters.named(_spreads(search) * parameters.slope(u))
        return cls(
            parameters.named(parameters.natural(u)),
            stderr,
            cov,
            judge.log_z,
            None if judge.approximate else judge.error,
            converged,
            search.steps,
            parameters.load(u)[1],
            search.objective.posts[0].method,
            trouble,
            _search=search,
            _judge=judge,
        )

    @property
    def reliable(self) -> bool:
        return self.trouble is None

    @autograd_available()
    def interval(self, level: float = 0.95) -> dict[str, tuple[Tensor, Tensor]]:
        """Wald's intervals, taken on the log scale for a positive parameter."""
        search, parameters = self._search, self._judge.parameters
        if search.cov is None:
            return {}
        z = torch.special.ndtri(search.u.new_tensor((1 + fraction("level", level)) / 2))
        low, high = (
            parameters.named(parameters.natural(search.u + side * _spreads(search)))
            for side in (-z, z)
        )
        return {name: (low[name], high[name]) for name in low}

    @autograd_available()
    def sample(
        self,
        draws: int = 250,
        *,
        chains: int = 4,
        paths: int = 100,
        times: Any = None,
        seed: int | None = None,
    ) -> JointSample:
        """Draws from the joint posterior of the parameters and the path.

        Without a `log_prior`, the prior is flat in the parameters as they were given.

        Args:
            draws: of the parameters, from each of the `chains`.
            paths: how many of those draws also get a path, at the output `times`.
        """
        return sample_jointly(self._search, self._judge, draws, chains, paths, times, seed)

    def __repr__(self) -> str:
        count, intervals = sum(value.numel() for value in self.params.values()), self.interval()
        rows = [("", "estimate", "stderr", "2.5%", "97.5%")] if intervals else []
        for name, (low, high) in intervals.items():
            columns = torch.stack([self.params[name], self.stderr[name], low, high], -1)
            for index in np.ndindex(low.shape):
                cells = (f"{value:.5g}" for value in columns[index].tolist())
                rows.append((name + (str(list(index)) if index else ""), *cells))  # type: ignore[arg-type]
        width = max((len(row[0]) for row in rows), default=0)
        lines = [row[0].ljust(width) + "".join(cell.rjust(12) for cell in row[1:]) for row in rows]
        error = " (an unchecked approximation)"
        if self.log_z_error is not None:
            error = f" +- {self.log_z_error:.2g}"
        lines += [
            f"log Z = {self.log_z:.7g}{error}{'' if self.reliable else ' NOT RELIABLE'}",
            f"{count} parameters, {self.steps} steps, {self.method}",
        ]
        return "\n".join(filter(None, [*lines, self.trouble]))


def _spreads(search: Search) -> Tensor:
    assert search.cov is not None and search.loose is not None
    return search.cov.diag().sqrt().masked_fill(search.loose, torch.inf)
