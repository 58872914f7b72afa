"""The discretisation: a step x' = F(x, xi) with standard normal xi, and a log-weight per step."""

from functools import cached_property

import torch
from torch import Tensor

from torch_pathint.model.model import Model
from torch_pathint.numerics.arrays import one_of
from torch_pathint.numerics.matrices import dot
from torch_pathint.numerics.noise import generator
from torch_pathint.numerics.timegrid import TimeGrid
from torch_pathint.program.instants import rounding

# Paths cross a wall and return between steps, so testing the step ends errs by order sqrt(dt).
# Testing a point this fraction of the step's noise further on cancels that term, whatever the
# wall's shape: it is the root in c of the asymptotic offset l in h(a) ~ a + l, where
# h(a) = integral N(b; a, 1) [b + c (b - a) > 0] h(b) db.
OVERSHOOT = 0.4622
_TRIAL_STEPS = 256


def resolve_scheme(model: Model, scheme: str | None) -> str:
    """The scheme for simulation: Heun's, except for a map, a jump in x, or a random function."""
    one_of("scheme", scheme, (None, "euler", "heun"))
    if scheme == "heun" and model.period is not None:
        raise ValueError('A map has no `scheme="heun"`; leave out `scheme`')
    if scheme is None and not (model.period or model.random or _rough(model)):
        return "heun"
    return scheme or "euler"


def _rough(model: Model) -> bool:
    return model.weight_jumps or model.dynamics_jump


def step_times(model: Model, grid: TimeGrid, euler: bool) -> Tensor:
    """For each step, `(steps, 3)`: when the dynamics is read, when the potential is, and dt.

    Euler reads the dynamics at the step's start and the potential at its end. Second-order
    schemes read both at its middle. Either way, a jump at a node falls on the right side.
    """
    if not euler:
        return torch.stack([grid.middles, grid.middles, grid.lengths], -1).to(model.device)
    starts, ends, breaks = grid.times[:-1], grid.times[1:], model.schedule.breaks
    if model.period is None and model.schedule.switches:
        breaks = torch.cat([breaks, grid.times[[0, -1]]])
        nudge = (1e-9 * grid.lengths + 2 * rounding(model.t_span)).minimum(grid.lengths / 2)
        starts = torch.where(torch.isin(starts, breaks), starts + nudge, starts)
        ends = torch.where(torch.isin(ends, breaks), ends - nudge, ends)
    return torch.stack([starts, ends, grid.lengths], -1).to(model.device)


@torch.no_grad()
def resolving_step(model: Model, limit: float = 0.3) -> float:
    """A step that is at most `limit` times the drift's time scale, where a few paths first go."""
    if model.period is not None or model.drift is None:
        return model.period or model.schedule.first_step(32)
    dt, stream = model.schedule.first_step(32), generator(0, model.device)
    shortest = min(dt, float(model.schedule.grid(dt).lengths.max())) / 2**10
    while dt > shortest:
        chain, x = Chain(model, dt, "euler"), model.start.sample((4, *model.origin.shape), 0)[0]
        moves = changes = x.new_zeros(())
        for times in chain.times[:_TRIAL_STEPS]:
            xi = x.new_empty(*x.shape[:-1], model.diffusion.sources).normal_(generator=stream)
            moved = chain.move(times, x, model.diffusion.times(chain.amplitude(times, x), xi))
            change = (model.drift(times[0], moved) - model.drift(times[0], x)) * times[2]
            moves, changes = moves + (moved - x).square().sum(), changes + change.square().sum()
            x = moved
        if changes <= limit**2 * moves < torch.inf:
            break
        dt = min(dt, float(chain.grid.lengths.max())) / 2
    return dt


