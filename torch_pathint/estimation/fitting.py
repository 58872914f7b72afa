"""`fit`: maximum likelihood, or the posterior's mode, through any method's log Z."""

import contextlib
import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_pathint.errors import (
    CheckpointError,
    ConvergenceError,
    ReliabilityWarning,
    UnsupportedProblemError,
)
from torch_pathint.estimation.objective import FAILURES, MAX_HESSIAN, Objective, Quick
from torch_pathint.estimation.parameters import Parameters
from torch_pathint.estimation.result import Fit
from torch_pathint.estimation.search import Search
from torch_pathint.mcmc.method import PathMCMC
from torch_pathint.numerics.arrays import count, one_of
from torch_pathint.numerics.arrays import positive as above_zero
from torch_pathint.numerics.derivatives import autograd_available
from torch_pathint.numerics.noise import resolve_seed
from torch_pathint.posterior import Method, Settings
from torch_pathint.reporting import checkpoints
from torch_pathint.reporting.board import Board
from torch_pathint.reporting.progress import progress_bar
from torch_pathint.solving import Default

KIND = "fit"
_ROUGH_TOL = 0.3  # until the search is near its end
_CHECK_TOL = 0.05
_BIAS = 1.0  # of an approximate log Z, from which the fit is not reliable
Folder = str | os.PathLike[str] | None


@autograd_available()
def fit(
    build: Any,
    start: Mapping[str, Any] | None = None,
    *,
    positive: Iterable[str] = (),
    method: Method | None = None,
    log_prior: Callable[..., Tensor] | None = None,
    dt: float | None = None,
    scheme: str | None = None,
    tol: float = 0.01,
    check: bool = True,
    max_steps: int = 500,
    strict: bool = True,
    seed: int | None = None,
    compile: bool | None = None,
    progress: bool | None = None,
    log_dir: Folder = None,
    checkpoint_dir: Folder = None,
) -> Fit:
    """The parameters that maximise log Z + `log_prior`, with their standard errors.

    Args:
        build: a function of the parameters, as tensors, that returns a `Problem` or a list of
            them. Or the problems themselves, whose own parameters are then fitted in place.
        start: a first guess for each argument of `build`: a number or an array.
        positive: the names of those that must stay above zero.
        method: None is the default of `solve`. Beyond one dimension a nonlinear problem is first
            fitted with `Gaussian()`, and the default takes over only if it disagrees.
        log_prior: takes the same arguments as `build`.
        check: whether the default method checks an approximate log Z at the end.
        max_steps, strict: a search that has not converged by then raises, or else warns.
        dt, scheme, tol, seed, compile, progress: as for `solve`.
        log_dir, checkpoint_dir: for TensorBoard, and to resume from.

    >>> from torch_pathint import Observations, Problem
    >>> seen = Observations([1, 2, 3, 4], [1.0, 0.0, 3.0, 2.0], std=0)
    >>> found = fit(lambda s: Problem(None, s, [0.0], (0, 4), observations=seen), {"s": 1.0})
    >>> round(float(found.params["s"]) ** 2, 3)
    3.0
    """
    one_of("scheme", scheme, (None, "euler", "heun"))
    if not isinstance(method, Method | None):
        raise TypeError(f"`method` must be None or an instance such as `Grid()`, not {method!r}")
    if isinstance(method, PathMCMC):
        raise UnsupportedProblemError("`PathMCMC` gives no log Z. Use `method=None`")
    parameters = Parameters(build, start, positive)
    settings = Settings(dt, scheme, above_zero("tol", tol), resolve_seed(seed), compile, progress)
    objective = Objective(parameters, method or Quick(), settings, log_prior)
    path = None if checkpoint_dir is None else checkpoints.locate(checkpoint_dir)
    shapes = [(name, list(value.shape)) for name, value in parameters.first.items()]
    u, steps = _resumed(path, parameters, shapes)
    rough = replace(objective, settings=replace(settings, tol=max(tol, _ROUGH_TOL)))
    rough.hold(u)
    _check_gradient(rough, u)

    board, bar = Board(log_dir, steps + 1), progress_bar(None, "fit", progress, initial=steps)

    def report(step: int, u: Tensor, loss: float, gradient: Tensor) -> None:
        values = parameters.natural(u)
        named = {f"params/{n}": float(v) for n, v in parameters.named(values).items() if not v.ndim}
        board.scalars(step, loss=loss, gradient_norm=float(gradient.norm()), **named)
        bar.set_postfix(loss=f"{loss:.6g}", refresh=False)
        bar.update()
        if path is not None:
            checkpoints.write(path, KIND, {"shapes": shapes, "values": values, "steps": step})

    search = Search(rough, u, count("max_steps", max_steps, least=0), report, steps)
    with contextlib.closing(board), bar:
        board.hyperparameters({"method": repr(method), "tol": tol}, ["loss"])
        search.descend()
        search.objective = objective
        converged = search.minimise()
        objective.hold(search.u)
        exact = _exact(objective, search.u) if check and objective.approximate else None
        free = method is None and converged
        if exact and free and search.moved_by(exact):
            search.objective, search.pairs = exact, []
            converged = search.minimise()
            exact.hold(search.u)
    trouble = _trouble(search, converged, exact, method is not None)
    found = Fit.of(search, exact, converged, trouble)
    if strict and not converged:
        raise ConvergenceError(f"{found}\nWith `strict=False` this is a warning")
    if trouble is not None:
        warnings.warn(trouble, ReliabilityWarning, stacklevel=3)
    return found


