"""Minus the log-posterior of the parameters, with the solver's settings held so as to be smooth."""

import math
from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from torch_pathint.errors import (
    ConvergenceError,
    ExtinctionError,
    GradientError,
    UnsupportedProblemError,
)
from torch_pathint.estimation.parameters import Parameters, listed
from torch_pathint.gaussian.kalman import Kalman
from torch_pathint.gaussian.method import Gaussian
from torch_pathint.model.model import Model
from torch_pathint.model.rounding import precise
from torch_pathint.numerics.noise import derive_seed
from torch_pathint.particles.method import Particles
from torch_pathint.posterior import Method, Posterior, Settings
from torch_pathint.solving import Default, grid_obstacle

FAILURES = (ValueError, ConvergenceError, ExtinctionError)  # of parameters that make no sense
MAX_HESSIAN = 64  # parameters; and as many may have differences for their gradient


@dataclass(frozen=True, repr=False)
class Quick(Method):
    """The first approximation that applies, unless the default is cheap or the dynamics jumps."""

    def run(self, model: Model, settings: Settings) -> Posterior:
        cheap = model.linear or (model.dim == 1 and grid_obstacle(model, settings) is None)
        if cheap or any(term.discontinuous and not term.traits.wraps for term in model.dynamics):
            methods = [Default(), Kalman()]
        else:
            methods = [Gaussian(), Default(), Kalman()]
        for method in methods[:-1]:
            try:
                return method.run(model, settings)
            except UnsupportedProblemError:
                continue
        return methods[-1].run(model, settings)


