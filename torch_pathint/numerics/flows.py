"""The links of linear equations in continuous time."""

import itertools
import math

import torch
from torch import Tensor

from torch_pathint.numerics.links import Link, Scaled, Weight, chained, join, unweighted
from torch_pathint.numerics.matrices import diagonal, inverse, log_det, mm, plus_identity, symmetric


def hamiltonian_matrix(jacobian: Tensor, noise: Tensor, curvature: Tensor) -> Tensor:
    """The generator of dx/dt = jacobian x + noise p, dp/dt = curvature x - jacobian^T p."""
    top = torch.cat([jacobian, noise.expand_as(jacobian)], -1)
    return torch.cat([top, torch.cat([curvature, -jacobian.mT], -1)], -2)


def from_flow(flow: Tensor, divergence: Tensor) -> Scaled:
    """The link, and its log constant, of the linear Hamiltonian flow `(x, p) -> flow (x, p)`.

    `divergence` is the integral of the trace of the drift's Jacobian. By Liouville's formula the
    constant equals -integral tr(nu S) / 2 dt.
    """
    d = flow.shape[-1] // 2
    back = inverse(flow[..., d:, d:])
    zero = torch.zeros_like(back[..., 0])
    noise, curvature = mm(flow[..., :d, d:], back), mm(back, flow[..., d:, :d])
    link = Link(back.mT, zero, symmetric(noise), zero, symmetric(curvature))
    return link, (log_det(back) - divergence) / 2


def rate(jacobian: Tensor, noise: Tensor, curvature: Tensor) -> Tensor:
    """About the largest eigenvalue of `hamiltonian_matrix`, in a form that units do not change."""
    square = (jacobian * jacobian.mT + noise * curvature).abs()
    return square.sum(-1).amax(-1).sqrt()


def _largest(bound: Tensor) -> float:
    return float(bound.detach().nan_to_num(0, 0).max())


def free(drift: Tensor, jacobian: Tensor, noise: Tensor) -> Link:
    """`exact` without killing, which is several times cheaper: a power series, doubled up."""
    size = 2 * _largest(jacobian.abs().sum(-1))
    doublings = math.ceil(math.log2(max(1.0, size)))
    share = 0.5**doublings
    order = next(k for k in itertools.count(7) if (size * share) ** k < 1e-16 * math.factorial(k))
    a, d = jacobian * share, drift.shape[-1]
    rates = torch.cat([a, drift[..., None] * share, noise * share], -1)
    sums = rates
    for k in range(order, 1, -1):  # Horner's rule; the noise's equation is a Q + Q a^T + noise
        moves, spreads = mm(a, sums).split([d + 1, d], -1)
        sums = torch.add(rates, torch.cat([moves, spreads + spreads.mT], -1), alpha=1 / k)
    link = unweighted(plus_identity(sums[..., :d]), sums[..., d], sums[..., d + 1 :])
    for _ in range(doublings):
        link = chained(link, link)
    return link


def exact(drift: Tensor, jacobian: Tensor, noise: Tensor, killing: Weight) -> Scaled:
    """The link, and its log constant, of a linear SDE with quadratic killing over unit time.

    The drift is `drift + jacobian x`, and the log-weight grows at the rate `killing`. A matrix
    exponential over a short time is doubled up, which stays accurate for stiff equations.
    """
    d = drift.shape[-1]
    bound = rate(jacobian, noise, killing.curvature.detach()) + diagonal(jacobian).abs().amax(-1)
    doublings = math.ceil(math.log2(max(1.0, _largest(bound))))

    def bordered(matrix: Tensor, column: Tensor, row: Tensor) -> Tensor:
        """Act on (x, 1), which makes the affine terms linear."""
        top = torch.cat([matrix.expand_as(jacobian), column[..., None]], -1)
        return torch.cat([top, torch.nn.functional.pad(row, (0, 1))[..., None, :]], -2)

    zero = torch.zeros_like(drift)
    generator = hamiltonian_matrix(
        bordered(jacobian, drift, zero),
        bordered(noise, zero, zero),
        bordered(killing.curvature, -killing.slope, -killing.slope),
    )
    flow = torch.linalg.matrix_exp(generator / 2**doublings)
    wide, log_scale = from_flow(flow, diagonal(jacobian).sum(-1) / 2**doublings)
    link = Link(
        wide.transition[..., :d, :d],
        wide.transition[..., :d, d],
        wide.noise[..., :d, :d],
        -wide.curvature[..., :d, d],
        wide.curvature[..., :d, :d],
    )
    scaled = link, log_scale - wide.curvature[..., d, d] / 2
    for _ in range(doublings):
        scaled = join(scaled, scaled)
    return scaled
