"""Hybrid Monte Carlo, on the path or on its noise."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_pathint.mcmc import masses, noise
from torch_pathint.mcmc.action import Action
from torch_pathint.mcmc.kernel import Kernel, Move, State, chance, pick
from torch_pathint.mcmc.masses import Mass, Normal
from torch_pathint.numerics import compilation
from torch_pathint.numerics.arrays import check_size, count, one_of
from torch_pathint.numerics.derivatives import gradients

MASSES: dict[str, Any] = {
    "fourier": masses.Fourier,
    "gaussian": masses.Gaussian,
    "diagonal": masses.Diagonal,
}
_TARGET = 0.75
_MAX_STEPS = 32


@dataclass(frozen=True)
class HMC(Kernel):
    """Hybrid Monte Carlo, with a step size that warm-up tunes.

    Args:
        mass: "fourier" lets long and short waves, in time and on a lattice, move alike. "gaussian"
            is the Gaussian approximation, which also knows the observations and the couplings.
            "diagonal" is no acceleration. "noise" moves the noise variables in place of the path,
            which also serves degenerate noise.
        steps: leapfrog steps. None takes about a quarter period's worth, at random.
        refresh: the share of the momentum's variance that is drawn anew each time. Below 1 this is
            Horowitz's generalised method, which goes with few `steps`.
    """

    mass: str = "fourier"
    steps: int | None = None
    refresh: float = 1.0

    def __post_init__(self) -> None:
        one_of("mass", self.mass, (*MASSES, "noise"))
        if self.steps is not None:
            object.__setattr__(self, "steps", count("steps", self.steps))
        if not 0 < self.refresh <= 1:
            raise ValueError(f"`refresh` must be above 0 and at most 1, not {self.refresh!r}")

    def bind(self, action: Action, stream: torch.Generator, compile: bool) -> Move:
        if self.mass in ("noise", "gaussian"):
            action.require_no_bridge(f'`HMC("{self.mass}")`')
        if self.mass == "noise":
            return _OnNoise(self, action, stream, False)
        action.require_density(f'`HMC("{self.mass}")`')
        if self.mass == "gaussian":
            numbers = action.nodes * action.model.origin.numel() * action.model.dim**2
            check_size("The Gaussian mass", numbers, 'Use `HMC("fourier")`.', 2**26)
        return Trajectories(self, action, stream, compile)


class Point(NamedTuple):
    """A position, its path and energy; the energy's gradient, and C times that."""

    q: Tensor
    x: Tensor
    energy: Tensor
    gradient: Tensor
    pull: Tensor


