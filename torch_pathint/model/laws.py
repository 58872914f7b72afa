"""Copies of `torch.distributions` objects."""

import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributions, nn
from torch.distributions import Distribution, Transform
from torch.distributions.constraints import Constraint

from torch_pathint.numerics.arrays import snapshot


def converted(value: Any, convert: Callable[[Tensor], Tensor], made: dict[int, Any]) -> Any:
    """A copy of a law with each tensor in it converted. `made` collects the parts, by `id`."""
    if id(value) in made:
        return made[id(value)]
    if isinstance(value, Tensor):
        return made.setdefault(id(value), convert(value))
    if isinstance(value, Distribution | Transform | Constraint | nn.Module):
        made[id(value)] = copy = object.__new__(type(value))
        vars(copy).update({name: converted(v, convert, made) for name, v in vars(value).items()})
        return copy
    if type(value) in (dict, OrderedDict):
        return type(value)((key, converted(v, convert, made)) for key, v in value.items())
    if type(value) in (list, tuple):
        return type(value)(converted(v, convert, made) for v in value)
    if isinstance(value, weakref.ref) and isinstance(value(), Transform):
        return None  # a cached inverse, which belongs to the original
    return value


def tensors(value: Any) -> list[Tensor]:
    """The tensors in a law, or the tensor itself."""
    parts: dict[int, Any] = {}
    converted(value, lambda tensor: tensor, parts)
    return [part for part in parts.values() if isinstance(part, Tensor)]


def moved(law: Distribution, convert: Callable[[Tensor], Tensor]) -> Distribution:
    """A converted copy. As in a module, a `Parameter` is converted in place."""

    def move(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, nn.Parameter):
            return convert(tensor)
        tensor.data = convert(tensor.data)
        return tensor

    return converted(law, move, {})


def frozen(law: Distribution) -> Distribution:
    """A snapshot of the law, whose `log_prob` is -inf or NaN wherever it has no mass.

    torch checks a support by raising, and a transformed or mixed law misstates its own.
    """
    parts: dict[int, Any] = {}
    law = converted(law, snapshot, parts)
    for part in parts.values():
        if isinstance(part, Distribution):
            vars(part).update(_validate_args=False, log_prob=functools.partial(_log_prob, part))
    return law


def support(law: Distribution) -> Constraint | None:
    """The support, if the law states one."""
    try:
        return law.support
    except NotImplementedError:
        return None


def supported(law: Distribution, y: Tensor) -> Tensor:
    """False for the events that the law rules out by itself, without asking the laws in it."""
    axes, checks = y.ndim - len(law.event_shape), [torch.ones_like(y, dtype=torch.bool)]
    composite = isinstance(law, distributions.MixtureSameFamily | distributions.Independent)
    if not composite and (own := support(law)) is not None:
        checks.append(own.check(y))
    if type(law).log_prob is distributions.TransformedDistribution.log_prob:
        pending, y = list(law.transforms), y.detach()  # type: ignore[attr-defined]
        while pending:
            if isinstance(last := pending.pop(), distributions.ComposeTransform):
                pending += last.parts
            else:
                checks.append(last.codomain.check(y))
                y = last.inv(y)
    whole = (check.flatten(axes).all(-1) if check.ndim > axes else check for check in checks)
    return functools.reduce(torch.logical_and, whole)


def _log_prob(law: Distribution, y: Tensor) -> Tensor:
    return torch.where(supported(law, y), type(law).log_prob(law, y), -torch.inf)
