"""`Gaussian`: the mode, the fluctuations about it, and the estimates of log Z."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch_pathint.errors import (
    ConvergenceError,
    NonFiniteError,
    UnsupportedProblemError,
)
from torch_pathint.gaussian import newton, shooting
from torch_pathint.gaussian.action import Action, Expansion, StepExpansion
from torch_pathint.gaussian.correction import excess_cost
from torch_pathint.gaussian.hamiltonian import Hamiltonian
from torch_pathint.gaussian.loss import final_momentum
from torch_pathint.gaussian.odes import require_flow
from torch_pathint.gaussian.paths import Level, Smoother
from torch_pathint.gaussian.refinement import find_minima
from torch_pathint.model.model import Model
from torch_pathint.model.term import invented_states
from torch_pathint.numerics.arrays import count, one_of
from torch_pathint.numerics.extrapolation import extrapolate
from torch_pathint.posterior import Method, Mode, Posterior, Settings


@dataclass(frozen=True, repr=False)
class Gaussian(Method):
    """Wiegerinck and Kappen's Gaussian approximation, summed over the minima of the action.

    Its bias is unknown, so `log_z_error` is None and `tol` bounds the discretisation alone.

    Args:
        estimate: "mode" is -action. "laplace" adds -integral tr(nu S) / 2 dt. "corrected" is the
            paper's eq. 30, a lower bound. The last two are exact for linear-quadratic problems.
        solver: "newton" minimises the discrete action. "shooting" goes on from there to solve
            Hamilton's equations with torchdiffeq, one segment for each step.
        starts: the number of first guesses. None uses 8, and more while they find new minima.
        halvings: how often the step is halved, to extrapolate to dt = 0. None means until `tol`
            is met or, if `dt` is given, never.
        strict: if false, failure to converge warns and clears `reliable` in place of raising.

    >>> from torch_pathint import solve, systems
    >>> post = solve(systems.harmonic(), Gaussian(), tol=1e-4)
    >>> round(float(post.log_z), 4), round(float(post.mode.p[0]), 4)
    (-3.6441, -2.2848)
    """

    estimate: str = "laplace"
    solver: str = "newton"
    starts: int | None = None
    halvings: int | None = None
    strict: bool = True

    def __post_init__(self) -> None:
        one_of("estimate", self.estimate, ("mode", "laplace", "corrected"))
        one_of("solver", self.solver, ("newton", "shooting"))
        for name, least in (("starts", 1), ("halvings", 0)):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, count(name, getattr(self, name), least))

    def run(self, model: Model, settings: Settings) -> Posterior:
        self._check(model, settings)
        shoots, corrected = self.solver == "shooting", self.estimate == "corrected"
        halvings = 0 if (shoots and not corrected) or model.period else self.halvings
        with torch.no_grad(), invented_states("`Gaussian`"):
            minima = find_minima(model, settings, self.starts, halvings, self._discrete_estimate)
            actions, discrete = zip(*minima.levels, strict=True)
            real, solutions = minima.real, discrete
            if shoots and minima.found.all():
                shot, done = shooting.minimise_loss(actions[0], discrete[0])
                real, solutions = real & done, (shot,)
        reliable = real.any(0) & (minima.error <= settings.tol)
        trouble = self._trouble(real.any(0), minima.error, settings.tol)

        if model.differentiable:
            if corrected or solutions is discrete:
                discrete = tuple(map(newton.differentiable, actions, discrete))
            only = solutions[0]
            is_shot = isinstance(only, shooting.Shot)
            solutions = (shooting.differentiable(actions[0], only),) if is_shot else discrete

        order = 1 if actions[0].euler else 2
        action = extrapolate([here.action for here in solutions], order)
        log_z = -action - model.start.log_normaliser()
        if self.estimate != "mode":
            log_z = extrapolate([here.log_volume for here in solutions], order) - action
        if corrected:
            log_z = log_z - extrapolate(list(map(excess_cost, actions, discrete)), order)
            if (log_z.isnan() & real).any():
                raise NonFiniteError(
                    'The "corrected" estimate averages the model over a Gaussian, and meets NaN in '
                    'its tails. Declare `bounds`, or use `estimate="laplace"`'
                )
        counted = real.clone()
        counted[0] |= ~real.any(0)
        log_z = torch.where(counted, log_z, -torch.inf)
        weights = log_z.softmax(0)

        grid = actions[0].grid
        times = grid.plot_times(127) if model.schedule.outputs is None else model.schedule.outputs
        nodes = grid.nodes(times)
        levels = [Level(actions[k].grid, one.x, one.solved) for k, one in enumerate(solutions)]
        action = action + model.start.log_normaliser()
        diagnostics = {"minima": real.sum(0), "steps": actions[-1].grid.steps}
        if isinstance(solutions[0], shooting.Shot):
            diagnostics["shooting_loss"] = solutions[0].loss[0].detach()
        return Posterior(
            log_z.logsumexp(0),
            None,
            reliable,
            times,
            replace(self, halvings=minima.halvings),
            minima.dt,
            smoothed=Smoother(model, times, levels, order, weights),
            modes=_modes(model, times, solutions, nodes, order, action, weights),
            diagnostics=diagnostics,
            trouble=trouble,
        )

    def _discrete_estimate(self, action: Action, here: StepExpansion) -> Tensor:
        log_z = -here.action if self.estimate == "mode" else here.log_volume - here.action
        return log_z - excess_cost(action, here) if self.estimate == "corrected" else log_z

    def _check(self, model: Model, settings: Settings) -> None:
        model.require_density("`Gaussian`")
        model.require_smooth("`Gaussian`", settings.scheme)
        if self.solver == "shooting":
            require_flow(model, "Shooting")
            if settings.scheme is not None:
                raise UnsupportedProblemError('Shooting has no `scheme`; use `solver="newton"`')

    def _trouble(self, found: Tensor, error: float, tol: float) -> str | None:
        if not found.all():
            message = (
                f"No minimum of the action was found for {int((~found).sum())} of {found.numel()} "
                "batch members. It may have none: Z may be infinite, or the best path may touch a "
                "kink or a bound. Try more `starts`, a shorter `dt`, or `Particles()`"
            )
            if self.strict:
                raise ConvergenceError(message)
            return message
        if error > tol:
            return f"The work limit came first: the step's error is {error:.3g}, above `tol`"
        return None


def _modes(
    model: Model,
    times: Tensor,
    solutions: Sequence[Expansion],
    nodes: Tensor,
    order: int,
    action: Tensor,
    weights: Tensor,
) -> list[Mode]:
    """Each minimum at the output times, heaviest first."""
    x = extrapolate([here.x[:: 2**k] for k, here in enumerate(solutions)], order)
    p = extrapolate([here.departure[:: 2**k] for k, here in enumerate(solutions)], order)
    x, p = x[nodes], torch.cat([p, final_momentum(model, x[-1:])])[nodes]
    t = times.clamp(max=model.t_span[1] - (model.period or 0)).to(model.device)
    velocity = Hamiltonian(model, t, torch.ones_like(t)).values(x, p)[1]
    ranking = weights.argsort(0, descending=True)
    paths = [v.take_along_dim(ranking[None, ..., None], 1).unbind(1) for v in (x, p, velocity)]
    scalars = [value.take_along_dim(ranking, 0).unbind(0) for value in (action, weights)]
    return [
        Mode(*(model.guard(v.to(model.stated)) for v in fields))
        for fields in zip(*paths, *scalars, strict=True)
    ]
