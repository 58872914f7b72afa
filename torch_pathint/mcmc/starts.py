"""Dispersed first paths: draws from the unweighted process, made to satisfy any constraint."""

import torch
from torch import Tensor

from torch_pathint.diagnosis import explain
from torch_pathint.errors import ExtinctionError
from torch_pathint.mcmc import noise
from torch_pathint.mcmc.action import Action
from torch_pathint.mcmc.kernel import State, pick
from torch_pathint.numerics.derivatives import gradients

_DRAWS = 100
_PUSHES = 300


def dispersed(action: Action, n: int, stream: torch.Generator) -> tuple[State, float]:
    """n paths of finite action; and the spread of the log-weights of plain draws."""
    q, valid, spread = noise.blank(action, n), None, torch.inf
    for _ in range(_DRAWS):
        fresh = torch.empty_like(q).normal_(generator=stream)
        q = fresh if valid is None else pick(valid, q, fresh)
        q = q if action.model.event is None else _pushed(action, q)
        x = noise.path_of(action, q)
        calm = (x.abs() < 1e6 * (1 + x[0].abs().max())).all(-1).all(0)
        if x.isnan().any() and valid is None and not x.isinf().any():
            _explain(action, q, x)
        x = _pinned(action, x)
        cost = noise.weight_cost(action, q, x)
        tame = pick(calm, x, x[:1])
        action.check(tame, tame, cost)
        if valid is None and action.model.event is None and not action.bridged:
            spread = float(cost.std(0).nan_to_num(torch.inf).max())
        if (valid := calm & (cost + action.event_cost(x)).isfinite()).all():
            return State(x, None if action.bridged else q), spread
        if not calm.any():
            _explain(action, q, x)
    raise ExtinctionError(
        f"In {_DRAWS} draws, some chains found no path with a weight above zero. Check the "
        "observations, the walls and the event, soften them, or use `Particles()`"
    )


def _explain(action: Action, q: Tensor, x: Tensor) -> None:
    explain(action.chain, action.chain.times, x[0], lambda k, _: noise.steps_of(action, q)[k])


def _pushed(action: Action, q: Tensor) -> Tensor:
    """Move the noise up the gradient of the event's g until the path meets the event."""
    event, everywhere = action.model.event, action.model.reach is not None
    assert event is not None
    for _ in range(_PUSHES):
        with torch.enable_grad():
            q = q.detach().requires_grad_()
            x = noise.path_of(action, q)
            g = event(action.clock[0, 0], x[1:] if everywhere else x[-1:]).amax(0)
            (slope,) = gradients(g, [q], False)
        size = slope.norm(dim=-1)[0]
        if not (short := (g < 0) & (size > 0) & size.isfinite()).any():
            break
        q = pick(short, q + slope * ((0.1 - g / size).clamp(max=1) / size)[..., None], q)
    return q.detach()


def _pinned(action: Action, x: Tensor) -> Tensor:
    """Bend the paths through any exact observations."""
    before = 0
    for node in (action.free == 0).flatten(1).any(1).nonzero()[:, 0].tolist():
        ramp = (torch.arange(len(x), device=x.device) - before) / max(1, node - before)
        miss = (action.fixed[node] - x[node]) * (1 - action.free[node])
        x, before = x + ramp.clamp(0, 1).to(x).view_as(action.dt) * miss, node
    return torch.where(action.free > 0, x, action.fixed)
