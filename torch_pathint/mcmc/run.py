"""One run of the chains on one time grid: warm-up, draws, the log and the checkpoint."""

import contextlib
import math
from pathlib import Path
from typing import Any

import torch

from torch_pathint.errors import CheckpointError
from torch_pathint.mcmc.kernel import CALL, Move, State
from torch_pathint.mcmc.result import Verdict, judge
from torch_pathint.mcmc.tally import Tally
from torch_pathint.numerics.arrays import check_size
from torch_pathint.numerics.processes import ALONE, Processes
from torch_pathint.reporting import checkpoints
from torch_pathint.reporting.board import Board
from torch_pathint.reporting.progress import progress_bar

KIND = "path sampler"
MAX_WORK = 3e10  # sites x evaluations of the action, where the number of draws was left open
_SAVE_WORK = 2e9  # between checkpoints
_FITS = (0.0, 0.1, 0.25, 0.5)  # the shares of warm-up after which masses are fitted
_FIRST_DRAWS = 64


class Run:
    def __init__(
        self,
        moves: list[Move],
        state: State,
        tally: Tally,
        warmup: int,
        processes: Processes = ALONE,
    ) -> None:
        self.moves, self.state, self.tally, self.warmup = moves, state, tally, warmup
        self.action, self.stream = moves[0].action, moves[0].stream
        self.sweeps, self.goal, self.processes = 0, _FIRST_DRAWS, processes
        self.whole = tally  # of all processes, when the chains were last judged

    @property
    def work(self) -> float:
        """That of the busiest process."""
        own = sum(move.memory["work"] for move in self.moves) * (self.state.x.numel() + CALL)
        return max(self.processes.collect(own))

    def sweep(self) -> None:
        """Each kernel once."""
        fits, gain = [round(share * self.warmup) for share in _FITS], 0.0
        if self.sweeps < self.warmup:
            gain = 1 / (1 + (self.sweeps - max(k for k in fits if k <= self.sweeps)) / 10)
        for move in self.moves:
            if self.sweeps in fits:
                move.fit(self.state)
            if self.sweeps == self.warmup:
                move.freeze()
            self.state = move(self.state, gain)
        if self.sweeps >= self.warmup:
            self.tally.add(self.state.x)
        self.sweeps += 1

    def complete(
        self,
        draws: int | None,
        ess: float,
        progress: bool | None = False,
        log_dir: Path | None = None,
        path: Path | None = None,
        settings: dict[str, Any] | None = None,
    ) -> Verdict:
        """Sweep until there are `draws` or, with None, until the chains converge with that ESS."""
        board, saved = Board(self.processes.only_first(log_dir), self.sweeps + 1), self.work
        bar = progress_bar(None, f"{self.state.x.shape[1]} chains", progress, initial=self.sweeps)
        with contextlib.closing(board), bar:
            board.hyperparameters(settings or {}, ["ess", "r_hat"])
            while True:
                self.goal = draws or self.goal
                check_size(
                    "The traces",
                    40 * self.goal * self.state.x[0, ..., 0].numel(),
                    "Take fewer `draws`.",
                )
                bar.total = self.warmup + self.goal
                while len(self.tally) < self.goal:
                    self.sweep()
                    bar.update()
                    if board.writer is not None:
                        self._log(board)
                    if self.sweeps % 4 == 0 and self.work > saved + _SAVE_WORK:
                        if log_dir is not None and len(self.tally) >= 8:
                            self._judge(board)
                        saved = self._save(path, settings)
                verdict = self._judge(board)
                growth = min(4.0, MAX_WORK / self.work)
                if verdict.converged.all():
                    growth = min(growth, ess / float(verdict.ess.min()))
                if draws or growth <= 1.1:
                    self._save(path, settings)
                    return verdict
                self.goal = math.ceil(self.goal * growth * 1.1)

    def _log(self, board: Board) -> None:
        x, figures = self.state.x, {}
        for k, move in enumerate(self.moves):
            figures[f"acceptance/{k}"] = move.report()["acceptance"]
        for name, rows in self.tally.memory["observed"].items():
            figures[f"observables/{name}"] = float(rows[-1].mean()) if rows else math.nan
        board.scalars(
            self.sweeps, mean=float(x.mean()), mean_square=float(x.square().mean()), **figures
        )

    def _judge(self, board: Board) -> Verdict:
        self.whole = self.tally.joined(self.processes)
        verdict = judge(self.whole)
        board.scalars(self.sweeps, ess=float(verdict.ess.min()), r_hat=float(verdict.r_hat.max()))
        board.flush()
        return verdict

    def _save(self, path: Path | None, settings: dict[str, Any] | None) -> float:
        if path is not None:
            share = {
                "state": tuple(self.state),
                "fingerprint": self._fingerprint(self.state.x),
                "random": self.stream.get_state(),
                "moves": [move.memory for move in self.moves],
                "tally": self.tally.memory,
            }
            shares = self.processes.collect(share)
            state = {
                "sweeps": self.sweeps,
                "goal": self.goal,
                "settings": settings,
                "shares": shares,
            }
            self.processes.from_first(lambda: checkpoints.write(path, KIND, state))
        return self.work

    def _fingerprint(self, x: torch.Tensor) -> torch.Tensor:
        """Sums that change with any function or datum of the problem, and their scales."""
        action, model = self.action, self.action.model
        amplitude = model.diffusion.along(action.clock[:, 0], x)
        parts = [action.residuals(x)[1], action.node_costs(x), amplitude, action.fixed, action.free]
        parts += [action.margin(x)] if model.event else []
        parts += [model.record.along(action.clock[:, 0], x)] if model.record else []
        parts += [function(x) for function in self.tally.observables.values()]
        flat = [part.double().flatten().cpu() for part in parts]
        weighted = [part @ (2 + torch.arange(len(part)).double().sin()) for part in flat]
        return torch.stack(
            [torch.stack(weighted), torch.stack([part.abs().sum() for part in flat])]
        )

    def resume(self, stored: dict[str, Any], path: Path, settings: dict[str, Any]) -> None:
        for name, value in settings.items():
            if (before := stored["settings"][name]) != value:
                raise CheckpointError(
                    f"{path} was made with {name}={before}. Use another `checkpoint_dir`"
                )
        device, share = self.action.model.device, stored["shares"][self.processes.rank]
        moved = torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.to(device), share)
        state, before = State(*moved["state"]), share["fingerprint"]
        own = self._fingerprint(state.x) if state.x.shape == self.state.x.shape else before[:0]
        if own.shape != before.shape or not ((own - before).abs() <= 1e-6 * before[1]).all():
            raise CheckpointError(
                f"{path} was made for another problem. Use another `checkpoint_dir`"
            )
        self.state, self.sweeps, self.goal = state, stored["sweeps"], stored["goal"]
        self.stream.set_state(share["random"])
        self.tally.memory = moved["tally"]
        for move, memory in zip(self.moves, moved["moves"], strict=True):
            move.memory = memory
