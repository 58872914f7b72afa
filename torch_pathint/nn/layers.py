"""Parts that drifts and potentials share."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_pathint.numerics.arrays import as_finite, attach, count


@torch.inference_mode(False)
def coefficient(module: nn.Module, name: str, value: Any) -> None:
    """Store numbers as a new parameter, and a tensor that already has a gradient as it is."""
    tensor = as_finite(name, value)
    attach(module, name, tensor if tensor.requires_grad else nn.Parameter(tensor.clone()))


def exact_time(t: Any) -> Tensor:
    """The time in float64: where it is, or else on the CPU, whatever the default device."""
    return torch.as_tensor(t, dtype=torch.float64, device=getattr(t, "device", "cpu"))


class MLP(nn.Module):
    """A smooth network of `x` and, if `t_span` is given, of time scaled to run from -1 to 1."""

    @torch.inference_mode(False)
    def __init__(
        self, dim: int, outputs: int, hidden: Sequence[int], t_span: tuple[float, float] | None
    ) -> None:
        super().__init__()
        if not isinstance(hidden, Sequence):
            raise TypeError(
                f"`hidden` must list the layers' widths, such as (64, 64), not {hidden!r}"
            )
        self.t_span = t_span
        widths = [count("dim", dim) + (t_span is not None), *hidden, outputs]
        self.layers = nn.ModuleList(itertools.starmap(nn.Linear, itertools.pairwise(widths)))

    def forward(self, t: Tensor | float | None, x: Tensor) -> Tensor:
        if self.t_span is not None:
            t0, tf = self.t_span
            # Shifted before it is cast, so that a float32 model can live at large times.
            phase = 2 * (exact_time(tf if t is None else t) - t0) / (tf - t0)
            x = torch.cat([x, (phase - 1).to(x).expand(*x.shape[:-1], 1)], -1)
        layer: Any
        for depth, layer in enumerate(self.layers):
            x = x if depth == 0 else nn.functional.silu(x)
            x = nn.functional.linear(x, layer.weight.to(x.dtype), layer.bias.to(x.dtype))
        return x
