"""What a policy costs, and how far that is from the optimum."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_pathint.control.cost_to_go import CostToGo
from torch_pathint.control.loop import GROUP, ClosedLoop, Paths, first_grid, policy_term
from torch_pathint.control.mppi import MPPI
from torch_pathint.control.task import ControlProblem, Policy, checked_control, model_of
from torch_pathint.errors import DivergenceError, ReliabilityWarning
from torch_pathint.model.model import Model
from torch_pathint.model.rounding import precise, require_resolved
from torch_pathint.model.schedule import Schedule
from torch_pathint.model.term import Term
from torch_pathint.numerics.arrays import check_size, count
from torch_pathint.numerics.derivatives import autograd_available
from torch_pathint.numerics.noise import resolve_seed
from torch_pathint.particles.rollout import COMPILE_FROM

_MAX_STEPS = 2**13
_MAX_WORK = 2**29  # paths x steps x coordinates
_TABLE = 128  # breaks of a policy, beyond which landing on each would be most of the work
_KEPT_NUMBERS = 2**25  # spent on output times that were not asked for


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The expected cost of a policy, and some of its paths."""

    cost: Tensor  # (*batch,), differentiable
    cost_error: Tensor  # (*batch,): about one standard deviation
    times: Tensor  # (K,), float64
    paths: Tensor  # (K, n, *batch, d)
    controls: Tensor  # (K, n, *batch, m), after any clamp
    dt: float  # the longest step of those paths


class Gap(NamedTuple):
    """By how much a policy's cost exceeds the optimum. Each field is `(*batch,)`."""

    gap: Tensor
    error: Tensor
    ess: Tensor  # the effective share of the paths; below about 0.05 the gap is understated


