"""Batches of small matrices `(..., d, d)` and vectors `(..., d)`.

Elementwise formulas are many times faster than `torch.linalg` for d = 1 and, compiled, for d = 2.
Nothing here raises on a singular matrix: one bad batch member must not stop the others.
"""

import torch
from torch import Tensor

_JITTER = 1e-11


def eye(like: Tensor) -> Tensor:
    """The identity on the last axis of `like`."""
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)


def _by_hand(a: Tensor) -> bool:
    return a.shape[-1] == 2 and torch.compiler.is_compiling()


def total(x: Tensor) -> Tensor:
    """The sum over the last axis."""
    return x.squeeze(-1) if x.shape[-1] == 1 else x.sum(-1)


def dot(a: Tensor, b: Tensor) -> Tensor:
    return total(a * b)


def mm(a: Tensor, b: Tensor) -> Tensor:
    if a.shape[-1] == 1:
        return a * b
    if _by_hand(a):
        return torch.addcmul(a[..., :1] * b[..., :1, :], a[..., 1:], b[..., 1:, :])
    return a @ b


def mv(a: Tensor, v: Tensor) -> Tensor:
    if a.shape[-1] == 1:
        return a.squeeze(-1) * v
    if a.shape[:-2].numel() == 1 and a.ndim <= v.ndim + 1:
        return v @ a.view(a.shape[-2:]).mT
    if a.shape[-1] > 2 and a.shape[:-2] != v.shape[:-1]:  # matmul would copy `a` to broadcast it
        return torch.einsum("...ij,...j->...i", a, v)
    return mm(a, v.unsqueeze(-1)).squeeze(-1)


def sandwich(a: Tensor, b: Tensor) -> Tensor:
    """`a b a^T`."""
    return mm(mm(a, b), a.mT)


def symmetric(a: Tensor) -> Tensor:
    return a if a.shape[-1] == 1 else (a + a.mT).mul_(0.5)


def diagonal(a: Tensor) -> Tensor:
    return a.squeeze(-1) if a.shape[-1] == 1 else a.diagonal(dim1=-2, dim2=-1)


def plus_identity(a: Tensor) -> Tensor:
    return a + (1 if a.shape[-1] == 1 else eye(a))


def inverse(a: Tensor) -> Tensor:
    if a.shape[-1] == 1:
        return a.reciprocal()
    if _by_hand(a):
        p, q, r, s = a.flatten(-2).unbind(-1)
        return (torch.stack([s, -q, -r, p], -1) / (p * s - q * r)[..., None]).unflatten(-1, (2, 2))
    return torch.linalg.inv_ex(a).inverse


def log_det(a: Tensor) -> Tensor:
    """NaN where the determinant is negative."""
    if a.shape[-1] == 1:
        return a[..., 0, 0].log()
    if _by_hand(a):
        return (a[..., 0, 0] * a[..., 1, 1] - a[..., 0, 1] * a[..., 1, 0]).log()
    return torch.logdet(a)


def whitener(cov: Tensor) -> Tensor:
    """The lower triangular `W` with `W cov W^T = I`; not finite unless `cov` is definite."""
    if cov.shape[-1] == 1:
        return cov.rsqrt()
    factor, failed = torch.linalg.cholesky_ex(cov)
    unit = torch.where(failed[..., None, None] == 0, eye(cov), torch.nan)
    return torch.linalg.solve_triangular(factor, unit, upper=False)


def scales(a: Tensor) -> Tensor:
    """The roots of the diagonal, which bound the entries and their rounding. No gradient."""
    return diagonal(a.detach()).abs().sqrt()


def _correlation(cov: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Free of units, so that one jitter suits coordinates of any scale."""
    variance = diagonal(cov).abs()
    varies = variance > 0
    scale = torch.where(varies, variance, 1).sqrt()
    return cov / (scale[..., :, None] * scale[..., None, :]), scale, varies


def root(cov: Tensor, jitter: float = _JITTER) -> Tensor:
    """A differentiable `L` with `L L^T = cov`, for covariances that may be singular."""
    correlation, scale, varies = _correlation(cov)
    if cov.shape[-1] == 1:
        return (scale * varies)[..., None]
    factor, failed = torch.linalg.cholesky_ex(correlation + jitter * eye(cov))
    if failed.any():  # rounding has left an eigenvalue below zero
        correlation = correlation.nan_to_num(0, 0, 0)
        lowest = torch.linalg.eigvalsh(correlation.detach())[..., :1, None].clamp(max=0)
        factor = torch.linalg.cholesky_ex(correlation + (_JITTER - 2 * lowest) * eye(cov)).L
    return (scale * varies)[..., None] * factor


def side_by_side(*blocks: Tensor) -> Tensor:
    """The columns of all, with the leading axes broadcast."""
    shape = torch.broadcast_shapes(*(block.shape[:-1] for block in blocks))
    return torch.cat([block.expand(*shape, -1) for block in blocks], -1)


def squared_up(wide: Tensor) -> Tensor:
    """A square root of `wide wide^T`, which is never formed. Right to the first derivative."""
    return wide @ torch.linalg.qr(wide.detach().mT).Q


def symmetric_root(a: Tensor) -> Tensor:
    """Of a positive definite matrix. Its first derivative holds where eigenvalues coincide too."""
    values, vectors = torch.linalg.eigh(a.detach())
    roots = values.sqrt()[..., None]
    found = torch.diag_embed(roots[..., 0])
    if a.requires_grad:
        found = found + sandwich(vectors.mT, a - a.detach()) / (roots + roots.mT)
    return sandwich(vectors, found)


def semidefinite(a: Tensor) -> Tensor:
    """Whether each symmetric matrix is free of negative eigenvalues, up to rounding."""
    if a.shape[-1] == 1:
        return a[..., 0, 0] >= 0
    return torch.linalg.cholesky_ex(_correlation(a)[0] + 1e-6 * eye(a)).info == 0


def negative_part(a: Tensor) -> Tensor:
    """The least positive semidefinite matrix whose addition makes a symmetric `a` so too."""
    if a.shape[-1] == 1:
        return (-a).clamp(min=0)
    values, vectors = torch.linalg.eigh(a.detach().nan_to_num(0, 0, 0))
    negative = (vectors * (values < 0).unsqueeze(-2)) @ vectors.mT
    return -sandwich(negative, a)


def range_inverse(cov: Tensor) -> Tensor:
    """An inverse of a covariance that is valid on its range."""
    correlation, scale, varies = _correlation(cov)
    inverted = (
        varies[..., None].to(cov.dtype)
        if cov.shape[-1] == 1
        else torch.linalg.pinv(correlation, rtol=1e-10, hermitian=True)
    )
    return inverted / (scale[..., :, None] * scale[..., None, :])
