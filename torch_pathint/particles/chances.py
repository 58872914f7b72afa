"""The chance of an event from any state, with the model linearised about paths that meet it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_pathint.chain import Chain
from torch_pathint.gaussian.surrogate import Surrogate
from torch_pathint.numerics.derivatives import linearise
from torch_pathint.numerics.matrices import dot, mv

_HOPELESS = -1e4  # standard deviations: the lead of a time that has passed
_LAGS = 12


class Chances(NamedTuple):
    """The chance is a sum of L terms exp(log_share) Phi(aim.y + lead), in y = x - the path.

    Each term is one later time, at which g is Gaussian. Fields are `(nodes, L, R, *batch, ...)`.
    """

    aim: Tensor
    lead: Tensor
    log_share: Tensor


def chances(chain: Chain, found: Surrogate, targets: Tensor) -> tuple[Chances, Chances]:
    """Given the state at each node, and given the mean of the step into it."""
    model, mean, step = chain.model, found.mean, found.chain.smoothed
    event, t0 = model.event, chain.times[0, 0]
    assert event is not None
    target = chain.grid.nodes(targets).to(mean.device).view(-1, *[1] * len(model.batch))
    g, normal = linearise(lambda x: event(t0, x)[..., None], mean)

    aim, lead = 0 * mean[0], 0 * mean[0, ..., 0]
    variance, rows = lead, []
    for k in range(chain.grid.steps, -1, -1):
        aim = torch.where((target == k)[..., None], normal[k, ..., 0, :], aim)
        lead = torch.where(target == k, g[k, ..., 0], lead)
        wider = variance + dot(aim, mv(step.noise[k], aim))
        rows.append((aim, lead, variance, wider))
        aim, lead, variance = mv(step.transition[k].mT, aim), lead + dot(aim, step.offset[k]), wider
    aims, leads, *variances = (torch.stack(field) for field in zip(*rows[::-1], strict=True))

    # A curved set is not its tangent plane, so the chance must never become a sharp step.
    blur = 0 if event.traits.degree <= 1 else 0.01 * variances[0][0]

    def standardised(variance: Tensor) -> Chances:
        scale = torch.where(variance > 0, (variance + blur).rsqrt(), 0)
        lead = torch.where(variance > 0, leads * scale, _HOPELESS)
        at_target = Chances((aims * scale[..., None])[:, None], lead[:, None], 0 * lead[:, None])
        if model.reach is None:
            return at_target
        # Held from the set by the drift, a path gets a fresh try at this rate.
        index = target[None, ..., None].expand_as(mean[:1])
        speed = 0 if model.drift is None else model.drift(t0, mean.gather(0, index))[0]
        inward = -dot(normal[..., 0, :].gather(0, index)[0], speed + 0 * mean[0])
        rate = (inward.clamp(min=0) * -lead[1] * scale[1]).clamp(min=0)
        times = chain.grid.times.to(mean.device)
        found = _at_any_time(times, mean, at_target, target, rate)
        return found if model.drift is None else _with_floor(times, found)

    return standardised(variances[0]), standardised(variances[1])


def _at_any_time(
    times: Tensor, path: Tensor, own: Chances, target: Tensor, rate: Tensor
) -> Chances:
    """Add terms for arrival after lags from one step to the span, as if the model were timeless."""
    powers = torch.linspace(0, 1, _LAGS, device=path.device).view(-1, *[1] * target.ndim)
    nodes = (target - (target**powers).round().long()).expand(-1, *path.shape[1:-1])
    lags = times[target] - times[nodes]
    aim = own.aim[:, 0].gather(0, nodes[..., None].expand(-1, *path.shape[1:]))
    centre = path.gather(0, nodes[..., None].expand_as(aim))
    lead = own.lead[:, 0].gather(0, nodes) + dot(aim, path[:, None] - centre)

    left = (times[-1] - times).view(-1, *[1] * lags.ndim)
    until = torch.minimum(torch.cat([lags[1:], lags[-1:]]), left)
    share = torch.where(lags <= left, 1 / _LAGS + rate * (until - lags), 0)
    by_reflection = own.log_share + math.log(2)
    extra = aim.expand(len(path), *aim.shape), lead, share.log()
    pairs = zip(own._replace(log_share=by_reflection), extra, strict=True)
    return Chances(*(torch.cat(pair, 1) for pair in pairs))


def _with_floor(times: Tensor, odds: Chances) -> Chances:
    """Add a term for falling back to the start and trying again, which a drift makes possible.

    Without it, every particle is driven along one path, and those that wait are never seen.
    """
    at_start = (odds.log_share[:1] + torch.special.log_ndtr(odds.lead[:1])).logsumexp(1, True)
    left = ((times[-1] - times) / (times[-1] - times[0])).view(-1, *[1] * (at_start.ndim - 1))
    log_share = (at_start + (2 * left).log()).clamp(max=math.log(0.1))
    floor = Chances(0 * odds.aim[:, :1], torch.full_like(log_share, 10), log_share)
    return Chances(*(torch.cat(pair, 1) for pair in zip(odds, floor, strict=True)))
