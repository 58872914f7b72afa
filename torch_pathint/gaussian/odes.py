"""Hamilton's equations, integrated by torchdiffeq's adjoint method."""

from collections.abc import Callable

import torch
from torch import Tensor
from torchdiffeq import odeint_adjoint

from torch_pathint.errors import ConvergenceError, UnsupportedProblemError
from torch_pathint.gaussian.hamiltonian import Hamiltonian
from torch_pathint.model.model import Model
from torch_pathint.numerics.derivatives import independent, refuse_gradient

_TOLERANCE = {torch.float32: 1e-6, torch.float64: 1e-9}
_INSIDE = 1e-9  # keeps the time on this side of a jump at a segment's end


def require_flow(model: Model, what: str) -> None:
    """Refuse problems that have no Hamilton's equations."""
    model.require_density(what)
    model.require_smooth(what)
    if model.period is not None:
        raise UnsupportedProblemError(f'{what} needs continuous time. Use `solver="newton"`')


def integrate(
    model: Model, edges: Tensor, state: Tensor, rates: Callable[[Hamiltonian, Tensor], Tensor]
) -> Tensor:
    """Carry `state` `(K, ...)` across each of the K segments between `edges`, all at once.

    Every segment is rescaled to unit time, which also keeps large times out of the solver.
    """
    edges = edges.to(state.device)
    lengths = edges.diff()

    def derivative(s: Tensor, state: Tensor) -> Tensor:
        t = edges[:-1] + lengths * s.detach().clamp(_INSIDE, 1 - _INSIDE)
        return rates(Hamiltonian(model, t, lengths), state)

    ends, tolerance = state.new_tensor([0.0, 1.0]), _TOLERANCE[model.resolution]
    limits = {"step_t": ends, "max_num_steps": 10_000}
    try:
        solution = odeint_adjoint(
            derivative,
            state,
            ends,
            rtol=tolerance,
            atol=tolerance,
            # The default norm is a mean, in which one hard batch member would be lost.
            options={"norm": lambda error: error.abs().max(), **limits},
            adjoint_options=limits,
            adjoint_params=tuple(independent(model.tensors)),
        )
    except AssertionError as error:  # how torchdiffeq reports overflow
        raise ConvergenceError(
            f"Hamilton's equations blew up between t = {edges[0]:.6g} and {edges[-1]:.6g}. Start "
            "nearer the solution, or use shorter segments (`restarts`, or a smaller `dt`)"
        ) from error
    reason = 'Second derivatives through the adjoint method are unreliable; use `solver="newton"`'
    return refuse_gradient(solution[1], 2, reason)
