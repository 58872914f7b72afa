"""Moments, densities and draws from a solution on a mesh."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from torch_pathint.grid.mesh import stacked_gaps
from torch_pathint.grid.sweeps import Sweeps
from torch_pathint.marginals import Marginals, Paths
from torch_pathint.posterior import Field

_CHUNK_NUMBERS = 2**19


class Filter(Marginals):
    """The law on the mesh at the rows `picks` of the sweeps' times."""

    def __init__(self, sweeps: Sweeps, picks: Tensor) -> None:
        super().__init__(sweeps.model)
        self._sweeps, self._picks, self._mesh = sweeps, picks, sweeps.mesh

    def _unscaled(self) -> Tensor:
        return self._sweeps.past[self._picks]

    @cached_property
    def masses(self) -> Tensor:
        """`(K, B, G)`, summing to one. High-order differences can leave tiny negative values."""
        masses = self._unscaled().expand(-1, self.model.batch.numel(), -1)
        return masses / masses.sum(-1, keepdim=True)

    @cached_property
    def _values(self) -> Tensor:
        """The states `(1, 1, G, d)`, or what is recorded of them, `(K, B, G, r)`."""
        record, mesh = self.model.record, self._mesh
        if record is None:
            return mesh.x[None, None]
        times = self._sweeps.times[self._picks].to(self.model.device)

        def function(x: Tensor) -> Tensor:
            values = record.along(times, x.expand(len(times), *x.shape))
            return values.reshape(len(times), *x.shape[:-1], -1).movedim(0, -2)

        return mesh.evaluate(function).movedim(-2, 0)

    def _batched(self, value: Tensor) -> Tensor:
        return value.reshape(len(value), *self.model.batch, *value.shape[2:])

    def _expected(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """The mean `(K, B, s)` of a function of `_values`, which is averaged where they jump."""
        record, mesh = self.model.record, self._mesh
        if record is None or not (record.rough or record.traits.corners):
            return torch.einsum("kbg,kbgi->kbi", self.masses, function(self._values))

        def at(t: Tensor) -> Tensor:
            def values(x: Tensor) -> Tensor:
                return function(mesh.evaluate(lambda x: record(t, x).reshape(*x.shape[:-1], -1), x))

            return mesh.sampled(values, record, lambda x: stacked_gaps([record.gaps(t, x)]))

        times = self._sweeps.times[self._picks].to(self.model.device)
        found = [at(t) for t in times[: None if record.traits.timed else 1]]
        return torch.einsum("kbg,kbgi->kbi", self.masses, torch.stack(found))

    def _mean(self) -> Tensor:
        return self._batched(self._expected(lambda values: values))

    def _cov(self) -> Tensor:
        centre = self._values.detach().mean((0, 1, 2))

        def products(values: Tensor) -> Tensor:
            y = values - centre
            return (y[..., None] * y[..., None, :]).flatten(-2)

        mean = self._expected(lambda values: values - centre)
        square = self._expected(products).unflatten(-1, (len(centre), -1))
        return self._batched(square - mean[..., None] * mean[..., None, :])


class Smoother(Filter, Paths):
    """The same, given all weights."""

    def _unscaled(self) -> Tensor:
        return self._sweeps.past[self._picks] * self._sweeps.future[self._picks]

    @torch.no_grad()
    def _sample(self, n: int, generator: torch.Generator) -> Tensor:
        """Draw each state given the one before: its mass is carried forward and weighed."""
        sweeps, size, members = self._sweeps, self._mesh.size, self.model.batch.numel()

        def draw(masses: Tensor) -> Tensor:
            flat = masses.clamp(min=1e-300).flatten(0, 1)
            return torch.multinomial(flat, 1, generator=generator).view(-1, members)

        picks, order = self._picks.unique(return_inverse=True)
        first = self.masses[self._picks.argmin()].clamp(min=0)
        places = [torch.multinomial(first, n, True, generator=generator).T]
        for before, after in zip(picks[:-1].tolist(), picks[1:].tolist(), strict=True):
            drawn = []
            for part in places[-1].split(max(1, _CHUNK_NUMBERS // (size * members))):
                distinct, repeats = part.unique(dim=0, return_inverse=True)
                masses = torch.nn.functional.one_hot(distinct, size).double()
                masses = sweeps.carry(masses, sweeps.nodes[before], sweeps.nodes[after])
                drawn.append(draw((masses * sweeps.future[after])[repeats]))
            places.append(torch.cat(drawn))
        index = torch.stack(places)[order].transpose(1, 2)[..., None]
        values = self._values.expand(len(index), members, -1, -1).take_along_dim(index, 2)
        return values.transpose(1, 2).reshape(len(index), n, *self.model.batch, -1)


def field(smoother: Smoother, filtered: Filter, sweeps: Sweeps, picks: Tensor) -> Field:
    """The densities and log Z(t, x) at the output times."""
    mesh, model = sweeps.mesh, sweeps.model

    def shaped(values: Tensor) -> Tensor:
        values = values.expand(-1, model.batch.numel(), *values.shape[2:])
        return values.reshape(len(picks), *model.batch, *mesh.shape).to(model.stated)

    smooth, past = (
        mesh.merged(law.masses.clamp(min=0)) / mesh.spacing.prod() for law in (smoother, filtered)
    )
    log_z = mesh.unreached(sweeps.future[picks]).clamp(min=1e-300).log() + sweeps.log_scales[picks]
    return Field(
        tuple(axis.to(model.stated) for axis in mesh.axes),
        shaped(smooth),
        shaped(past),
        shaped(log_z),
    )
