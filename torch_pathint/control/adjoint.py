"""The control that the costate along a path asks for."""

import torch
from torch import Tensor

from torch_pathint.control.loop import ClosedLoop, Paths
from torch_pathint.numerics.derivatives import gradients

_MEMORY = 3  # steps: how far ahead a path's own costate counts before the policy's does
_OUTLIER = 2


@torch.no_grad()
def adjoint_controls(loop: ClosedLoop, paths: Paths) -> Tensor:
    """At each node but the last, -R^-1 B^T p for the lean adjoint p, which estimates grad J.

    Two changes cut its variance and keep its fixed point. It fades into the costate that the policy
    implies, as in TD(lambda). And each step is mirrored in its noise, with the policy standing in
    for the future of the mirror image, which cancels the part of p that the noise drives.
    """
    chain, model, units, diffusion = loop.chain, loop.model, loop.units, loop.model.diffusion
    shifts = units.to_noise(paths.u) * loop.root_dt
    fading = (-loop.grid.lengths / (_MEMORY * chain.dt)).exp().tolist()
    p, pushes = torch.zeros_like(paths.x[-1]), []
    for k in reversed(range(loop.grid.steps)):
        times, last = chain.times[k], k + 1 == loop.grid.steps
        with torch.enable_grad():
            x = paths.x[k].detach().requires_grad_()
            z = torch.stack([paths.z[k], -paths.z[k]])
            ends, cost = chain.step(times, x.expand(2, *x.shape), shifts[k] + z)
            cost = ends.new_zeros(ends.shape[:-1]) if cost is None else cost
            if last and model.terminal is not None:
                cost = cost + model.terminal(times[1], ends)
        pull = torch.zeros_like(ends)
        if not last:
            amplitude = diffusion(times[0], ends)
            undo = diffusion.undo(amplitude)
            implied = -diffusion.transposed(
                undo, units.to_noise(loop.controls(ends[None], slice(k + 1, k + 2))[0])
            )
            own = diffusion.transposed(undo, diffusion.transposed(amplitude, p.expand_as(ends)))
            p = p + (1 - fading[k]) * (implied[0] - own[0])
            pull = torch.stack([p - implied[0] / 2, implied[1] / 2])
        with torch.enable_grad():
            (p,) = gradients((ends * pull).sum(-1) + cost / 2, [x], False)
        push = -diffusion.transposed(diffusion(times[0], x), p)
        share = _tamed(push, units.to_noise(paths.u[k]))
        p = p * share
        pushes.append(push * share)
    return units.to_control(torch.stack(pushes[::-1]))


def _tamed(wanted: Tensor, held: Tensor) -> Tensor:
    """A factor that cuts back the costates, far beyond the others, of paths on a watershed."""
    size, held = wanted.norm(dim=-1, keepdim=True), held.norm(dim=-1, keepdim=True)
    return (
        (_OUTLIER * (size.median(0).values + held.mean(0) + held) / size).nan_to_num(1).clamp(max=1)
    )
