"""Plans: what a guide is made from, in a form that suits any time grid."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torch_pathint.chain import Chain
from torch_pathint.gaussian.surrogate import Surrogate
from torch_pathint.grid.mesh import Box, Mesh
from torch_pathint.grid.series import sweeps_for
from torch_pathint.numerics.matrices import negative_part, symmetric
from torch_pathint.numerics.scan import each
from torch_pathint.particles.chances import chances
from torch_pathint.particles.guides import (
    Guide,
    MeshGuide,
    MixtureGuide,
    PolicyGuide,
    Quadratics,
    Samples,
)


class Plan(ABC):
    """What `post.method.guide` holds. Passing it back skips the pilot runs."""

    @abstractmethod
    def guide(self, chain: Chain) -> Guide: ...


@dataclass(frozen=True, repr=False)
class Policy(Plan):
    function: Callable[..., Tensor]

    def guide(self, chain: Chain) -> Guide:
        return PolicyGuide(chain, self.function)

    def __repr__(self) -> str:
        return "<policy>"


@dataclass(frozen=True, eq=False, repr=False)
class Around(Plan):
    """The model linearised about R paths, or over Gaussians around them if `cov` is given."""

    times: Tensor
    mean: Tensor  # (K, R, *batch, d)
    cov: Tensor | None = None
    targets: Tensor | None = None  # (R,): when each path meets the event
    complete: bool = True  # false if the paths leave out routes that matter
    firmness: float = 1.0  # below 1, psi is widened, which guards against its tails being heavy

    def __repr__(self) -> str:
        count = self.mean.shape[1]
        return f"<{count} {'mode' if self.cov is None else 'Gaussian'}{'s' * (count > 1)}>"

    def _surrogate(self, chain: Chain) -> Surrogate:
        if self.mean.shape[2:] != chain.model.origin.shape:
            raise ValueError("`guide` comes from a problem with another batch or dimension")
        cov = None if self.cov is None else at_times(self.times, self.cov, chain.grid.times)
        mean = at_times(self.times, self.mean, chain.grid.times)
        return Surrogate(chain.model, chain.grid, chain.euler, mean, cov)

    def refined(self, chain: Chain, rounds: int = 6) -> "Around":
        """Iterated statistical linearisation: move halfway to the law that the last one gave."""
        plan = self
        for _ in range(rounds):
            found = plan._surrogate(chain)
            cov = found.chain.cov if found.cov is None else (found.cov + found.chain.cov) / 2
            mean = found.mean + found.chain.mean / 2
            if not (mean.isfinite().all() and cov.isfinite().all()):
                break
            plan = replace(plan, times=chain.grid.times, mean=mean, cov=cov)
        return plan

    def guide(self, chain: Chain) -> Guide:
        found, guide, dtype = self._surrogate(chain), MixtureGuide(chain), chain.model.dtype
        guide.complete = self.complete
        level, future, node = found.levels, found.chain.future, found.node_weight
        curvature = self.firmness * (future.curvature + node.curvature)
        future = future._replace(curvature=self.firmness * future.curvature)
        scale = guide.scales(found.mean[:, 0], curvature[:, 0])
        odds: tuple[Any, Any] = ((level, level, level),) * 2  # unused without an event
        if chain.model.event is not None:
            ends = chain.grid.times[-1:].expand(found.mean.shape[1])
            odds = chances(chain, found, ends if self.targets is None else self.targets)
        before = level + found.node_level, future.slope + node.slope, curvature

        def table(level: Tensor, *fields: Tensor) -> Quadratics:
            level = level - level.amax(1, keepdim=True)
            return Quadratics(*(field.to(dtype) for field in (found.mean, level, *fields)))

        guide.leaving = table(level, *future, scale, *odds[0])
        guide.arriving = table(*before, scale, *odds[1])
        return guide


@dataclass(frozen=True, repr=False)
class OnMesh(Plan):
    """The backward equation, solved on a mesh."""

    box: Box
    points: int

    def __repr__(self) -> str:
        return f"<grid of {self.points} points>"

    def guide(self, chain: Chain) -> Guide:
        model, mesh = chain.model, Mesh(chain.model, self.box, self.points)
        times, places = chain.grid.times.unique(return_inverse=True)
        sweeps = sweeps_for(mesh, chain.grid, times, model.period is not None).run(None)
        guide, shape = MeshGuide(chain, mesh), (len(places), *model.batch)
        future = sweeps.future[places].expand(-1, model.batch.numel(), -1)
        masses = (sweeps.past[places] * future).clamp(min=0)
        masses = masses / masses.sum(-1, keepdim=True)
        path = (masses @ mesh.x).view(*shape, -1)

        def gradient(values: Tensor) -> Tensor:
            values, axes = values.unflatten(2, mesh.shape), list(range(2, 2 + model.dim))
            parts = torch.gradient(values, spacing=mesh.spacing.tolist(), dim=axes)
            return torch.stack(parts, -1).flatten(2, axes[-1])

        def table(log_psi: Tensor) -> Samples:
            slope = gradient(log_psi)
            curvature = -symmetric(torch.einsum("kbg,kbgij->kbij", masses, gradient(slope)))
            curvature = (curvature + negative_part(curvature)).view(*shape, model.dim, model.dim)
            values = torch.cat([log_psi[..., None], slope], -1).flatten(1, 2)
            found = Samples(values, curvature, guide.scales(path, curvature))
            return each(lambda field: field.to(model.dtype), found)

        # Far from the smoother the solution has no correct digits, and may be negative.
        floor = 1e-9 * (masses * future.abs().clamp(min=1e-300).log()).sum(-1, keepdim=True).exp()
        leaving = (future.clamp(min=0) + floor).log()
        weights = torch.stack(
            [sweeps.weights.log(node).expand_as(future[0]) for node in range(len(places))]
        )
        guide.leaving, guide.arriving = table(leaving), table(leaving + weights.clamp(min=-700))
        return guide


def at_times(times: Tensor, values: Tensor, wanted: Tensor) -> Tensor:
    """Values `(K, ...)` at sorted times, interpolated linearly and held beyond the ends."""
    after = torch.searchsorted(times, wanted.contiguous(), right=True).clamp(max=len(times) - 1)
    before = (after - 1).clamp(min=0)
    share = ((wanted - times[before]) / (times[after] - times[before])).nan_to_num(0).clamp(0, 1)
    return values[before].lerp(values[after], share.to(values).view(-1, *[1] * (values.ndim - 1)))
