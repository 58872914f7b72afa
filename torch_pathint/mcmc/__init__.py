"""Markov chain Monte Carlo on whole paths: the kernels of `PathMCMC`."""

from torch_pathint.mcmc.cluster import Cluster
from torch_pathint.mcmc.hmc import HMC
from torch_pathint.mcmc.metropolis import Metropolis, Unigrid
from torch_pathint.mcmc.multigrid import Multigrid
from torch_pathint.mcmc.redraw import Redraw

__all__ = ["HMC", "Cluster", "Metropolis", "Multigrid", "Redraw", "Unigrid"]
