"""Minus the log-posterior of the parameters, with the solver's settings held so as to be smooth."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from torch_pathint.errors import ConvergenceError, ExtinctionError, UnsupportedProblemError
from torch_pathint.estimation.parameters import Parameters, listed
from torch_pathint.gaussian.kalman import Kalman
from torch_pathint.gaussian.method import Gaussian
from torch_pathint.model.model import Model
from torch_pathint.numerics.noise import derive_seed
from torch_pathint.particles.method import Particles
from torch_pathint.posterior import Method, Posterior, Settings
from torch_pathint.solving import Default, grid_obstacle

FAILURES = (ValueError, ConvergenceError, ExtinctionError)  # of parameters that make no sense


@dataclass(frozen=True, repr=False)
class Quick(Method):
    """The default where that is cheap and smooth, and else the first approximation that applies."""

    def run(self, model: Model, settings: Settings) -> Posterior:
        if model.linear or (model.dim == 1 and grid_obstacle(model, settings) is None):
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
    parameters: Parameters
    method: Method
    settings: Settings
    log_prior: Callable[..., Tensor] | None
    posts: list[Posterior] = field(default_factory=list)  # whose settings are held
    held_at: Tensor | None = None

    def _settings(self, k: int, seed: int | None = None) -> Settings:
        return replace(self.settings, seed=derive_seed(seed or self.settings.seed or 0, k))

    @torch.no_grad()
    def solve(
        self, u: Tensor, times: list[Any] | None = None, paths: bool = True
    ) -> list[Posterior]:
        problems = listed(self.parameters.load(u)[1])
        models = map(Model, problems, times or [None] * len(problems))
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

    def _loss(self, u: Tensor, seed: int | None) -> tuple[Tensor, dict[str, Tensor]]:
        leaves, built = self.parameters.load(u)
        loss = torch.zeros((), dtype=torch.float64)
        for k, (problem, post) in enumerate(zip(listed(built), self.posts, strict=True)):
            settings = replace(self._settings(k, seed), dt=post.dt, progress=False)
            loss = loss - post.method.log_z(Model(problem), settings).double().sum()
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
        loss, leaves = self._loss(u, seed)
        gradient = self.parameters.gradient(loss, leaves, u)
        if not (loss.isfinite() and gradient.isfinite().all()):
            raise ValueError(
                "log Z, `log_prior` or a gradient is not finite at "
                f"{self.parameters.named(self.parameters.natural(u))}"
            )
        return float(loss.detach()), gradient
