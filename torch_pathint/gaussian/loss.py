"""The shooting loss, for users who want to train on it."""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_pathint.errors import UnsupportedProblemError
from torch_pathint.gaussian.hamiltonian import Hamiltonian
from torch_pathint.gaussian.odes import integrate, require_flow
from torch_pathint.model.model import Model
from torch_pathint.model.problem import Problem
from torch_pathint.numerics.arrays import as_finite
from torch_pathint.numerics.derivatives import autograd_available, taylor
from torch_pathint.numerics.matrices import dot, mv


@autograd_available()
def shooting_loss(
    problem: Problem, p0: Any, restarts: tuple[Any, Any, Any] | None = None
) -> Tensor:
    """|p(tf) + grad terminal|^2 after Hamilton's equations are run from the momentum `p0`.

        dx/dt = b + nu p        dp/dt = grad V - (db/dx)^T p - grad(p.nu.p) / 2

    An observation makes p jump by -grad log p(y | x), and a Gaussian start sets out from
    mean + cov p0. The result is differentiable once, through torchdiffeq's adjoint, in `p0` and in
    the problem's tensors.

    Args:
        p0: `(..., *batch, d)`. The loss has its shape without the last axis.
        restarts: `(times, x, p)` for multiple shooting, which long horizons need. At each of the
            `(K,)` times, after any observation there, the path jumps to the given `(K, ..., d)`
            state and momentum, and the squared size of that jump is added to the loss.

    >>> from torch_pathint import systems
    >>> p0 = torch.tensor([-3.0]) * torch.tanh(torch.tensor(1.0))
    >>> bool(shooting_loss(systems.harmonic(), p0) < 1e-8)
    True
    """
    model = Model(problem, None if restarts is None else restarts[0])
    require_flow(model, "`shooting_loss`")
    if model.start.law is not None:
        raise UnsupportedProblemError("`shooting_loss` needs a fixed or Gaussian `start`")
    p = _momentum(model, p0)
    shape, layout = p.shape, (1, -1, *model.origin.shape)
    state = torch.cat([model.start.mean + mv(model.start.cov, p), p], -1)
    state = state.reshape(*layout[:-1], 2 * model.dim)

    grid, targets = model.schedule.grid(model.span), {}
    if restarts is not None and model.schedule.outputs is not None:
        given = [as_finite("restarts", part).to(p) for part in restarts[1:]]
        if any(part.shape != (len(model.schedule.outputs), *shape) for part in given):
            raise ValueError(
                f"`restarts` needs x and p of shape {(len(model.schedule.outputs), *shape)}"
            )
        targets = dict(
            zip(grid.nodes(model.schedule.outputs).tolist(), torch.cat(given, -1), strict=True)
        )
    rows = {node: row for row, node in enumerate(grid.observed.tolist())}

    loss = state.new_zeros(state.shape[:-1])
    for node in range(grid.steps + 1):
        if node > 0 and grid.times[node] > grid.times[node - 1]:
            state = integrate(model, grid.times[node - 1 : node + 1], state, _hamilton)
        if model.likelihood is not None and node in rows:
            (x, p), row = state.chunk(2, -1), slice(rows[node], rows[node] + 1)
            jump = taylor(functools.partial(model.likelihood, rows=row), x)[1]
            state = torch.cat([x, p - jump], -1)
        if node in targets:
            gap, state = state - targets[node].view_as(state), targets[node].view_as(state)
            loss = loss + dot(gap, gap)
    x, p = state.chunk(2, -1)
    miss = p - final_momentum(model, x)
    return (loss + dot(miss, miss)).reshape(shape[:-1]).to(model.dtype)


def final_momentum(model: Model, x: Tensor) -> Tensor:
    """The end condition p(tf) = -grad terminal(x)."""
    terminal, tf = model.terminal, x.new_tensor(model.t_span[1])
    return torch.zeros_like(x) if terminal is None else -taylor(lambda x: terminal(tf, x), x)[1]


def _hamilton(hamiltonian: Hamiltonian, state: Tensor) -> Tensor:
    return torch.cat(hamiltonian.field(*state.chunk(2, -1)), -1)


def _momentum(model: Model, p0: Any) -> Tensor:
    p = torch.atleast_1d(as_finite("p0", p0)).to(model.device, torch.float64)
    own, wanted = tuple(p.shape), tuple(model.origin.shape)
    if own[-1] != model.dim or any(
        a not in (1, b) for a, b in zip(own[::-1], wanted[::-1], strict=False)
    ):
        raise ValueError(f"`p0` has shape {own}, but must end in the start's shape {wanted}")
    return p.expand(*own[: -len(wanted)], *wanted)
