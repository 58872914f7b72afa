"""The choice of kernels, where the user left it open."""

import torch
from torch import Tensor

from torch_pathint.mcmc.action import Action
from torch_pathint.mcmc.cluster import Cluster
from torch_pathint.mcmc.hmc import HMC
from torch_pathint.mcmc.kernel import Kernel
from torch_pathint.mcmc.lattice import Lattice
from torch_pathint.mcmc.metropolis import Unigrid
from torch_pathint.mcmc.redraw import Redraw

_WEAK = 1.6  # the spread of the log-weights, up to which they count as weak
_WIDE = 8  # coordinates, from which a loop over time is no longer mostly overhead
_DENSE = 12  # coordinates, up to which the Gaussian mass is affordable


def default_kernels(action: Action, x: Tensor, spread: float) -> tuple[Kernel, ...]:
    """For plain draws `x`, whose log-weights have that `spread`."""
    model = action.model
    if spread <= _WEAK and (model.dim >= _WIDE or not action.has_density):
        return (Redraw(),)
    if not action.has_density:
        return HMC("noise"), Redraw()
    blind = any(term.traits.opaque or term.rough for term in action.plain.terms)
    dense = model.dim <= _DENSE and not (action.bridged or blind or Lattice.of(action))
    kernels: list[Kernel] = [HMC("gaussian" if dense else "fourier")]
    if blind:
        kernels.append(Unigrid())
    if _has_mirror_wells(action, x):
        kernels.append(Cluster(adaptive=True))
    return tuple(kernels)


def _has_mirror_wells(action: Action, x: Tensor) -> bool:
    """Whether the drift is odd, and the problem is not linear."""
    drift, times = action.model.drift, action.clock[:, 0]
    if action.model.linear:
        return False
    return drift is None or torch.allclose(
        drift.along(times, -x), -drift.along(times, x), atol=1e-5
    )
