"""The filter and the smoother, read from the particles that a run kept."""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from torch_pathint.marginals import Marginals, Paths
from torch_pathint.model.model import Model
from torch_pathint.numerics.resampling import identity, take
from torch_pathint.particles import backward
from torch_pathint.particles.smc import Run

Cloud = tuple[Tensor, Tensor]  # values (n, *batch, d) and weights (n, *batch, 1)
Moment = Callable[[Tensor, Tensor], Tensor]
_FEW_RESAMPLINGS = 3  # up to here, enough ancestors survive


class _Clouds(Marginals):
    """Weighted moments of particles, at the output nodes of runs that are made when needed."""

    def __init__(self, model: Model, nodes: list[int], *runs: Callable[[], Run | None]) -> None:
        super().__init__(model)
        self._nodes, self._make = nodes, runs

    @cached_property
    def _runs(self) -> list[Run]:
        return [run for make in self._make if (run := make()) is not None]

    def _values(self, run: Run, node: int) -> Tensor:
        values = run.snapshots[node].values
        return values.reshape(len(values), *self.model.batch, math.prod(self._tail))

    def _at(self, node: int, moment: Moment | None) -> Tensor:
        raise NotImplementedError

    def _mean(self) -> Tensor:
        return torch.stack([self._at(node, None) for node in self._nodes])

    def _variance(self) -> Tensor:
        return torch.stack(
            [self._at(node, lambda y, w: (w * y * y).sum(0)) for node in self._nodes]
        )

    def _cov(self) -> Tensor:
        def outer(y: Tensor, w: Tensor) -> Tensor:
            return torch.einsum("n...i,n...j->...ij", w * y, y)

        return torch.stack([self._at(node, outer) for node in self._nodes])


def _average(values: Tensor, weights: Tensor, moment: Moment | None) -> Tensor:
    """The mean, or a central moment."""
    weights = weights[..., None]
    mean = values[0] + (weights * (values - values[0])).sum(0)
    return mean if moment is None else moment(values - mean, weights)


class Filter(_Clouds):
    """At each time, from the run whose weights are the most even then.

    Guided particles crowd where the future wants them, and so may cover the filter badly.
    """

    def _at(self, node: int, moment: Moment | None) -> Tensor:
        weights = [run.snapshots[node].log_weights.softmax(0) for run in self._runs]
        found = [
            _average(self._values(run, node), w, moment)
            for run, w in zip(self._runs, weights, strict=True)
        ]
        if len(found) == 1:
            return found[0]
        better = weights[0].square().sum(0) < weights[1].square().sum(0)
        return torch.where(
            better.view(*better.shape, *[1] * (found[0].ndim - better.ndim)), found[0], found[1]
        )


class Smoother(_Clouds, Paths):
    """Paths traced back from the last particles, under the last weights."""

    @cached_property
    def _weights(self) -> Tensor:
        run = self._runs[0]
        return run.snapshots[run.rollout.grid.steps].log_weights.softmax(0)

    def _trace(self, redraw: bool) -> dict[int, Tensor]:
        run, places, found = self._runs[0], identity(self._weights), {}
        for node in sorted({*run.snapshots, *run.history}, reverse=True):
            if (event := run.history.get(node)) is not None:
                places = (
                    backward.redraw(run.rollout, node, event, places)
                    if redraw
                    else take(event.parents, places)
                )
            found[node] = places
        return found

    @cached_property
    def _ancestors(self) -> dict[int, Tensor]:
        return self._trace(redraw=False)

    @cached_property
    def _places(self) -> dict[int, Tensor]:
        run = self._runs[0]
        collapsing = run.resamplings > _FEW_RESAMPLINGS
        if not (collapsing and backward.possible(run.rollout) and self.model.recall()):
            return self._ancestors
        return self._trace(redraw=True)

    def _at(self, node: int, moment: Moment | None) -> Tensor:
        values = self._values(self._runs[0], node)
        found = _average(take(values, self._places[node]), self._weights, moment)
        if not found.requires_grad or self._places is self._ancestors:
            return found
        # The weights' gradient belongs to the true ancestors.
        traced = _average(take(values, self._ancestors[node]), self._weights, moment)
        return found.detach() + (traced - traced.detach())

    def _sample(self, n: int, generator: torch.Generator) -> Tensor:
        weights = self._weights.detach().reshape(len(self._weights), -1).T
        chosen = torch.multinomial(weights, n, True, generator=generator).T.reshape(
            n, *self.model.batch
        )
        run = self._runs[0]
        return torch.stack(
            [
                take(self._values(run, node), take(self._places[node], chosen))
                for node in self._nodes
            ]
        )