@dataclass
class Objective:
    """A parameter that is `blind` has no gradient from autograd, and gets central differences."""

    parameters: Parameters
    method: Method
    settings: Settings
    log_prior: Callable[..., Tensor] | None
    posts: list[Posterior] = field(default_factory=list)  # whose settings are held
    held_at: Tensor | None = None
    blind: set[str] = field(default_factory=set)
    widths: dict[int, float] = field(default_factory=dict)  # of those differences, by coordinate
    cornered: bool = False  # whether a parameter moves a kink or a jump

    def _settings(self, k: int, seed: int | None = None) -> Settings:
        return replace(self.settings, seed=derive_seed(seed or self.settings.seed or 0, k))

    @torch.no_grad()
    def solve(
        self, u: Tensor, times: list[Any] | None = None, paths: bool = True
    ) -> list[Posterior]:
        problems = listed(self.parameters.load(u)[1])
        stated = map(Model, problems, times or [None] * len(problems))
        models = (precise(model, self.step(model)) for model in stated)
        return [
            self.method.run(model, replace(self._settings(k), dt=self.step(model), paths=paths))
            for k, model in enumerate(models)
        ]

    def step(self, model: Model) -> float | None:
        return model.schedule.step_length(self.settings.dt)

    def hold(self, u: Tensor) -> None:
        """Let the method choose its settings here."""
        if self.held_at is None or not torch.equal(u, self.held_at):
            self.posts, self.held_at = self.solve(u, paths=False), u
            self.widths = {}

    @property
    def sampled(self) -> bool:
        """Whether resampling makes the objective rough."""
        return any(isinstance(post.method, Particles) for post in self.posts)

    @property
    def approximate(self) -> bool:
        return any(post.log_z_error is None for post in self.posts)

    @property
    def log_z(self) -> Tensor:
        """Where the settings were held; the sum over all series."""
        return torch.stack([post.log_z.double().sum() for post in self.posts]).sum()

    @property
    def error(self) -> float:
        errors = (post.log_z_error for post in self.posts if post.log_z_error is not None)
        return math.sqrt(sum(float(error.square().sum()) for error in errors))

    @property
    def roughness(self) -> float:
        """The change of the objective that means nothing."""
        rounding = 8 * torch.finfo(self.posts[0].log_z.dtype).eps * abs(float(self.log_z))
        return max(rounding, 1e-7) + (3 * self.error if self.sampled else 0)

    def _loss(
        self, u: Tensor, seed: int | None, held: Container[str] = ()
    ) -> tuple[Tensor, dict[str, Tensor]]:
        leaves, built = self.parameters.load(u, held)
        loss = torch.zeros((), dtype=torch.float64)
        for k, (problem, post) in enumerate(zip(listed(built), self.posts, strict=True)):
            settings = replace(self._settings(k, seed), dt=post.dt, progress=False)
            model = Model(problem, like=post.smoothed.model.precedent)
            self.cornered |= any(term.traits.corners or term.timing for term in model.terms)
            loss = loss - post.method.log_z(model, settings).double().sum()
        if self.log_prior is not None:
            prior = self.log_prior() if self.parameters.in_place else self.log_prior(**leaves)
            loss = loss - torch.as_tensor(prior).sum()
        return loss, leaves

    @torch.no_grad()
    def value(self, u: Tensor, seed: int | None = None) -> float:
        """Infinite where the problem cannot be solved."""
        try:
            return float(self._loss(u, seed)[0].nan_to_num(math.inf, math.inf, math.inf))
        except FAILURES:
            return math.inf

    @torch.enable_grad()
    def __call__(self, u: Tensor, seed: int | None = None) -> tuple[float, Tensor]:
        try:
            loss, slopes = self._slopes(u, seed, self.blind)
        except GradientError:
            self._find_blind(u, seed)
            loss, slopes = self._slopes(u, seed, self.blind)
        self.blind |= {name for name in self.parameters.first if name not in slopes}
        gradient = self.parameters.gradient(slopes, u)
        for k in self.parameters.places(self.blind)[:MAX_HESSIAN]:
            gradient[k] = self._difference(u, k, seed)
        if not (loss.isfinite() and gradient.isfinite().all()):
            raise ValueError(
                "log Z, `log_prior` or a gradient is not finite at "
                f"{self.parameters.named(self.parameters.natural(u))}"
            )
        return float(loss.detach()), gradient

    def _slopes(
        self, u: Tensor, seed: int | None, held: set[str]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and its gradient in each parameter that reaches it and is not held."""
        try:
            loss, leaves = self._loss(u, seed, held)
        except RuntimeError as error:
            if "numpy()" in str(error):  # torch refuses that of a tensor which needs a gradient
                raise GradientError(error) from error
            raise
        live = {name: leaf for name, leaf in leaves.items() if name not in held}
        if not (live and loss.requires_grad):
            return loss, {}
        found = torch.autograd.grad(loss, list(live.values()), allow_unused=True)
        return loss, {name: g for name, g in zip(live, found, strict=True) if g is not None}

    def _find_blind(self, u: Tensor, seed: int | None) -> None:
        """Try the parameters one by one."""
        names = set(self.parameters.first)
        for name in sorted(names - self.blind):
            try:
                self._slopes(u, seed, names - {name})
            except GradientError:
                if len(self.parameters.places(self.blind | {name})) > MAX_HESSIAN:
                    raise
                self.blind.add(name)

    def _difference(self, u: Tensor, k: int, seed: int | None) -> float:
        """The slope over a fair share of the error bar, a width that is held like the settings."""
        unit = torch.zeros_like(u).index_fill(0, torch.tensor(k), 1)
        share, widest = 1 if self.sampled else 0.2, 0.3 * max(1, abs(float(u[k])))
        h, tries = self.widths.get(k, 0.03), 0 if k in self.widths else 4
        here = self.value(u, seed) if tries else 0
        while True:
            up, down = (self.value(u + sign * h * unit, seed) for sign in (1, -1))
            if not (tries := tries - 1) > 0:
                break
            wanted = min(widest, h * share / math.sqrt(abs(up + down - 2 * here) + 1e-12) or h / 10)
            if wanted / 2 <= h <= 2 * wanted:
                break
            h = wanted
        self.widths[k] = h
        return (up - down) / (2 * h)
