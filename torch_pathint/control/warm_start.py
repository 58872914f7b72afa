"""A first policy, copied from the Gaussian approximation."""

import contextlib

import torch
from torch import Tensor

from torch_pathint.control.adjoint import adjoint_controls
from torch_pathint.control.loop import ClosedLoop, Paths
from torch_pathint.control.task import Policy
from torch_pathint.errors import ConvergenceError, NonFiniteError, UnsupportedProblemError
from torch_pathint.gaussian.method import Gaussian
from torch_pathint.numerics.scan import rows
from torch_pathint.particles.pilot import given_plan
from torch_pathint.posterior import Settings

_MAX_NUMBERS = 2**21  # steps x batch x d^2
_STARTS = 8
_SLACK = 0.05  # a first policy needs no exact minimum, which a flat direction makes slow to find
_MAX_WORK = 2**25  # steps x batch x d^3, for the starts after the first


def gaussian_policy(loop: ClosedLoop) -> Policy:
    """The linear feedback about each most probable path, mixed by their shares of Z."""
    work = loop.grid.steps * loop.model.origin.numel() * loop.model.dim**2
    found = Gaussian(
        "mode", starts=min(_STARTS, 1 + _MAX_WORK // work), halvings=0, strict=False
    ).run(
        loop.model,
        Settings(
            min(loop.chain.dt, loop.model.span / 64), None, 1.0, None, False, False, slack=_SLACK
        ),
    )
    plan = given_plan(found)
    assert plan is not None
    guide = plan.guide(loop.chain)

    def policy(t: Tensor, x: Tensor) -> Tensor:
        k = int(loop.grid.nodes(t.cpu()))
        still = x.new_zeros(*x.shape[:-1], loop.task.controls)
        shift = guide.steer(rows(guide.arriving, k + 1), loop.chain.times[k], x, still)[0]
        return loop.units.to_control(shift / loop.root_dt[k])

    return policy


@torch.no_grad()
def lessons(loop: ClosedLoop, own: Paths, seed: int) -> Paths | None:
    """Paths under `gaussian_policy`, if it exists and costs less than the policy's `own`."""
    model = loop.model
    if loop.grid.steps * model.origin.numel() * model.dim > _MAX_NUMBERS:
        return None
    with contextlib.suppress(UnsupportedProblemError, ConvergenceError, NonFiniteError):
        paths = loop.run(len(own.cost), seed, policy=gaussian_policy(loop))
        if paths.cost.mean() < own.cost.mean():
            return paths
    return None


@torch.no_grad()
def typical_control(loop: ClosedLoop, paths: Paths, taught: bool) -> Tensor:
    """About how large each control will have to be, `(m,)`."""
    unit = torch.eye(loop.task.controls).to(paths.u) / loop.model.span**0.5
    size = loop.units.to_control(unit).norm(dim=0)  # costs about one temperature in all
    if taught or not loop.rough:
        u = loop.units.clamp(paths.u if taught else adjoint_controls(loop, paths))
        energy = (u * loop.root_dt).square().sum(0).flatten(0, -2).median(0).values
        size = size.maximum((energy / loop.model.span).sqrt())
    return (
        size
        if loop.units.bounds is None
        else size.minimum(loop.units.bounds[1] - loop.units.bounds[0])
    )
