"""A cached property that `torch.compile` can trace, which the lock in `functools`' one prevents."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class lazy(Generic[Value]):
    """Decorates a method whose result is computed when first read, and then kept."""

    def __init__(self, method: Callable[[Any], Value]) -> None:
        self.method, self.name, self.__doc__ = method, method.__name__, method.__doc__

    def __get__(self, instance: Any, owner: Any = None) -> Value:
        if instance is None:
            return self  # type: ignore[return-value]
        value = self.method(instance)
        setattr(instance, self.name, value)
        return value
