"""Moments and draws of a path law, computed when first read."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from torch_pathint.model.model import Model
from torch_pathint.numerics.derivatives import autograd_available
from torch_pathint.numerics.matrices import diagonal
from torch_pathint.numerics.noise import generator, resolve_seed


class Marginals(ABC):
    """Moments at the output times, each computed when first read.

    Subclasses give them with one last axis; the shape of a recorded value is restored here.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self._tail = (model.dim,) if model.record is None else model.record.tail
        self._grad, self._limits = torch.is_grad_enabled(), model.limits

    @abstractmethod
    def _mean(self) -> Tensor: ...

    @abstractmethod
    def _cov(self) -> Tensor: ...

    def _variance(self) -> Tensor:
        return diagonal(self._cov())

    def shaped(self, value: Tensor, axes: int = 1) -> Tensor:
        value = value.reshape(value.shape[:-axes] + self._tail * axes)
        record = self.model.record and self.model.record.function
        return self.model.guard(value.to(self.model.stated), self._limits, record)

    @contextlib.contextmanager
    def as_at_the_call(self) -> Iterator[None]:
        """The model and the grad mode that `solve` met."""
        with autograd_available(), torch.set_grad_enabled(self._grad):
            self.model.recall()
            yield

    @cached_property
    def mean(self) -> Tensor:
        """`(K, *batch, d)`."""
        with self.as_at_the_call():
            return self.shaped(self._mean())

    @cached_property
    def std(self) -> Tensor:
        """`(K, *batch, d)`."""
        with self.as_at_the_call():
            variance = self._variance()
            varies = variance > 0  # the root's gradient at zero would be infinite
            return self.shaped(torch.where(varies, variance, 1).sqrt() * varies)

    @cached_property
    def cov(self) -> Tensor:
        """`(K, *batch, d, d)`."""
        with self.as_at_the_call():
            return self.shaped(self._cov(), 2)


class Paths(Marginals):
    """Marginals of a law from which whole paths can be drawn."""

    @abstractmethod
    def _sample(self, n: int, generator: torch.Generator) -> Tensor: ...

    @staticmethod
    def _drawn_from(pool: Tensor, n: int, generator: torch.Generator) -> Tensor:
        """n of the paths `(K, size, ...)`, none twice before all have been drawn."""
        order = torch.randperm(pool.shape[1], generator=generator, device=pool.device)
        return pool[:, order.repeat(-(-n // len(order)))[:n]]

    def chains(self, n: int, seed: int | None) -> Tensor:
        """Draws as `(chain, draw, K, *batch, d)`."""
        return self.sample(n, seed).transpose(0, 1)[None]

    def sample(self, n: int, seed: int | None) -> Tensor:
        stream = generator(resolve_seed(seed), self.model.device)
        with self.as_at_the_call():
            return self.shaped(self._sample(n, stream))
