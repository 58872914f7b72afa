"""Points and weights for averages over a standard normal."""

import functools

import numpy as np
import torch
from torch import Tensor

_NODES_PER_AXIS = {1: 10, 2: 8, 3: 5, 4: 4}


@functools.cache
def normal_rule(d: int) -> tuple[Tensor, Tensor]:
    """Points `(q, d)` and weights `(q,)`, float64.

    Up to d = 4 this is Gauss-Hermite, exact to degree 7 or more. Beyond, it is quasi-random
    points, mirrored and whitened so as to be exact to degree 3.
    """
    if d in _NODES_PER_AXIS:
        nodes, weights = map(torch.tensor, np.polynomial.hermite_e.hermegauss(_NODES_PER_AXIS[d]))
        index = torch.cartesian_prod(*[torch.arange(len(nodes))] * d).view(-1, d)
        return nodes[index], (weights / weights.sum())[index].prod(-1)
    return _scattered(d, max(512, 4 * d))


@functools.cache
def small_rule(d: int) -> tuple[Tensor, Tensor]:
    """As `normal_rule`, with as few points as give a usable average."""
    return normal_rule(d) if d == 1 else _scattered(d, d + 8)


@functools.cache
def dense_rule(d: int) -> tuple[Tensor, Tensor]:
    """As `normal_rule`, with enough points for a function that has kinks or jumps."""
    if d > 1:
        return _scattered(d, max(4096, 4 * d))
    points = torch.linspace(-8, 8, 8000, dtype=torch.float64)
    return points[:, None], (-(points**2) / 2).softmax(0)


def _scattered(d: int, pairs: int) -> tuple[Tensor, Tensor]:
    sobol = torch.quasirandom.SobolEngine(d, scramble=True, seed=0)
    half = torch.special.ndtri(sobol.draw(pairs, dtype=torch.float64).clamp(min=1e-9))
    points = torch.cat([half, -half])
    factor = torch.linalg.cholesky(points.mT @ points / len(points))
    whitened = torch.linalg.solve_triangular(factor.mT, points, upper=True, left=False)
    return whitened, points.new_full((len(points),), 1 / len(points))