def _inner(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum((0, -1))


class Trajectories(Move):
    """Leapfrog in the velocity v = C p, which needs no inverse of C.

    A path that leaves an event's set has its velocity reflected off the set's boundary.
    """

    length, most = 3.0, 4.0  # of a trajectory, and of one step, in the units of the mass

    def __init__(
        self, options: HMC, action: Action, stream: torch.Generator, compile: bool
    ) -> None:
        super().__init__(action, stream)
        self.options = options
        self.kernel = compilation.Kernel(Action.energy_and_gradient, compile, derivatives=True)
        self._mass: Mass | None = None
        self._last: Point | None = None  # spares a gradient, if no other kernel has moved since
        self._last_mass: Mass | None = None

    def fit(self, state: State) -> None:
        self.memory["mass"] = MASSES[self.options.mass].learn(self.action, state.x, self.normal)
        self.memory.pop("velocity", None)
        self._mass = None

    @property
    def mass(self) -> Mass:
        self._mass = self._mass or MASSES[self.options.mass](self.action, **self.memory["mass"])
        return self._mass

    def __call__(self, state: State, gain: float) -> State:
        return State(self.transition(state.x, self.mass, "", gain).q)

    def point(self, q: Tensor, mass: Mass) -> Point:
        energy, gradient = self.kernel(self.action, q)
        return Point(q, q, energy, gradient, mass.times(gradient))

    def work(self, q: Tensor) -> float:
        """Of one leapfrog step, in evaluations of the action."""
        return 4

    def path(self, q: Tensor) -> Tensor:
        return q

    def flow(self, q: Tensor, v: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
        return torch.addcmul(q, v, step), v

    def transition(self, q: Tensor, mass: Mass, name: str, gain: float) -> Point:
        action, refresh = self.action, self.options.refresh
        size = self.step_size(name, q, 0.3)
        steps = self.options.steps or self._steps(size)
        self.memory["work"] += (steps + 0.5) * self.work(q)
        size = size * (
            0.7 + 0.6 * self.uniform(size) if gain else 1.2 - 0.6 * self.uniform(size) ** 2
        )
        known = self._last is not None and self._last.q is q and self._last_mass is mass
        first = here = self._last if self._last and known else self.point(q, mass)
        start = v = mass.draw(self.normal, q)
        if refresh < 1 and "velocity" in self.memory:
            start = v = math.sqrt(1 - refresh) * self.memory["velocity"] + math.sqrt(refresh) * v
        step, kinetic = size[..., None], torch.zeros_like(size)

        def kick(v: Tensor, share: float) -> Tensor:
            kicked = torch.addcmul(v, here.pull, step, value=-share)
            kinetic.addcmul_(_inner(v + kicked, here.gradient), size, value=-share / 2)
            return kicked

        v = kick(v, 0.5)
        for k in range(steps):
            q, v = self.flow(q, v, step)
            here = self.point(q, mass)
            if k + 1 < steps and action.model.event is not None:
                v = kick(self._bounced(here, kick(v, 0.5), mass), 0.5)
            else:
                v = kick(v, 1 if k + 1 < steps else 0.5)
        change = here.energy - first.energy + kinetic
        action.check(here.x, first.x, change)
        rate = chance(change)
        if action.model.event is not None:
            rate = rate * ((action.margin(here.x) >= 0) | (action.margin(first.x) < 0))
        self.tune(name, rate, _TARGET if refresh == 1 else 0.95, gain, self.most)
        accepted = self.accepts(change + action.event_cost(here.x) - action.event_cost(first.x))
        if refresh < 1:
            self.memory["velocity"] = pick(accepted, v, -start)
        fields = (
            torch.where(accepted if new.ndim == accepted.ndim else accepted[..., None], new, old)
            for new, old in zip(here, first, strict=True)
        )
        self._last, self._last_mass = Point(*fields), mass
        return self._last

    def _steps(self, size: Tensor) -> int:
        usual = min(_MAX_STEPS, self.length / float(size.median()))
        return max(1, round(usual * (0.5 + self.integer(1000) / 1000)))

    def _bounced(self, here: Point, v: Tensor, mass: Mass) -> Tensor:
        outside = self.action.margin(here.x) < 0
        if not outside.any():
            return v
        self.memory["work"] += 2
        with torch.enable_grad():
            q = here.q.detach().requires_grad_()
            (normal,) = gradients(self.action.margin(self.path(q)), [q], False)
        direction = mass.times(normal)
        amount = (2 * _inner(v, normal) / _inner(direction, normal)).nan_to_num(0, 0, 0)
        return pick(outside, v - amount[..., None] * direction.nan_to_num(0, 0, 0), v)


class _Identity:
    def times(self, force: Tensor) -> Tensor:
        return force

    def draw(self, normal: Normal, like: Tensor) -> Tensor:
        return normal(like)


_IDENTITY = _Identity()


class _OnNoise(Trajectories):
    """The prior's share of the motion is a rotation, which is done exactly.

    So the step size depends on the weights alone, however many steps the path has.
    """

    length = most = math.pi / 2

    def fit(self, state: State) -> None:
        """The mass is the identity."""

    def __call__(self, state: State, gain: float) -> State:
        q = (
            noise.noise_of(self.action, state.x, self.normal)
            if state.noise is None
            else state.noise
        )
        found = self.transition(q, _IDENTITY, "", gain)
        return State(found.x, found.q)

    def work(self, q: Tensor) -> float:
        return 4 * noise.work(self.action, q)

    def path(self, q: Tensor) -> Tensor:
        return noise.path_of(self.action, q)

    def point(self, q: Tensor, mass: Mass) -> Point:
        with torch.enable_grad():
            q = q.detach().requires_grad_()
            x = self.path(q)
            energy = noise.weight_cost(self.action, q, x)
            (gradient,) = gradients(energy, [q], False)
        gradient = gradient.nan_to_num(0, 0, 0)
        return Point(q.detach(), x.detach(), energy.detach(), gradient, gradient)

    def flow(self, q: Tensor, v: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
        return q * step.cos() + v * step.sin(), v * step.cos() - q * step.sin()
