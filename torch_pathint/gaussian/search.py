"""The search for all minima of the action that matter."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torch_pathint.errors import NonFiniteError
from torch_pathint.gaussian.action import Action, StepExpansion, before
from torch_pathint.gaussian.extended import Extended
from torch_pathint.gaussian.newton import minimise
from torch_pathint.model.model import check_finite
from torch_pathint.numerics.matrices import diagonal, dot, eye, mv, negative_part, root
from torch_pathint.numerics.noise import generator
from torch_pathint.numerics.resampling import take

STARTS = 8
MAX_STARTS = 256
MAX_NUMBERS = 2**26  # nodes x paths x batch x d^2
_NEGLIGIBLE = 14.0  # in log Z
_SAME = 1e-3  # squared distance between two sequences of unit noises


def resting(action: Action) -> StepExpansion:
    """The expansion about the path that stays at the start."""
    origin = action.model.origin
    x = origin.double().expand(action.grid.steps + 1, 1, *origin.shape)
    return action.expand(x, torch.zeros_like(x))


def search(
    action: Action, rest: StepExpansion, starts: int | None, stiffest: float
) -> tuple[StepExpansion, Tensor]:
    """Distinct minima, heaviest first, and which of the `(n, *batch)` places really hold one.

    With `starts=None` the number of first guesses doubles until it is 8 for each minimum found,
    unless the minima are stiffer than `stiffest`, which shows that the grid is too coarse.
    """
    model = action.model
    room = max(1, MAX_NUMBERS // path_numbers(action))
    single = model.linear or model.deterministic
    count = starts or (1 if single else min(STARTS, room))
    x = _guesses(action, rest, 0, count)
    found, real = _distinct(action, *minimise(action, x, torch.zeros_like(x)))
    if not model.linear and (not real[0].all() or (not single and misfits(action, found))):
        found, real = _add(action, found, real, _tracked(action))
    if not real[0].all():
        _check_values(action, x)
    while (
        not (starts or single)
        and 2 * count <= min(2 * STARTS * len(real) - 1, MAX_STARTS, room)
        and (found.stiffness * real).max() <= stiffest
    ):
        found, real = _add(action, found, real, _guesses(action, rest, count, 2 * count))
        count *= 2
    return found, real


def misfits(action: Action, found: StepExpansion) -> bool:
    """Whether the first path's noise and residuals are far larger than chance would make them."""
    model, seen = action.model, action.model.likelihood
    chi_squared = dot(found.p[:, 0], mv(found.noise[:, 0], found.p[:, 0])).sum(0)
    if seen is None:
        return bool((chi_squared > (25 if model.weights else _SAME)).any())
    if seen.gaussian:
        fit = seen.log_peak - seen(found.x[action.grid.observed, :1])
        chi_squared = chi_squared + 2 * fit.sum((0, 1))
    values = seen.seen.sum((0, 1, -1))
    return bool((chi_squared > values + 6 * (2 * values).sqrt()).any())


def path_numbers(action: Action) -> int:
    """The size of one matrix per node and batch member."""
    return (action.grid.steps + 1) * action.model.origin.numel() * action.model.dim


def _add(
    action: Action, found: StepExpansion, real: Tensor, guesses: Tensor
) -> tuple[StepExpansion, Tensor]:
    x, p = torch.cat([found.x, guesses], 1), torch.cat([found.p, torch.zeros_like(guesses)], 1)
    return _distinct(action, *minimise(action, x, p))


