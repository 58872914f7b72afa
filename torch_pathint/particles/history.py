"""The filter and the smoother, read from the particles that a run kept."""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from torch_pathint.model.model import Model
from torch_pathint.numerics.resampling import identity, take
from torch_pathint.particles.smc import Snapshot
from torch_pathint.posterior import Marginals, Paths

Cloud = tuple[Tensor, Tensor]  # values (n, *batch, d) and weights (n, *batch, 1)


class Filter(Marginals):
    """Weighted moments of the particles at each output node."""

    def __init__(
        self, model: Model, nodes: list[int], snapshots: Callable[[], dict[int, Snapshot]]
    ) -> None:
        super().__init__(model)
        self._nodes, self._snapshots = nodes, snapshots

    def _values(self, node: int) -> Tensor:
        values = self._snapshots()[node].values
        return values.reshape(len(values), *self.model.batch, math.prod(self._tail))

    def _cloud(self, node: int) -> Cloud:
        return self._values(node), self._snapshots()[node].log_weights.softmax(0)[..., None]

    def _average(self, moment: Callable[[Tensor, Tensor], Tensor], centre: bool) -> Tensor:
        found = []
        for node in self._nodes:
            values, weights = self._cloud(node)
            mean = values[0] + (weights * (values - values[0])).sum(0)
            found.append(moment(values - mean, weights) if centre else mean)
        return torch.stack(found)

    def _mean(self) -> Tensor:
        return self._average(torch.mul, centre=False)

    def _variance(self) -> Tensor:
        return self._average(lambda y, w: (w * y * y).sum(0), centre=True)

    def _cov(self) -> Tensor:
        return self._average(lambda y, w: torch.einsum("n...i,n...j->...ij", w * y, y), centre=True)


class Smoother(Filter, Paths):
    """The ancestors of the last particles, under the last weights."""

    @cached_property
    def _weights(self) -> Tensor:
        snapshots = self._snapshots()
        return snapshots[max(snapshots)].log_weights.softmax(0)

    @cached_property
    def _ancestors(self) -> dict[int, Tensor]:
        places, found = identity(self._weights), {}
        for node, snapshot in sorted(self._snapshots().items(), reverse=True):
            found[node] = places
            places = places if snapshot.parents is None else take(snapshot.parents, places)
        return found

    def _cloud(self, node: int) -> Cloud:
        return take(self._values(node), self._ancestors[node]), self._weights[..., None]

    def _sample(self, n: int, generator: torch.Generator) -> Tensor:
        weights = self._weights.detach().flatten(1).T if self.model.batch else self._weights[None]
        chosen = torch.multinomial(weights, n, True, generator=generator).T
        chosen = chosen.reshape(n, *self.model.batch)
        return torch.stack(
            [take(self._values(node), take(self._ancestors[node], chosen)) for node in self._nodes]
        )
