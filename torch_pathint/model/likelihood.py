"""The observations in time order, as log-weights on states."""

import math

import torch
from torch import Tensor

from torch_pathint.model.observations import Observations
from torch_pathint.model.probe import Probe
from torch_pathint.model.term import Tails, Term
from torch_pathint.numerics.arrays import compact
from torch_pathint.numerics.matrices import diagonal, dot, mv, total
from torch_pathint.program.traits import Traits

ALL = slice(None)


class Likelihood:
    """log p(y | x) for the rows that hold at least one value.

    Tables are `(M, 1, *batch, ...)`, to broadcast against states `(M, n, *batch, d)`.
    """

    def __init__(self, given: Observations, times: Tensor, probe: Probe) -> None:
        *batch, d = probe.x.shape[2:]
        p = given.table.shape[-1]
        gaps, order = given.table.isnan(), torch.from_numpy(times.numpy().argsort(kind="stable"))
        self.complete = not gaps.any()
        if not self.complete:
            order = order[~gaps.flatten(1).all(1).cpu()[order]]

        def aligned(table: Tensor, shared: bool = False) -> Tensor:
            for _ in range(len(batch) + 3 - given.table.ndim):
                table = table.unsqueeze(1)
            table = table.to(probe.x.device, torch.float64)
            return table.clone() if shared and len(table) == 1 else table[order]

        self.order, self.times = order, times[order]
        self.clock = self.times.to(probe.x.device)
        values = aligned(given.table)
        self.seen = values.new_ones((), dtype=torch.bool).expand_as(values)
        if not self.complete:
            self.seen = ~values.isnan()
            self.complete = bool(self.seen.all())
        self.gaussian = given.log_likelihood is None
        self.exact = False
        self.term: Term | None = None
        if given.log_likelihood is not None:
            # A gap is filled with a real value, so that the user's function sees legal input.
            self.values = torch.where(self.seen, values, _typical(values)).to(probe.x.dtype)
            self.values = self.values.expand(len(order), 1, *batch, p)
            y = (self.values[:, 0],)
            function = given.log_likelihood
            self.term = Term(
                "log_likelihood", function, probe, [(), (p,)], times=self.clock, data=y
            )
            if not self.term.tail and (self.seen.any(-1) != self.seen.all(-1)).any():
                raise ValueError(
                    "Some observations are partly missing, so `log_likelihood` must return one "
                    f"term per component, shape (..., {p}); leave out its sum over the last axis"
                )
            return

        if given.operator is not None:
            tails: Tails = [(p,), ()] if p == 1 else [(p,)]
            self.term = Term("operator", given.operator, probe, tails, times=self.clock)
        elif p != d:
            raise ValueError(
                f"`values` has {p} components but the state has {d}. Give an `operator`, or "
                "shape a batch of scalar series as (M, *batch, 1)"
            )
        self.values = values if self.complete else torch.where(self.seen, values, 0)
        noise, self.correlated = given.noise(), given.cov is not None
        assert noise is not None
        tail = (p,) * (1 + self.correlated)
        noise = aligned(compact(noise), shared=True)
        noise = noise.expand(*noise.shape[: -len(tail)], *tail)
        if self.correlated:
            factor, singular = torch.linalg.cholesky_ex(noise)
            self.exact, scales = bool(singular.any()), diagonal(factor)
            whiten = torch.linalg.solve_triangular(factor, torch.eye(p).to(factor), upper=False)
        else:
            self.exact, scales, whiten = bool((noise == 0).any()), noise, 1 / noise
        log_peak = -total(compact(self.seen) * (scales.log() + math.log(2 * math.pi) / 2))
        self.noise, self.whiten = (
            part.expand(*values.shape[:-1], *tail) for part in (noise, whiten)
        )
        self.log_peak = log_peak.expand(values.shape[:-1])

    @property
    def name(self) -> str:
        """The argument to blame for a bad value."""
        return "observations" if self.term is None else self.term.name

    @property
    def traits(self) -> Traits:
        """The traits of the user's function; those of x itself if there is none."""
        return Traits(degree=1) if self.term is None else self.term.traits

    @property
    def quadratic(self) -> bool:
        return self.traits.degree <= (1 if self.gaussian else 2)

    def cov(self, rows: slice) -> Tensor:
        """The covariance of Gaussian errors, with length 1 on the axes where it is shared."""
        noise, p = compact(self.noise[rows]), self.noise.shape[-1]
        if self.correlated:
            return noise.expand(*noise.shape[:-2], p, p)
        return torch.diag_embed(noise.square().expand(*noise.shape[:-1], p))

    def expected(self, x: Tensor, rows: slice = ALL) -> Tensor:
        """operator(x) of Gaussian observations."""
        return self.expected_at(self.clock[rows], x)

    def expected_at(self, times: Tensor, x: Tensor) -> Tensor:
        if self.term is None:
            return x
        x = self.term.along(times, x)
        return x if self.term.tail else x[..., None]

    def residual(self, x: Tensor, rows: slice = ALL) -> Tensor:
        """y - operator(x); zero where y is missing."""
        residual = self.values[rows].to(x.dtype) - self.expected(x, rows)
        return residual if self.complete else torch.where(self.seen[rows], residual, 0)

    def gaps(self, row: int, x: Tensor) -> Tensor:
        """As `Term.gaps`, for one row."""
        assert self.term is not None
        return self.term.gaps(self.clock[row], x, *(() if self.gaussian else self.values[row]))

    def __call__(self, x: Tensor, rows: slice = ALL) -> Tensor:
        """The log-likelihood `(M, n, *batch)` of the rows, for states `(M, n, *batch, d)`."""
        if self.gaussian:
            residual, whiten = self.residual(x, rows), self.whiten[rows].to(x.dtype)
            z = mv(whiten, residual) if self.correlated else whiten * residual
            return self.log_peak[rows].to(x.dtype) - dot(z, z) / 2
        assert self.term is not None
        terms = self.term.along(self.clock[rows], x, self.values[rows, 0])
        terms = terms if self.term.tail else terms[..., None]
        return total(torch.where(self.seen[rows][..., : terms.shape[-1]], terms, 0))


def _typical(values: Tensor) -> Tensor:
    """An observed value for each component."""
    own = values.detach().nanmedian(0).values
    shared = values.detach().flatten(0, -2).nanmedian(0).values
    return torch.where(own.isnan(), shared, own).nan_to_num(1)
