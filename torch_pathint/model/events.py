"""Events, which make Z a probability."""

from collections.abc import Callable

from torch import Tensor, nn


class Event(nn.Module):
    """The set of states with `g(x) >= 0`, for a function `g` from `(..., d)` to `(...)`."""

    def __init__(self, g: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        if not callable(g):
            raise TypeError("An event needs a function `g`, such as `lambda x: x[..., 0] - 7`")
        self.g = g


class EndIn(Event):
    """Keep only the paths with `g(x(tf)) >= 0`.

    >>> from torch_pathint import Problem, solve
    >>> tail = Problem(None, 1.0, [0.0], (0, 1), event=EndIn(lambda x: x[..., 0] - 5))
    >>> f"{solve(tail).log_z.exp():.1e}"
    '2.9e-07'
    """


class Reach(Event):
    """Keep only the paths with `g(x(t)) >= 0` at some time, between steps included.

    `g` should be a smooth measure of how far the set is, such as `x[..., 0] - 7`.
    """