def _resumed(path: Path | None, parameters: Parameters, shapes: Any) -> tuple[Tensor, int]:
    if (stored := checkpoints.read_any(path, KIND)) is None:
        return torch.zeros_like(parameters.origin), 0
    if stored["shapes"] != shapes or (stored["values"][parameters.positive] <= 0).any():
        raise CheckpointError(
            f"{path} has other parameters, or another order. Use another `checkpoint_dir`"
        )
    return parameters.unconstrained(stored["values"]), stored["steps"]


def _check_gradient(objective: Objective, u: Tensor) -> None:
    """Find the parameters that `build` turns into plain numbers, and so hides from autograd."""
    if objective.sampled:
        objective.blind |= objective.parameters.read_as_numbers(u)
    if objective.sampled or objective.parameters.in_place:
        return
    (here, gradient), h = objective(u), 1e-3
    named = objective.parameters.named(torch.eye(len(u), dtype=torch.float64)[:MAX_HESSIAN])
    for name, columns in named.items():
        direction = torch.zeros_like(u)
        direction[:MAX_HESSIAN] = columns.reshape(len(columns), -1).sum(1)
        up, down = (objective.value(u + sign * h * direction) for sign in (1, -1))
        found, claimed = (up - down) / (2 * h), float(gradient @ direction)
        bend = abs(up + down - 2 * here)
        if math.isfinite(found) and abs(found - claimed) > (
            0.05 * abs(found) + 0.02 + (bend + objective.roughness) / h
        ):
            objective.blind.add(name)


def _exact(objective: Objective, u: Tensor) -> Objective | None:
    """The objective of the default method, if that has a reliable answer."""
    settings = replace(objective.settings, tol=max(objective.settings.tol, _CHECK_TOL))
    exact = Objective(objective.parameters, Default(), settings, objective.log_prior)
    exact.blind = objective.parameters.read_as_numbers(u) & objective.blind
    with contextlib.suppress(*FAILURES):
        exact.hold(u)
        if all(post.reliable.all() for post in exact.posts):
            return exact
    return None


def _trouble(search: Search, converged: bool, exact: Objective | None, given: bool) -> str | None:
    objective = search.objective
    if not converged and (names := objective.parameters.vanished(search.u)):
        return f"log Z has no maximum: it grows as {names[0]!r} goes to zero. Give a `log_prior`"
    if not converged:
        return (
            f"The fit has not converged after {search.steps} steps. Try other first guesses, "
            "`positive`, a `log_prior`, or more `max_steps`"
        )
    if given and exact and abs(bias := objective.log_z - exact.log_z) > _BIAS + 3 * exact.error:
        return (
            f"The method's log Z is off by {bias:.3g}, so the estimates may be biased too. Use "
            "`method=None`"
        )
    return next((post.trouble for post in objective.posts if post.trouble), None)
