"""A linear-Gaussian stand-in for a model, fitted over a Gaussian about a path."""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_pathint.gaussian.action import Action
from torch_pathint.gaussian.linearisation import Linearisation
from torch_pathint.model.model import Model
from torch_pathint.numerics import links
from torch_pathint.numerics.derivatives import taylor
from torch_pathint.numerics.linear_chain import LinearChain
from torch_pathint.numerics.links import Weight
from torch_pathint.numerics.matrices import mv, negative_part, root
from torch_pathint.numerics.quadrature import small_rule
from torch_pathint.numerics.timegrid import TimeGrid

Expand = Callable[[Tensor], tuple[Tensor, ...]]


class Surrogate(Linearisation):
    """Statistical linearisation: each value and derivative is its average over N(mean, cov).

    Unlike an expansion at the mode, this feels the drift and the costs where paths really go. All
    costs are made convex, and what is not finite, such as a wall, is left out. `mean` is
    `(nodes, R, *batch, d)`; without `cov` the expansion is at the mean itself.
    """

    def __init__(
        self, model: Model, grid: TimeGrid, euler: bool, mean: Tensor, cov: Tensor | None
    ) -> None:
        super().__init__(model, grid, euler)
        self.mean, self.cov, self.check = mean, cov, False
        moves, log_scale = self.moves(mean)
        action = Action(model, grid, euler)
        _, gradient, hessian = self.average(lambda x: (x, *taylor(action.node_costs, x)[1:]), mean)
        self.node_weight = Weight(-gradient, hessian + negative_part(hessian))
        self.node_level = -action.costs_by_node(mean).nan_to_num(0, 0, 0)
        weighed, gains = links.weigh(moves, self.node_weight)
        self.chain = LinearChain(weighed)
        gains = gains + log_scale + self.node_level + links.log_tilt(weighed, self.chain.future)
        self.levels = gains.sum(0) - gains.cumsum(0)  # the constants of `chain.future`

    def average(self, expand: Expand, x: Tensor) -> tuple[Tensor, ...]:
        if self.cov is None:
            return tuple(value.nan_to_num(0, 0, 0) for value in expand(x))
        z, weights = (value.to(x) for value in small_rule(x.shape[-1]))
        spread = root(self.cov[: len(x)])[:, None]
        points = x[:, None] + mv(spread, z.view(len(z), *[1] * (x.ndim - 2), -1))
        found = (
            value.nan_to_num(0, 0, 0).unflatten(1, points.shape[1:3])
            for value in expand(points.flatten(1, 2))
        )
        return tuple(torch.tensordot(weights, value, ([0], [1])) for value in found)
