"""The choice of guide: build the candidates, and let short runs judge them."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torch_pathint.chain import Chain
from torch_pathint.errors import (
    ConvergenceError,
    DivergenceError,
    ExtinctionError,
    NonFiniteError,
    UnsupportedProblemError,
)
from torch_pathint.gaussian.action import Action
from torch_pathint.gaussian.method import Gaussian
from torch_pathint.grid.method import Grid
from torch_pathint.model.model import Model
from torch_pathint.numerics.matrices import dot
from torch_pathint.particles.plans import Around, OnMesh, Plan, Policy, at_times
from torch_pathint.particles.smc import Run
from torch_pathint.posterior import Mode, Posterior, Settings

PILOT_N = 1024
MAX_MODES = 32  # the search stops at 256 first guesses, and wants 8 for each minimum
_EVENT_STARTS = 96  # routes into a set may differ in scale, and then few first guesses find each
_ARRIVALS = [1, 0.7, 0.45, 0.25, 0.1]  # shares of the span after which a set might be reached
_AFFORDABLE = 2**15  # particles; if so few meet tol = 0.01 unguided, no guide is built
_GUIDE_NUMBERS = 2**22  # steps x batch x d^2
_GUIDED_COST = 2.0  # of a step, relative to an unguided one
_UNSEEN_TAILS = 2.0  # by which a short run may understate the variance of a firm Gaussian guide
_UNSUITED = (UnsupportedProblemError, ConvergenceError, NonFiniteError, ExtinctionError)

Trial = tuple[Plan | None, Run]
Attempt = Callable[[Plan | None, float, int], Run]


def given_plan(guide: Any) -> Plan | None:
    """The plan for anything but "auto" that a user may pass as `guide`."""
    if guide is None or isinstance(guide, Plan):
        return guide
    if not isinstance(guide, Posterior):
        return Policy(guide)
    method = guide.method
    if isinstance(method, Grid) and method.box and method.points and not guide.smoothed.model.reach:
        return OnMesh(method.box, method.points)
    if guide.smoothed.model.record is not None:
        raise ValueError("A `guide` must hold states; solve for it without `record`")
    order = guide.times.argsort()
    if guide.modes:
        paths, complete = _paths(guide)
        return Around(guide.times[order], paths[order], complete=complete)
    mean, cov = (value.detach().double()[order, None] for value in (guide.mean, guide.cov))
    return Around(guide.times[order], mean, cov)


def _paths(post: Posterior, ridges: bool = True) -> tuple[Tensor, bool]:
    """The modes that carry weight and lie apart, and whether they are few enough to be all."""
    dt = post.times.diff().abs().to(post.log_z).view(-1, *[1] * post.mode.action.ndim)
    chain, order = Chain(post.smoothed.model, post.dt, None), post.times.argsort()
    action = Action(chain.model, chain.grid, True)

    def ridge(a: Mode, b: Mode) -> Tensor:
        """How much more the weights cost halfway between two paths than on them."""
        x = torch.stack([a.x, b.x, (a.x + b.x) / 2], 1).detach().double()
        x = at_times(post.times[order], x[order], chain.grid.times)
        cost, (_, t, lengths) = action.node_costs(x), chain.times.unbind(-1)
        if chain.model.potential is not None:
            cost = cost + torch.tensordot(lengths, chain.model.potential.along(t, x[1:]), 1)
        return cost[2] - cost[:2].mean(0)

    def apart(a: Mode, b: Mode) -> bool:
        """Whether one guide cannot serve both: their noises differ, or a ridge parts them."""
        squared = (dot(a.p - b.p, a.velocity - b.velocity).abs()[:-1] * dt).sum(0)
        distant = (squared + dot(a.p[0] - b.p[0], a.x[0] - b.x[0]).abs() > 4).any()
        return bool(distant or (ridges and (ridge(a, b) > 1).any()))

    modes: list[Mode] = []
    for mode in post.modes:
        if mode.weight.max() > 1e-5 and all(apart(mode, other) for other in modes):
            modes.append(mode)
    paths = torch.stack([mode.x for mode in modes[:MAX_MODES]], 1).detach().double()
    return paths, bool(sum(mode.weight.max() for mode in modes[MAX_MODES:]) < 1e-3)


def choose(
    attempt: Attempt, model: Model, n: int | None, settings: Settings
) -> tuple[Plan | None, float | None]:
    """The guide, or none, that gives the least variance for the work; and a step that suits it.

    A guide's variance falls with the step, so the trial is repeated on finer grids while that pays.
    """
    dt, size = settings.dt or model.schedule.first_step(64), min(PILOT_N, n or PILOT_N)
    plain: list[Trial] = []
    for _ in range(1 if settings.dt else 8):
        try:
            plain = [(None, attempt(None, dt, size))]
        except DivergenceError:
            dt = settings.dt or dt / 4
            continue
        except ExtinctionError:
            pass
        break

    def suffices(run: Run, count: int) -> bool:
        return bool((run.reliable & (run.variance * size <= count * settings.tol**2)).all())

    if plain and suffices(plain[0][1], n or round(_AFFORDABLE * min(1, 0.01 / settings.tol))):
        return None, None
    plans, best = _candidates(Chain(model, dt, settings.scheme), settings), plain
    if not plans:
        return None, None
    for _ in range(1 if settings.dt else 3):
        trials = []
        for plan in plans:
            with contextlib.suppress(*_UNSUITED):
                trials.append((plan, attempt(plan, dt, size)))
        best = _ranked([*best, *trials])
        if trials and (
            suffices(best[0][1], 4 * _AFFORDABLE) or model.schedule.grid(dt).steps > 4096
        ):
            break
        dt = float(model.schedule.grid(dt).lengths.max()) / 4
    if not best or best[0][0] is None:
        return None, None
    return best[0][0], best[0][1].rollout.chain.dt


def _ranked(trials: list[Trial]) -> list[Trial]:
    def cost(trial: Trial) -> tuple[bool, bool, float]:
        plan, run = trial
        # A guide that misses some of the routes has a low log Z behind a small variance.
        gaps = (
            other.reliable
            & (other.log_z - run.log_z > 5 * (run.variance + other.variance).sqrt() + 0.02)
            for _, other in trials
            if other.rollout.chain.dt == run.rollout.chain.dt
        )
        work = 1 if plan is None else _GUIDED_COST
        if isinstance(plan, Around) and plan.firmness == 1:
            work *= _UNSEEN_TAILS
        return (
            any(gap.any() for gap in gaps),
            not run.reliable.all(),
            float(run.variance.max()) * work,
        )

    return sorted(trials, key=cost)


def _candidates(chain: Chain, settings: Settings) -> list[Plan]:
    model = Model(chain.model.problem, like=chain.model.precedent)
    rough = replace(settings, dt=model.period, scheme=None, tol=0.05, compile=False)
    if model.dim == 1 and not (model.linear or model.weight_jumps or model.reach):
        with contextlib.suppress(*_UNSUITED):
            found = Grid(max_work=3e9).run(model, rough)
            resolved = found.trouble is None and not found.diagnostics["interpolated"]
            if resolved and (plan := given_plan(found)) is not None:
                return [plan]  # a grid sees every route, so nothing else can do better
    if chain.grid.steps * model.origin.numel() * model.dim > _GUIDE_NUMBERS:
        return []
    rough = replace(rough, tol=1.0)
    plan = Around(chain.grid.times[:1], model.origin.double()[None, None])
    with contextlib.suppress(*_UNSUITED):
        if model.event is not None:
            plan = _instantons(chain, rough)
        elif not model.linear:
            found = Gaussian("mode", halvings=0).run(model, rough)
            paths, complete = _paths(found)
            plan = Around(found.times, paths, complete=complete)
    if model.linear or model.event:
        return [plan]
    refined = plan.refined(chain)
    return [plan, refined, replace(refined, firmness=0.75)]


def _instantons(chain: Chain, settings: Settings) -> Around:
    """The most probable paths into the event's set, at tf or a likelier time of arrival."""
    model, problem, times = chain.model, chain.model.problem, chain.grid.times
    assert problem.event is not None and model.event is not None
    g, t0 = problem.event.g, times[0].to(model.device)
    gap = model.event(t0, model.origin[None])[0].abs().clamp(min=1e-3)
    fractions = [1.0] if model.reach is None else _ARRIVALS
    ends = dict.fromkeys(float(times[math.ceil(f * chain.grid.steps)]) for f in fractions)

    def pull(x: Tensor) -> Tensor:
        return 5e3 * (g(x).reshape(x.shape[:-1]) / gap).clamp(max=0) ** 2

    paths: list[Tensor] = []
    targets, least = [], torch.full_like(gap, torch.inf)
    complete, room = True, _GUIDE_NUMBERS // (64 * model.origin.numel() * model.dim)
    for end in ends:
        seen = problem.observations
        early = problem.replace(
            event=None,
            terminal=pull,
            t_span=(model.t_span[0], end),
            observations=None if seen is None else seen.between(-torch.inf, end),
        )
        with contextlib.suppress(*_UNSUITED):
            starts = None if paths else max(8, min(_EVENT_STARTS, room))
            found = Gaussian("mode", starts=starts, halvings=0).run(
                Model(early, like=model.precedent), settings
            )
            if (found.mode.action < least - 1).any():  # else the later path will serve
                routes, whole = _paths(found, ridges=False)  # `pull` has no real ridge
                complete &= whole
                paths.append(at_times(found.times, routes, times))
                targets += [end] * paths[-1].shape[1]
                least = least.minimum(found.mode.action)
    if not paths:
        raise ConvergenceError("No path into the event's set was found")
    return Around(times, torch.cat(paths, 1), targets=times.new_tensor(targets), complete=complete)