@autograd_available()
def evaluate(
    task: ControlProblem,
    policy: Policy,
    n: int = 10_000,
    *,
    dt: float | None = None,
    times: Any = None,
    scheme: str | None = None,
    seed: int | None = None,
    compile: bool | None = None,
) -> Evaluation:
    """The mean cost of `n` paths under any policy `(t, x) -> (..., m)`, with its gradient.

    With `dt`, the control is held over steps of that length, and the work is fixed. With None the
    cost is for continuous feedback, and its error covers the step. `MPPI` brings its own `dt`.
    `compile` is as for `simulate`.

    >>> task = ControlProblem(terminal_cost=lambda x: x**2 / 2, start=[1.0], t_span=(0, 1))
    >>> result = evaluate(task, lambda t, x: -x / (2 - t), seed=0)
    >>> bool(abs(result.cost - (1 / 4 + math.log(2) / 2)) < 4 * result.cost_error)
    True
    """
    n, seed = count("n", n, least=2), resolve_seed(seed)
    model = model_of(task, times)
    model = model if _solver(policy) else precise(model, model.schedule.step_length(dt))
    width = n * model.batch.numel() * (model.dim + 2 * task.controls)

    def outputs(loop: ClosedLoop) -> Tensor:
        if model.schedule.outputs is not None:
            return model.schedule.outputs
        even = model.schedule.grid(loop.chain.dt)
        return even.plot_times(_KEPT_NUMBERS // width)

    def nodes(loop: ClosedLoop) -> Tensor:
        return loop.grid.nodes(outputs(loop) + 1e-3 * loop.grid.lengths.min())

    def measure(loop: ClosedLoop, merge: int) -> tuple[Paths, Tensor]:
        work = n * model.origin.numel() * loop.grid.steps * merge  # merged runs share their noise
        fast = (work >= COMPILE_FROM if compile is None else compile) and not _solver(policy)
        keep = {0, *nodes(loop).tolist()} if merge == 1 else {0}
        check_size("The stored paths", len(keep) * width, "Ask for fewer `times` or paths.")
        paths = loop.run(n, seed, keep=keep, merge=merge, compile=fast)
        return paths, paths.scored_cost()

    loop, paths, costs, error = _limit(task, model, policy, dt, scheme, measure)
    temperature, x = task.temperature.to(costs), model.confine(paths.x)
    last = loop.units.clamp(
        checked_control(loop.acting(loop.times[-1], x[-1]), x[-1], task.controls)
    )
    kept = torch.cat([nodes(loop), torch.tensor([0, loop.grid.steps])]).unique()
    rows = torch.searchsorted(kept, nodes(loop))
    cost = loop.guard((temperature * costs.mean(0)).to(model.stated))
    controls = torch.cat([paths.u, last[None]])[rows]
    error = (temperature.detach() * error).to(model.stated)
    x, controls = (loop.guard_paths(value.to(model.stated)) for value in (x[rows], controls))
    return Evaluation(cost, error, outputs(loop), x, controls, loop.chain.dt)


@autograd_available()
@torch.no_grad()
def optimality_gap(
    task: ControlProblem,
    policy: Policy,
    n: int = 4096,
    *,
    dt: float | None = None,
    seed: int | None = None,
) -> Gap:
    """How much more a policy costs than the best one, measured without solving the problem.

    The optimal policy is the guide whose importance weights w are all equal. Any other costs
    lambda (log E w - E log w) more. A route that the policy never takes stays unseen, and with
    `control_bounds` the comparison is with the unbounded optimum.

    >>> task = ControlProblem(terminal_cost=lambda x: x**2 / 2, start=[1.0], t_span=(0, 1))
    >>> bool(optimality_gap(task, lambda t, x: -x / (2 - t), seed=0).gap < 1e-3)
    True
    """
    n, seed = GROUP * math.ceil(count("n", n, least=2 * GROUP) / GROUP), resolve_seed(seed)

    def measure(loop: ClosedLoop, merge: int) -> tuple[Paths, Tensor]:
        paths = loop.run(n, seed, grouped=True, keep={0}, merge=merge)
        return paths, paths.gaps()

    _, paths, gaps, error = _limit(task, model_of(task), policy, dt, None, measure, floor=1e-3)
    temperature = task.temperature.to(gaps)
    return Gap(temperature * gaps.mean(0).clamp(min=0), temperature * error, paths.ess())


def extrapolated(coarse: Tensor, fine: Tensor) -> Tensor:
    """Samples for dt = 0, from those on the same Brownian paths at two steps."""
    return torch.where(coarse.isfinite() & fine.isfinite(), 2 * fine - coarse, fine)


def standard_error(samples: Tensor) -> Tensor:
    return (samples.detach().std(0) / math.sqrt(len(samples))).nan_to_num(math.inf, math.inf)


def _solver(policy: Policy) -> bool:
    """Whether the policy is one of the library's methods, which are neither traced nor compiled."""
    return isinstance(policy, MPPI) or isinstance(getattr(policy, "__self__", None), CostToGo)


@torch.no_grad()
def _marked(policy: Term) -> Tensor:
    """The policy's breaks, less those of a long table that follows a smooth curve closely."""
    breaks, x = policy.breaks, policy.probe.x[0, :1] + 0.37
    if len(breaks) <= _TABLE or policy.slivers:
        return breaks
    times = torch.cat([breaks, breaks.new_tensor(policy.probe.t_span)]).unique().unfold(0, 2, 1)
    u = policy.along(times.mean(1).to(x.device), x.expand(len(times), *x.shape)).flatten(1)
    return breaks[~(u.diff(dim=0).abs() <= 0.01 * (u.amax(0) - u.amin(0))).all(1).cpu()]


def _limit(
    task: ControlProblem,
    model: Model,
    policy: Policy,
    dt: float | None,
    scheme: str | None,
    measure: Callable[[ClosedLoop, int], tuple[Paths, Tensor]],
    floor: float = 0,
) -> tuple[ClosedLoop, Paths, Tensor, Tensor]:
    """The finest loop and its paths; samples of a quantity, for dt = 0 if it is None; their error.

    Holding the control errs to first order. Two grids remove that, and a third shows what is left.
    """
    if not callable(policy):
        raise TypeError("`policy` must be a function or a module: `lambda t, x: ...`")
    dt = model.schedule.step_length(policy.dt if dt is None and isinstance(policy, MPPI) else dt)
    require_resolved(model, dt, "the task")
    held = None if dt is None else model.schedule.grid(dt).times.to(model.device)
    term = None if _solver(policy) else policy_term(task, model, policy, held)
    if dt is None and term is not None:  # the steps must also resolve how the policy varies in time
        term.breaks = _marked(term)
        model.schedule = Schedule(
            model.problem, model.probe, [*model.moving, term], model.schedule.outputs
        )
    grid = first_grid(model, 16) if dt is None else model.schedule.grid(dt)
    loop = ClosedLoop(task, model, policy, grid, scheme, term)
    if dt is not None:
        paths, samples = measure(loop, 1)
        return loop, paths, samples, standard_error(samples)
    while True:
        coarse, loop = loop, loop.halved()
        finest = loop.halved()
        try:
            with torch.no_grad():
                roughest = measure(coarse, 4)[1]
            middle = measure(loop, 2)[1]
            paths, samples = measure(finest, 1)
        except DivergenceError:
            if 2 * finest.grid.steps > _MAX_STEPS:
                raise
            continue
        samples = extrapolated(middle, samples)
        change = (samples - extrapolated(roughest, middle)).detach()
        bias, noise = change.mean(0).abs().nan_to_num(0, 0) / 3, standard_error(samples)
        wanted = noise + floor + 1e-5 * samples.detach().mean(0).abs()
        settled = not ((bias > wanted / 2) | (standard_error(change) > 2 * wanted)).any()
        work = 2 * finest.grid.steps * paths.x[0].numel()
        if settled or 2 * finest.grid.steps > _MAX_STEPS or work > _MAX_WORK:
            if not settled:
                message = f"The work limit came first: the step's error is about {bias.max():.2g}"
                warnings.warn(message, ReliabilityWarning, stacklevel=3)
            return finest, paths, samples, noise.hypot(bias)
