"""`train`: a run with its log, its progress bar and its checkpoint."""

import contextlib
import functools
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from torch_pathint.control import losses, storage
from torch_pathint.control.cost_to_go import CostToGo
from torch_pathint.control.loop import ClosedLoop, first_grid, policy_term
from torch_pathint.control.task import ControlProblem, model_of
from torch_pathint.control.trainer import Check, Trainer
from torch_pathint.errors import CheckpointError, UnsupportedProblemError
from torch_pathint.model.rounding import require_resolved
from torch_pathint.nn.policies import LinearPolicy, NeuralPolicy
from torch_pathint.numerics.arrays import check_size, count, one_of, positive
from torch_pathint.numerics.derivatives import autograd_available
from torch_pathint.numerics.host import require_trainable
from torch_pathint.numerics.noise import global_seed, resolve_seed
from torch_pathint.numerics.processes import Processes
from torch_pathint.reporting import checkpoints
from torch_pathint.reporting.board import Board
from torch_pathint.reporting.plots import plot_paths
from torch_pathint.reporting.progress import progress_bar

Folder = str | os.PathLike[str] | None
_STEADY = "cross_entropy"  # the loss that needs no derivatives, and keeps routes in balance


@autograd_available()
@torch.enable_grad()
def train(
    task: ControlProblem,
    policy: nn.Module | None = None,
    steps: int | None = None,
    *,
    loss: str | CostToGo | None = None,
    batch: int = 64,
    lr: float | None = None,
    dt: float | None = None,
    warm_start: bool = True,
    check_every: int = 100,
    seed: int | None = None,
    log_dir: Folder = None,
    checkpoint_dir: Folder = None,
    progress: bool | None = None,
    distributed: bool = False,
) -> nn.Module:
    """Train a policy in place, and return it with its best weights, clamped to any bounds.

    Args:
        policy: any module `(t, x) -> (..., m)`. None is a new `tp.nn.NeuralPolicy`.
        steps: optimiser updates in all, those of a resumed run included. None is 2,000, or
            fewer once the measured gap stays below 0.1% of the cost of the control.
        loss: "adjoint_matching", "relative_entropy", "log_variance", "cross_entropy", or
            "regression" on the default `CostToGo`, or on one that is passed here. None is the
            first, or "cross_entropy" if a cost or the dynamics jumps. With bounds, or fewer
            controls than coordinates, a trial of 100 steps decides between those two.
        batch: paths for each update.
        lr: Adam's peak rate. None is the policy's `learning_rate` if it has one, or else 0.003.
        dt: the longest step. None starts from 32 steps, and halves them whenever that matters.
        warm_start: first copy the Gaussian approximation's feedback, if it beats the policy.
        check_every: steps between measurements of the cost and the gap, and between checkpoints.
        log_dir: a folder for TensorBoard.
        checkpoint_dir: a folder for `load_policy`. If it has a checkpoint, the run resumes.
        distributed: whether the processes of a `torchrun` share each batch. The first does the
            writing, and all return the same policy.

    >>> task = ControlProblem(terminal_cost=lambda x: x**2 / 2, start=[1.0], t_span=(0, 1))
    >>> policy = train(task, steps=100, seed=0)
    >>> round(policy(0.0, torch.ones(1)).item(), 1)
    -0.5
    """
    model, most = model_of(task), count("steps", 2000 if steps is None else steps, least=0)
    check_every, dt = count("check_every", check_every), model.schedule.step_length(dt)
    require_resolved(model, dt, "the task")
    path = None if checkpoint_dir is None else checkpoints.locate(checkpoint_dir)
    model.require_shared(processes := Processes.of(distributed))
    stored = processes.from_first(lambda: checkpoints.read_any(path, storage.KIND))
    seed = stored["settings"]["seed"] if stored and seed is None else resolve_seed(seed)
    seed, log_dir = processes.collect(seed)[0], processes.only_first(log_dir)
    if policy is None:
        with torch.device("cpu") as cpu, global_seed(seed, cpu):
            policy = NeuralPolicy(model.dim, task.controls, task.t_span).to(model.origin)
    policy = storage.unclamped(policy)
    require_trainable("policy", policy)
    if isinstance(policy, LinearPolicy) and policy.t_span != task.t_span:
        raise ValueError(
            f"`policy` is for t_span={policy.t_span}, not {task.t_span}; make a new one"
        )

    grid = first_grid(model, 32) if dt is None else model.schedule.grid(dt)
    term = policy_term(task, model, policy.eval(), grid.times.to(model.device))
    loop = ClosedLoop(task, model, policy, grid, term=term)
    contenders = _contenders(loss, loop)
    batch = count("batch", batch, least=2)
    numbers = 2 * losses.PARTS * batch * model.origin.numel() * grid.steps
    check_size("A draw of paths", numbers, "Use a smaller `batch` or a longer `dt`.", 2**28)
    lr = positive("lr", getattr(policy, "learning_rate", 3e-3) if lr is None else lr)
    settings: dict[str, Any] = {"batch": batch, "lr": lr, "dt": dt, "seed": seed}
    trainer, names = Trainer(loop, batch, lr, seed, dt is None, processes), list(contenders)
    raced = list(contenders.values())
    contenders |= {_STEADY: losses.LOSSES[_STEADY]} if loss is None else {}
    if stored and path:
        name = stored["settings"]["loss"] if stored["settings"]["loss"] in contenders else names[0]
        _require_same(stored, path, loop, policy, settings | {"loss": name})
        trainer.load_state_dict(stored)
    else:
        trainer.prepare(warm_start)
        name = names[trainer.race(raced) if len(raced) > 1 else 0]
    settings["loss"] = name

    described = {"policy": storage.describe(policy), "control_bounds": task.control_bounds}
    board = Board(log_dir, trainer.step + bool(stored))
    bar = progress_bar(
        None, name, processes.only_first(progress, False), total=most, initial=trainer.step
    )

    def finished() -> bool:
        return trainer.step >= most or (steps is None and trainer.optimal)

    def check() -> None:
        found, step = trainer.check(), trainer.step
        if loss is None and trainer.setbacks >= 2 and settings["loss"] != _STEADY:
            settings["loss"] = _STEADY
            trainer.retreat()
        board.scalars(step, cost=found.cost, gap=found.gap, ess=found.ess, dt=trainer.loop.chain.dt)
        if finished() or (step // check_every).bit_count() <= 1:  # drawing is slow
            board.figure(step, "paths", lambda: _figure(found))
        bar.set_postfix(cost=found.cost, gap=found.gap, refresh=False)
        board.flush()
        if path is not None:
            identity = storage.identity(task, model, found.paths.x)
            state = described | {"task": identity, "settings": settings} | trainer.state_dict()
            processes.from_first(lambda: checkpoints.write(path, storage.KIND, state))

    with contextlib.closing(board), bar:
        shown = {"seed": str(seed), "dt": dt or "auto", "policy": type(policy).__name__}
        board.hyperparameters(settings | shown | {"steps": most}, ["cost", "gap", "ess"])
        if not stored:
            check()
        while not finished():
            first = trainer.step
            stop = min(most, first + check_every - first % check_every)
            for step, (value, norm) in enumerate(
                trainer.advance(contenders[settings["loss"]], stop), first + 1
            ):
                board.scalars(step, loss=value, gradient_norm=norm)
                bar.update()
            check()
    policy.load_state_dict(trainer.best)
    policy.zero_grad()
    return storage.clamped(policy, task.control_bounds).eval()


def _contenders(loss: str | CostToGo | None, loop: ClosedLoop) -> dict[str, losses.Loss]:
    if loss == "regression":
        loss = CostToGo(loop.task, tol=0.03, seed=0)
    if isinstance(loss, CostToGo):
        return {"regression": functools.partial(losses.regression, loss.control)}
    one_of("loss", loss, (None, *losses.LOSSES, "regression"))
    if loop.term and loop.term.traits.thresholds and loop.term.discontinuous:
        if loss not in (None, "relative_entropy"):
            raise UnsupportedProblemError(
                'A parameter of `policy` moves a jump, which only `loss="relative_entropy"` follows'
            )
        loss = "relative_entropy"
    if loss == "adjoint_matching" and loop.rough:
        raise UnsupportedProblemError(
            "Adjoint matching needs derivatives, and cannot see a jump in a cost or in the "
            'dynamics. Use `loss="cross_entropy"`'
        )
    names = [loss or (_STEADY if loop.rough else "adjoint_matching")]
    if loss is None and (loop.units.bounds or not loop.model.full_rank):
        names.append(_STEADY)
    return {name: losses.LOSSES[name] for name in names}


def _require_same(
    stored: dict[str, Any],
    path: Path,
    loop: ClosedLoop,
    policy: nn.Module,
    settings: dict[str, Any],
) -> None:
    remedy = "Use another `checkpoint_dir`; to build on its weights, start from `load_policy`"
    if not storage.same_task(stored["task"], loop.task, loop.model):
        raise CheckpointError(f"{path} was trained on another task. {remedy}")
    storage.policy_for(stored, path, policy)
    for name, value in settings.items():
        if (before := stored["settings"][name]) != value:
            raise CheckpointError(f"{path} was trained with {name}={before!r}. {remedy}")


def _figure(found: Check) -> Any:
    series = {"x": found.paths.x, "u": found.paths.u}
    arrays = {name: v.flatten(1, -2)[:, ::21][:, :25].cpu().numpy() for name, v in series.items()}
    return plot_paths(found.times.numpy(), arrays)
