"""The two-well family: a fixed mixture of Gaussians, times the exponential of any quadratic.

A member's mean and covariance decide it. With u = (1, x), each component is exp(-u.form.u / 2).
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_pathint.chain import Chain
from torch_pathint.errors import DivergenceError
from torch_pathint.model.model import Model
from torch_pathint.numerics.matrices import diagonal, dot, inverse, log_det, mv, root, sandwich
from torch_pathint.numerics.noise import generator

_PATHS, _STEPS = 512, 300  # of the search for wells
_HEAT = 6.0  # its noise starts this much higher
# Components are narrower than the wells: a quadratic that narrowed one would empty the others.
_NARROW = 0.6
_ITERATIONS = 60


class Law(NamedTuple):
    """A mixture of Gaussians: `(K, *batch)`, `(K, *batch, d)` and `(K, *batch, d, d)`."""

    log_weights: Tensor
    means: Tensor
    covs: Tensor


def outer(a: Tensor, b: Tensor) -> Tensor:
    return a[..., :, None] * b[..., None, :]


def _form(mean: Tensor, cov: Tensor) -> Tensor:
    """Of one normal density, up to a constant that all share."""
    centred = torch.cat([-mean[..., None], torch.eye(mean.shape[-1]).to(cov).expand_as(cov)], -1)
    corner = pad(log_det(cov)[..., None, None], (0, mean.shape[-1]) * 2)
    return sandwich(centred.mT, inverse(cov)) + corner


def _law(forms: Tensor) -> Law:
    """The weights are the components' integrals, and NaN where one has none."""
    precision, pull = forms[..., 1:, 1:], -forms[..., 1:, 0]
    covs, (factor, failed) = inverse(precision), torch.linalg.cholesky_ex(precision)
    means = mv(covs, pull)
    logs = (dot(means, pull) - forms[..., 0, 0]) / 2 - diagonal(factor).log().sum(-1)
    return Law(logs.masked_fill(failed > 0, torch.nan), means, covs)


@dataclass(frozen=True, eq=False)
class Wells:
    """The fixed mixture."""

    law: Law

    def __repr__(self) -> str:
        return f"<{len(self.law.means)} wells>"

    @classmethod
    @torch.no_grad()
    def find(cls, model: Model, count: int, dt: float) -> "Wells":
        """Cool some paths of the unweighted process from strong noise, and fit them by EM."""
        chain, stream = Chain(model, dt, "euler"), generator(0, model.device)
        x = model.start.sample((_PATHS, *model.origin.shape), 0)[0]
        for k in range(_STEPS):
            times = chain.times[k % len(chain.times)]
            xi = x.new_empty(*x.shape[:-1], model.diffusion.sources).normal_(generator=stream)
            heat = _HEAT ** max(0, 1 - 1.5 * k / _STEPS)
            noise = model.diffusion.times(chain.amplitude(times, x), xi * heat)
            push, reach = chain.move(times, x, 0 * noise) - x, 2 * x.std(0) + noise.std(0)
            x = x + noise + (push.clamp(-reach, reach) if heat > 1 else push)
        x = x.double()
        if not x.isfinite().all():
            raise DivergenceError(
                "The search for wells overflowed. Use a shorter `dt`, or one well"
            )
        floor = torch.diag_embed(1e-4 * x.var(0) + 1e-12)
        distances = [((x - x[:1]) ** 2 / diagonal(floor)).sum(-1)]
        for _ in range(count - 1):
            far = x.take_along_dim(torch.stack(distances).amin(0).argmax(0)[None, ..., None], 0)
            distances.append(((x - far) ** 2 / diagonal(floor)).sum(-1))
        logs, x = -torch.stack(distances, 1), x[:, None]
        for _ in range(20):
            shares = logs.softmax(1) + 1e-9
            weights = (shares / shares.sum(0))[..., None]
            y = x - (means := (weights * x).sum(0))
            covs = torch.einsum("n...i,n...j->...ij", weights * y, y) + floor
            law = Law(shares.mean(0).log(), means, covs)
            logs = law.log_weights - (dot(y, mv(inverse(covs), y)) + log_det(covs)) / 2
        return cls(law._replace(covs=_NARROW * law.covs))


class Family:
    """Finds the member with given moments, each time starting from the last one."""

    def __init__(self, wells: Wells, model: Model) -> None:
        missing = (None,) * (model.origin.ndim + 1 - wells.law.means.ndim)
        logs, means, covs = (part[:, *missing].to(model.device) for part in wells.law)
        self.forms = _form(means, covs) - pad(2 * logs[..., None, None], (0, model.dim) * 2)
        self.floor, self.last = 1e-6 * torch.diag_embed(diagonal(covs).amin(0)), 0 * self.forms[0]
        self.pairs = torch.triu_indices(model.dim + 1, model.dim + 1, device=model.device)[:, 1:]

    def __call__(self, mean: Tensor, cov: Tensor) -> Law:
        """Newton's method on the convex dual, in coordinates that make the moments 0 and 1."""
        spread, gaussian = root(cov + self.floor), _form(mean, cov + self.floor).detach()
        frame = pad(torch.cat([mean[..., None], spread], -1), (0, 0, 1, 0))
        frame[..., 0, 0] = 1
        forms = sandwich(frame.mT, self.forms)
        with torch.no_grad():
            tilt = sandwich(frame.mT, gaussian - self.last)
            tilt = torch.where(_better(forms + tilt, forms), tilt, 0)
            for _ in range(_ITERATIONS):
                step, size = self._newton(forms + tilt)
                if not (size > 1e-6).any():
                    break
                for _ in range(40):
                    good = (
                        _better(forms + tilt + step, forms + tilt) | (size < 1e-6)[..., None, None]
                    )
                    if good.all():
                        break
                    step = torch.where(good, step, step / 2)
                tilt = tilt + step
        # Taken with the graph, the last step gives the implicit derivative.
        tilt = tilt + (self._newton(forms + tilt)[0] if forms.requires_grad else step)
        self.forms = self.forms + sandwich(inverse(frame).mT, tilt).detach()
        self.last, (logs, means, covs) = gaussian, _law(forms + tilt)
        return Law(logs.log_softmax(0), mean + mv(spread, means), sandwich(spread, covs))

    def _newton(self, forms: Tensor) -> tuple[Tensor, Tensor]:
        """The change of the forms that matches the moments, and its squared size."""
        (logs, means, covs), (i, j) = _law(forms), self.pairs
        u, weights = pad(means, (1, 0), value=1), logs.softmax(0)[..., None]
        second = outer(u, u) + pad(covs, (1, 0, 1, 0))
        own, plain = second[..., i, j], u[..., i] * u[..., j]
        moments, rows, columns = (weights * own).sum(0), second[..., i, :], second[..., j, :]
        within = rows[..., i] * columns[..., j] + rows[..., j] * columns[..., i]
        spread = within - 2 * outer(plain, plain) + outer(own - moments, own - moments)
        miss = (i == j).to(u) - moments
        change = mv(inverse((weights[..., None] * spread).sum(0)), miss)
        step = torch.zeros_like(forms[0])
        step[..., i, j] = -change
        return step + step.mT, dot(change, miss)


def _better(new: Tensor, old: Tensor) -> Tensor:
    """Whether the dual, log(integral) + E[u.form.u] / 2 under the wanted moments, is lower."""
    forms = torch.stack(torch.broadcast_tensors(new, old), 1)
    dual = _law(forms).log_weights.logsumexp(0) + diagonal(forms[0]).sum(-1) / 2
    return (dual[0] <= dual[1])[..., None, None]
