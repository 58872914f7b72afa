"""The discretisation: a step x' = F(x, xi) with standard normal xi, and a log-weight per step."""

import torch
from torch import Tensor

from torch_pathint.model.model import Model
from torch_pathint.numerics.arrays import one_of
from torch_pathint.numerics.timegrid import TimeGrid

# Paths cross a wall and return between steps, so testing the step ends errs by order sqrt(dt).
# Testing a point this fraction of the step's noise further on cancels that term, whatever the
# wall's shape: it is the root in c of the asymptotic offset l in h(a) ~ a + l, where
# h(a) = integral N(b; a, 1) [b + c (b - a) > 0] h(b) db.
OVERSHOOT = 0.4622


def resolve_scheme(model: Model, scheme: str | None) -> str:
    """The scheme for simulation: Heun's where the noise is additive, and Euler's elsewhere."""
    one_of("scheme", scheme, (None, "euler", "heun"))
    additive = model.diffusion.traits.degree == 0 and model.period is None
    if scheme == "heun" and not additive:
        raise ValueError(
            '`scheme="heun"` needs continuous time and noise that does not depend on x; '
            'use `scheme="euler"`'
        )
    return scheme or ("heun" if additive and not model.weight_jumps else "euler")


def step_times(model: Model, grid: TimeGrid, euler: bool) -> Tensor:
    """For each step, `(steps, 3)`: when the dynamics is read, when the potential is, and dt.

    Euler reads the dynamics at the step's start and the potential at its end. Second-order
    schemes read both at its middle. Either way, a jump at a node falls on the right side.
    """
    if not euler:
        return torch.stack([grid.middles, grid.middles, grid.lengths], -1).to(model.device)
    starts, ends, breaks = grid.times[:-1], grid.times[1:], model.breaks
    dynamics = torch.where(torch.isin(starts, breaks), starts.nextafter(ends), starts)
    potential = torch.where(torch.isin(ends, breaks), ends.nextafter(starts), ends)
    return torch.stack([dynamics, potential, grid.lengths], -1).to(model.device)


class Chain:
    """A model on a time grid.

    "euler" is the papers' chain: Euler-Maruyama, with V at the end of each step. "heun" averages
    drift and potential over both ends of the step, and has weak order two for additive noise.
    """

    def __init__(self, model: Model, dt: float, scheme: str | None) -> None:
        self.model, self.dt, self.grid = model, dt, model.grid(dt)
        self.scheme = resolve_scheme(model, scheme)
        self.euler = self.scheme == "euler"
        self.order = 1 if self.euler or model.weight_jumps else 2
        self.times = step_times(model, self.grid, self.euler)
        walls = model.potential is not None and model.potential.traits.jumps
        self.overshoot = walls and scheme is None and model.period is None
        self.rows = {node: row for row, node in enumerate(self.grid.observed.tolist())}

    def step(self, times: Tensor, x: Tensor, xi: Tensor) -> tuple[Tensor, Tensor | None]:
        """The next state and the step's integral of V, given one row of `self.times`."""
        drift, diffusion, potential = self.model.drift, self.model.diffusion, self.model.potential
        t, t_potential, dt = times[0], times[1], times[2].to(x.dtype)
        noise = diffusion.times(diffusion(t, x) * dt.sqrt(), xi)
        moved = x + noise
        if drift is not None:
            velocity = drift(t, x)
            if self.euler:
                moved = torch.addcmul(moved, velocity, dt)
            else:
                both = velocity + drift(t, torch.addcmul(moved, velocity, dt))
                moved = torch.addcmul(moved, both, dt / 2)
        if potential is None:
            return moved, None
        return moved, self.killing(t_potential, dt, x, moved, noise)

    def killing(self, t: Tensor, dt: Tensor, x: Tensor, moved: Tensor, noise: Tensor) -> Tensor:
        """The integral of V over a step from `x` to `moved`."""
        potential = self.model.potential
        assert potential is not None
        rate = potential(t, moved)
        if not self.euler:
            return (rate + potential(t, x)) * (dt / 2)
        if self.overshoot:
            rate = rate.masked_fill(potential(t, moved + OVERSHOOT * noise) == torch.inf, torch.inf)
        return rate * dt

    def advance(
        self, times: Tensor, x: Tensor, log_weights: Tensor, xi: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Take `len(times)` steps. This is the function that gets compiled."""
        for k in range(len(times)):
            x, killed = self.step(times[k], x, xi[k])
            log_weights = log_weights if killed is None else log_weights - killed
        return x, log_weights

    def weights_at(self, node: int, x: Tensor) -> dict[str, Tensor]:
        """The log-weights that the observation and terminal cost at a node put on `x`, by name."""
        model, weights = self.model, {}
        if model.likelihood is not None and node in self.rows:
            row = self.rows[node]
            name = model.likelihood.term.name if model.likelihood.term else "observations"
            weights[name] = model.likelihood(model.confine(x)[None], slice(row, row + 1))[0]
        if model.terminal is not None and node == self.grid.steps:
            weights["terminal"] = -model.terminal(self.times[-1, 1], x)
        return weights
