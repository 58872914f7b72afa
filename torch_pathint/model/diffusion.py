"""The noise amplitude sigma, in any of its shapes."""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_pathint.model.adapters import name_of
from torch_pathint.model.probe import Probe
from torch_pathint.model.term import Term
from torch_pathint.numerics.arrays import snapshot
from torch_pathint.numerics.matrices import mm, mv
from torch_pathint.program.traits import Traits


class Diffusion:
    """sigma as a diagonal `(..., d)` or a matrix `(..., d, m)`, times a constant `scale`.

    The methods that take an `amplitude` expect a value that this object returned.
    """

    def __init__(self, given: Tensor | Callable[..., Tensor], probe: Probe, scale: float) -> None:
        d = probe.x.shape[-1]
        self.scale = scale
        self.term: Term | None = None
        if isinstance(given, Tensor):
            if given.shape[-2:][:1] not in ((), (d,)) and given.shape != (1,):
                raise ValueError(
                    f"`diffusion` has shape {tuple(given.shape)}, but must be a number, a "
                    f"diagonal ({d},) or a matrix (*batch, {d}, m), since `start` has d = {d}"
                )
            self.diagonal = given.ndim < 2
            self.constant = given.to(probe.x.device)
            self.sources = d if self.diagonal else given.shape[-1]
            tensors = frozenset([self.constant] if given.requires_grad else [])
            self.traits = Traits(tensors=tensors, smooth=tensors)
        else:
            self.term = Term(name_of(given, "diffusion"), given, probe, [(d,), (d, None)])
            self.diagonal = len(self.term.tail) == 1
            self.sources = self.term.tail[-1]
            self.traits = self.term.traits

    def remember(self) -> None:
        """Keep a constant as it is now."""
        if self.term is None:
            self.constant = snapshot(self.constant)

    def _scaled(self, value: Tensor) -> Tensor:
        return value if self.scale == 1 else value * self.scale

    def __call__(self, t: Tensor, x: Tensor) -> Tensor:
        if self.term is not None:
            return self._scaled(self.term(t, x))
        value = self._scaled(self.constant.to(x))
        return value.expand(x.shape[-1]) if self.diagonal else value

    def along(self, t: Tensor, x: Tensor) -> Tensor:
        """As `Term.along`, except that a constant has no leading axes."""
        return self(t, x) if self.term is None else self._scaled(self.term.along(t, x))

    def times(self, amplitude: Tensor, xi: Tensor) -> Tensor:
        """sigma xi."""
        if self.diagonal:
            return amplitude * xi
        return mv(amplitude, xi)

    def transposed(self, amplitude: Tensor, p: Tensor) -> Tensor:
        """sigma^T p."""
        return amplitude * p if self.diagonal else mv(amplitude.mT, p)

    def undo(self, amplitude: Tensor) -> Tensor:
        """The pseudo-inverse of sigma, as an amplitude for `times`."""
        if self.diagonal:
            return torch.where(amplitude == 0, 0, 1 / amplitude)
        return torch.linalg.pinv(amplitude)

    def matrix(self, amplitude: Tensor) -> Tensor:
        """sigma as `(..., d, m)`."""
        return torch.diag_embed(amplitude) if self.diagonal else amplitude

    def covariance(self, amplitude: Tensor) -> Tensor:
        """nu = sigma sigma^T."""
        return (
            torch.diag_embed(amplitude.square()) if self.diagonal else mm(amplitude, amplitude.mT)
        )
