"""What a long job shows in TensorBoard."""

import math
import os
from collections.abc import Callable, Iterable
from typing import Any


class Board:
    """A log in `folder`, or nothing if that is None. It replaces any events from `step` on."""

    def __init__(self, folder: str | os.PathLike[str] | None, step: int) -> None:
        self.writer: Any = None
        if folder is not None:
            from torch.utils.tensorboard import SummaryWriter  # slow to import

            self.writer = SummaryWriter(os.fspath(folder), purge_step=step)

    def hyperparameters(self, values: dict[str, Any], metrics: Iterable[str]) -> None:
        """`add_hparams` would put these in a run of their own, away from the curves."""
        if self.writer is not None:
            from torch.utils.tensorboard.summary import hparams

            for summary in hparams(values, dict.fromkeys(metrics, 0)):
                self.writer.file_writer.add_summary(summary)

    def scalars(self, step: int, **values: float) -> None:
        for name, value in values.items():
            if self.writer is not None and math.isfinite(value):
                self.writer.add_scalar(name, value, step)

    def figure(self, step: int, name: str, draw: Callable[[], Any]) -> None:
        if self.writer is not None:
            self.writer.add_figure(name, draw(), step, close=False)

    def flush(self) -> None:
        if self.writer is not None:
            self.writer.flush()

    def close(self) -> None:
        if self.writer is not None:
            self.writer.close()
