"""Diagnostics of Markov chains, after Vehtari et al. (2021). Draws are `(draws, chains, ...)`."""

import math

import torch
from torch import Tensor


def _split(draws: Tensor) -> Tensor:
    half = len(draws) // 2
    return torch.cat([draws[:half], draws[len(draws) - half :]], 1).double()


def _normal_scores(draws: Tensor) -> Tensor:
    """Ranks among all chains, with ties averaged, mapped onto the normal distribution."""
    rows = draws.flatten(0, 1).movedim(0, -1).contiguous()
    ordered, order = rows.sort()
    ranks = (
        torch.searchsorted(ordered, ordered) + torch.searchsorted(ordered, ordered, right=True) + 1
    ) / 2
    scores = torch.special.ndtri((ranks.double() - 3 / 8) / (rows.shape[-1] + 1 / 4))
    return torch.empty_like(scores).scatter_(-1, order, scores).movedim(-1, 0).reshape(draws.shape)


def _variances(halves: Tensor) -> tuple[Tensor, Tensor]:
    """Within chains, and overall."""
    within = halves.var(0).mean(0)
    return within, within * (1 - 1 / len(halves)) + halves.mean(0).var(0)


def r_hat(draws: Tensor) -> Tensor:
    """The rank-normalised split R-hat: the larger of that for the draws and for their spread."""
    halves = _split(draws)
    ordered = halves.flatten(0, 1).sort(0).values
    median = (ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2
    pairs = (_variances(_normal_scores(values)) for values in (halves, (halves - median).abs()))
    bulk, tail = ((overall / within).sqrt().nan_to_num(1, math.inf) for within, overall in pairs)
    return bulk.maximum(tail)


def effective_size(draws: Tensor) -> Tensor:
    """How many independent draws would give the mean as well. A constant counts in full."""
    halves = _split(draws)
    n, total = len(halves), len(halves) * halves.shape[1]
    power = torch.fft.rfft(halves - halves.mean(0), 2 * n, 0).abs().square().mean(1)
    within, overall = _variances(halves)
    correlation = 1 - (within - torch.fft.irfft(power, 2 * n, 0)[:n] / n) / overall
    correlation[0] = 1
    # Geyer's rule: sum pairs of lags while they are positive, none above an earlier one.
    pairs = correlation[: max(2, (n - 1) // 2 * 2)].unflatten(0, (-1, 2))
    sums = pairs.sum(1).cummin(0).values
    kept = (sums[:-1] > 0).sum(0, keepdim=True)
    tail = pairs[:, 0].gather(0, kept)[0].clamp(min=0)
    time = 2 * sums[:-1].clamp(min=0).sum(0) + tail - 1
    constant = halves.amax((0, 1)) == halves.amin((0, 1))
    return torch.where(constant, total, total / time.clamp(min=1 / math.log10(total)))