class Chain:
    """A model on a time grid.

    "euler" is the papers' chain: Euler-Maruyama, with V at the end of each step. "heun" averages
    drift and potential over both ends of the step, which gives weak order two if the noise is
    additive, and otherwise a smaller error of first order.
    """

    def __init__(self, model: Model, dt: float | TimeGrid, scheme: str | None) -> None:
        self.model = model
        self.grid = dt if isinstance(dt, TimeGrid) else model.schedule.grid(dt)
        self.dt = float(dt.lengths.max()) if isinstance(dt, TimeGrid) else dt
        self.scheme = resolve_scheme(model, scheme)
        self.euler = self.scheme == "euler"
        rough = _rough(model) or model.reach or model.diffusion.traits.degree > 0
        self.order = 1 if self.euler or rough else 2
        self.times = step_times(model, self.grid, self.euler)
        walls = model.potential is not None and model.potential.rough
        self.overshoot = walls and scheme is None and model.period is None
        self.rows = {node: row for row, node in enumerate(self.grid.observed.tolist())}

    @cached_property
    def departures(self) -> Tensor:
        """When each step begins, just after any switch there."""
        return step_times(self.model, self.grid, True)[:, 0]

    def position(self, state: Tensor) -> Tensor:
        """x. With a `Reach` event, a state has one more coordinate: see `reached`."""
        return state if self.model.reach is None else state[..., :-1]

    def reached(self, state: Tensor) -> Tensor | None:
        """The probability, given the path at the nodes so far, that it has been in the set."""
        return None if self.model.reach is None else state[..., -1]

    def first_state(self, x: Tensor) -> Tensor:
        if self.model.reach is None:
            return x
        return torch.cat([x, (self.model.reach(self.times[0, 0], x) >= 0)[..., None]], -1)

    def move(self, times: Tensor, x: Tensor, noise: Tensor) -> Tensor:
        """The next x, given one row of `self.times` and the step's sigma dW."""
        drift, dt, moved = self.model.drift, times[2].to(x.dtype), x + noise
        if drift is None:
            return moved
        velocity = drift(times[0], x)
        guess = torch.addcmul(moved, velocity, dt)
        if self.euler:
            return guess
        return torch.addcmul(moved, velocity + drift(times[0], guess), dt / 2)

    def amplitude(self, times: Tensor, x: Tensor) -> Tensor:
        """sigma sqrt(dt)."""
        return self.model.diffusion(times[0], x) * times[2].to(x.dtype).sqrt()

    def step(self, times: Tensor, state: Tensor, xi: Tensor) -> tuple[Tensor, Tensor | None]:
        """The next state, and the step's integral of V."""
        x = self.position(state)
        amplitude = self.amplitude(times, x)
        noise = self.model.diffusion.times(amplitude, xi)
        return self.finish(times, state, self.move(times, x, noise), amplitude, noise)

    def finish(
        self, times: Tensor, state: Tensor, moved: Tensor, amplitude: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """The results of `step`, once x has moved."""
        x, killed = self.position(state), None
        if self.model.potential is not None:
            killed = self._killing(times[1], times[2].to(x.dtype), x, moved, noise)
        if (reached := self.reached(state)) is None:
            return moved, killed
        reached = reached + (1 - reached) * self.log_crossing(times[0], x, moved, amplitude).exp()
        return torch.cat([moved, reached[..., None]], -1), killed

    def log_crossing(self, t: Tensor, x: Tensor, moved: Tensor, amplitude: Tensor) -> Tensor:
        """The log-chance that a step touches the set: a Brownian bridge's -2 g g' / variance."""
        g, diffusion = self.model.reach, self.model.diffusion
        assert g is not None
        before, pull_back = torch.func.vjp(lambda x: g(t, x), x)[:2]
        after = g(t, moved)
        if self.model.period is not None:
            return (after >= 0).to(x.dtype).log()
        spread = diffusion.transposed(amplitude, pull_back(torch.ones_like(before))[0])
        variance = dot(spread, spread).clamp(min=1e-18)
        return -2 * before.clamp(max=0) * after.clamp(max=0) / variance

    def _killing(self, t: Tensor, dt: Tensor, x: Tensor, moved: Tensor, noise: Tensor) -> Tensor:
        """The integral of V over a step from `x` to `moved`."""
        potential = self.model.potential
        assert potential is not None
        rate = potential(t, moved)
        if not self.euler:
            return (rate + potential(t, x)) * (dt / 2)
        if self.overshoot:
            rate = rate.masked_fill(potential(t, moved + OVERSHOOT * noise) == torch.inf, torch.inf)
        return rate * dt

    def weights_at(self, node: int, state: Tensor) -> dict[str, Tensor]:
        """The log-weights from a node's observation, terminal cost and event, by name."""
        model, x, reached, weights = self.model, self.position(state), self.reached(state), {}
        if reached is not None and node == self.grid.steps:
            tiny = torch.finfo(x.dtype).tiny
            weights["event"] = reached.clamp(min=tiny).log().masked_fill(reached < tiny, -torch.inf)
        if model.likelihood is not None and node in self.rows:
            row = self.rows[node]
            weights[model.likelihood.name] = model.likelihood(
                model.confine(x)[None], slice(row, row + 1)
            )[0]
        if model.terminal is not None and node == self.grid.steps:
            weights[model.terminal.name] = -model.terminal(self.times[-1, 1], x)
        return weights
