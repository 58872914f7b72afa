"""Guides, which steer particles towards the paths that matter.

A guide shifts and scales the unit noise. The weight that undoes this is exact for any scheme, so a
poor guide costs variance and never bias. Most guides approximate psi(t, x), the weight still to
come, which also lets resampling look ahead. Guides are constants to autograd.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_pathint.chain import Chain
from torch_pathint.grid.mesh import Mesh
from torch_pathint.model.model import check_finite
from torch_pathint.model.term import Tails
from torch_pathint.numerics.matrices import (
    diagonal,
    dot,
    inverse,
    mv,
    plus_identity,
    root,
    sandwich,
)
from torch_pathint.numerics.scan import rows


class Guide(ABC):
    """`arriving` and `leaving` have a row for each node: psi with and without the weights there."""

    arriving: Any
    leaving: Any
    complete = True  # false if it is known to steer away from routes that matter
    careful = False  # true while the cause of a NaN is sought
    undone = True  # false if the steered paths are what is meant, as those of a policy are
    records = False  # true if it keeps tensors of the last step

    def __init__(self, chain: Chain) -> None:
        self.chain, self.model = chain, chain.model

    @abstractmethod
    def steer(self, row: Any, times: Tensor, state: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        """The noise for the step into a row's node, made from standard `z`; and its log-weight."""

    def start(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The same for the noise of a Gaussian start."""
        return z, z.new_zeros(())

    def scored(self, score: Tensor) -> Tensor:
        """A step's score as log-weights, if the steering is not `undone`."""
        raise NotImplementedError

    def value(self, node: int, state: Tensor) -> Tensor | None:
        """log psi just after a node, up to a constant."""
        return None


def _reweighted(z: Tensor, xi: Tensor, log_det: Tensor | float) -> tuple[Tensor, Tensor]:
    return xi, dot(z - xi, z + xi) / 2 + log_det


class _Nothing(NamedTuple):
    times: Tensor


class PolicyGuide(Guide):
    """A function `(t, x) -> (..., m)` as the drift of the unit noise."""

    def __init__(self, chain: Chain, policy: Callable[..., Tensor]) -> None:
        super().__init__(chain)
        tails: Tails = [(chain.model.diffusion.sources,)]
        self.policy = chain.model.term("guide", policy, tails, chain.times[:1, 0])
        self.arriving = self.leaving = _Nothing(chain.grid.times)

    def steer(self, row: Any, times: Tensor, state: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        push = self.policy(times[0], self.chain.position(state.detach())).detach()
        if self.careful:
            check_finite("guide", push, float(times[0]), self.chain.position(state))
        return _reweighted(z, z + push * times[2].sqrt().to(z.dtype), 0.0)


class ValueGuide(Guide):
    """Draws the noise from the Gaussian that best matches its prior times psi at the step's end."""

    @abstractmethod
    def expand(self, row: Any, x: Tensor, reached: Tensor | None) -> tuple[Tensor, Tensor]:
        """log psi and its gradient."""

    def scales(self, path: Tensor, curvature: Tensor) -> Tensor:
        """The noise's scale for each step, given a typical `path` and -hess log psi along it."""
        diffusion, (t, _, dt) = self.model.diffusion, self.chain.times.unbind(-1)
        amplitude = diffusion.matrix(diffusion.along(t, path[:-1, None]))
        amplitude = amplitude.expand(*path[1:, None].shape, -1)[:, 0]
        scales = _scale(amplitude * dt.sqrt().view(-1, *[1] * path.ndim), curvature[1:])
        self.start_scale = _scale(root(self.model.start.cov), curvature[0]).to(self.model.dtype)
        return torch.cat([scales[:1], scales])

    def _toward(self, pull: Tensor, scale: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        xi = mv(scale, z + mv(scale.mT, pull.nan_to_num(0, 0, 0)))
        return _reweighted(z, xi, diagonal(scale).log().sum(-1))

    def steer(self, row: Any, times: Tensor, state: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        chain, diffusion, state = self.chain, self.model.diffusion, state.detach()
        x = chain.position(state)
        slope = self.expand(row, chain.move(times, x, z.new_zeros(())), chain.reached(state))[1]
        pull = diffusion.transposed(chain.amplitude(times, x), slope)
        return self._toward(pull.detach(), row.scale, z)

    def start(self, z: Tensor) -> tuple[Tensor, Tensor]:
        slope = self.expand(rows(self.arriving, 0), self.model.origin[None], None)[1]
        spread = root(self.model.start.cov).detach().to(z.dtype)
        return self._toward(mv(spread.mT, slope), self.start_scale, z)

    def value(self, node: int, state: Tensor) -> Tensor:
        position, reached = self.chain.position(state), self.chain.reached(state)
        return self.expand(rows(self.leaving, node), position, reached)[0]


def _scale(amplitude: Tensor, curvature: Tensor) -> Tensor:
    return root(inverse(plus_identity(sandwich(amplitude.mT, curvature))))


class Quadratics(NamedTuple):
    """For each node and each of R components: a quadratic log psi in y = x - centre."""

    centre: Tensor
    level: Tensor
    slope: Tensor
    curvature: Tensor
    scale: Tensor
    aim: Tensor  # these three are an event's `Chances`
    lead: Tensor
    log_share: Tensor


class MixtureGuide(ValueGuide):
    """psi as a sum of Gaussians, each times the chance of the event if there is one."""

    def expand(self, row: Quadratics, x: Tensor, reached: Tensor | None) -> tuple[Tensor, Tensor]:
        y = x[:, None] - row.centre
        slope = row.slope - mv(row.curvature, y)
        value = row.level + dot(row.slope + slope, y) / 2
        if self.model.event is not None:
            z = dot(row.aim, y[:, None]) + row.lead
            log_chance = (row.log_share + torch.special.log_ndtr(z)).logsumexp(1)
            log_gain = row.log_share - (z * z + math.log(2 * math.pi)) / 2
            if reached is not None:
                missed = torch.log1p(-reached[:, None])
                log_gain = (log_gain + missed[:, None]).masked_fill(
                    log_chance[:, None] > 0, -math.inf
                )
                log_chance = reached[:, None].log().logaddexp(missed + log_chance.clamp(max=0))
            value = value + log_chance
            slope = slope + ((log_gain - log_chance[:, None]).exp()[..., None] * row.aim).sum(1)
        if value.shape[1] == 1:
            return value[:, 0], slope[:, 0]
        return value.logsumexp(1), (value.softmax(1)[..., None] * slope).sum(1)


class Samples(NamedTuple):
    """For each node: log psi and its gradient at each mesh point, and one typical curvature."""

    values: Tensor  # (B G, 1 + d)
    curvature: Tensor
    scale: Tensor


class MeshGuide(ValueGuide):
    """psi from a grid solution, expanded about the nearest mesh point."""

    def __init__(self, chain: Chain, mesh: Mesh) -> None:
        super().__init__(chain)
        model, self.last = chain.model, mesh.points - 1
        self.low, self.spacing = mesh.x[0].to(model.dtype), mesh.spacing.to(model.dtype)
        self.strides = mesh.strides
        members = torch.arange(model.batch.numel(), device=model.device)
        self.offsets = members.view(model.batch) * mesh.size

    def expand(self, row: Samples, x: Tensor, reached: Tensor | None) -> tuple[Tensor, Tensor]:
        cell = ((x - self.low) / self.spacing).nan_to_num(0).round().clamp(0, self.last)
        found = row.values[dot(cell.long(), self.strides) + self.offsets]
        y = x - (self.low + cell * self.spacing)
        slope = found[..., 1:] - mv(row.curvature, y)
        return found[..., 0] + dot(found[..., 1:] + slope, y) / 2, slope