def _guesses(action: Action, rest: StepExpansion, first: int, last: int) -> Tensor:
    """First guesses number `first` to `last - 1`, the same for every call.

    Guess 0 stays at the start. Guess 1 ignores the drift and goes where the costs want it. The
    others are mirrored pairs of smooth noise paths, of 1, 2 and 4 times the typical size.
    """
    model, d, x = action.model, action.model.dim, rest.x
    if last == 1:
        return x
    still = before(x.new_zeros(()), eye(x).expand_as(rest.transition[1:]))
    driftless = replace(rest, transition=still, offset=0 * x)
    greedy = x + driftless.chain(rest.curvature + negative_part(rest.curvature)).mean

    shape = (MAX_STARTS + last, 4, *[1] * len(model.batch), d)
    z = torch.randn(shape, generator=generator(0, torch.device("cpu")), dtype=x.dtype).to(x.device)
    index = torch.arange(max(first, 2), last, device=x.device)
    size = (1 - 2 * (index % 2)) * 2 ** ((index // 2 - 1) % 3)
    z = z[index // 2]
    z = z * z.square().mean(1, keepdim=True).rsqrt() * size.view(-1, *[1] * (z.ndim - 1))
    frequency = math.pi * x.new_tensor([0.5, 1.5, 2.5])
    fraction = (action.times - model.t_span[0]) / model.span
    waves = math.sqrt(2) * (fraction[:, None] * frequency).sin() / frequency
    noise = torch.einsum("kj,nj...->kn...", waves, z[:, 1:])
    spread = torch.add(*rest.ends.noise.chunk(2)).sum(0)
    wander = mv(root(spread), noise) + diagonal(model.start.cov).sqrt() * z[:, 0]
    return model.confine(torch.cat([torch.cat([x, greedy], 1)[:, first:], x + wander], 1))


def _tracked(action: Action) -> Tensor:
    """The extended filter's path, which follows unstable and chaotic dynamics."""
    return Extended(action.model, action.grid, action.euler).run(explain=False).x


def _check_values(action: Action, x: Tensor) -> None:
    """Name the function that is NaN on the first guesses, if that is why they failed."""
    model = action.model
    for term in (model.drift, model.diffusion.term, model.potential, model.terminal):
        if term is not None:
            last = slice(-1, None) if term is model.terminal else slice(-1)
            times, values = action.times[last], term.along(action.times[last], x[last])
            k = int(values.isnan().flatten(1).any(1).int().argmax())
            check_finite(term.name, values[k].nan_to_num(math.nan), float(times[k]), x[last][k])
    if model.likelihood is not None and model.likelihood.term is not None:
        bad = model.likelihood(x[action.grid.observed]).isnan().flatten(1).any(1).cpu()
        if bad.any():
            name, t = model.likelihood.term.name, model.likelihood.times[bad][0]
            raise NonFiniteError(f"`{name}` returned NaN at t = {t:.10g}; make it defined there")


def duplicates(found: StepExpansion, real: Tensor) -> Tensor:
    """Which paths `(n, *batch)` repeat an earlier real one."""
    repeated = torch.zeros_like(real)
    for k in range(1, len(real)):
        change = found.p[:, :k] - found.p[:, k : k + 1]
        distance = dot(change, mv(found.noise[:, :k], change)).sum(0)
        repeated[k] = ((distance < _SAME) & real[:k]).any(0)
    return repeated


def _distinct(action: Action, found: StepExpansion, real: Tensor) -> tuple[StepExpansion, Tensor]:
    if len(real) == 1:
        return found, real
    log_z = torch.where(real, found.log_volume - found.action, -torch.inf)
    real = real & ~duplicates(found, real) & (log_z > log_z.amax(0) - _NEGLIGIBLE)
    # A member without a minimum keeps its first path, for callers that accept failure.
    order = torch.where(real, -log_z, torch.inf).argsort(dim=0, stable=True)
    order = order[: max(1, int(real.sum(0).max()))]
    real = take(real, order)
    return select(action, found, torch.where(real, order, order[:1])), real


def select(action: Action, found: StepExpansion, order: Tensor) -> StepExpansion:
    """The expansion about the paths `order` `(n, *batch)`."""
    index = order[..., None].expand(len(found.x), *order.shape, found.x.shape[-1])
    return action.expand(found.x.gather(1, index), found.p.gather(1, index))
