"""The rounding error of a result, measured by finding it again from inputs rounded otherwise."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_pathint.numerics.noise import generator, standard_normal

_TRIALS = 2
ROUNDING = 4 * torch.finfo(torch.float64).eps  # of a number that has been rounded a few times


def _shaken(inputs: Any, stream: torch.Generator) -> Any:
    if isinstance(inputs, Tensor):
        return inputs * (1 + ROUNDING * standard_normal(inputs.shape, inputs, stream))
    fields = [_shaken(field, stream) for field in inputs]
    return fields if isinstance(inputs, list) else type(inputs)(*fields)


@torch.no_grad()
def rounding_error(value: Tensor, compute: Callable[..., Tensor], *inputs: Any) -> Tensor:
    """Of `value = compute(*inputs)`, for tensors in lists and named tuples. It is never NaN."""
    stream = generator(0, value.device)
    trials = torch.stack([compute(*_shaken(list(inputs), stream)) for _ in range(_TRIALS)])
    return (trials - value).abs().nan_to_num(torch.inf, torch.inf).amax(0)
