"""The one file in which a long job keeps its state."""

import os
import pickle
import tempfile
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from torch_pathint.errors import CheckpointError

FORMAT = 1
NAME = "checkpoint.pt"
_NUMPY: list[Any] = [np.ndarray, np.dtype, bytes]  # what rebuilds NumPy's numbers and text
_NUMPY += [np.zeros(1).__reduce__()[0], np.float64(0).__reduce__()[0]]
_NUMPY += {type(np.dtype(code)) for code in np.typecodes["All"] if code not in "OV"}


def locate(place: str | os.PathLike[str]) -> Path:
    """The file itself, or the one in that folder."""
    path = Path(place)
    return path if path.is_file() else path / NAME


def write(path: Path, kind: str, state: dict[str, Any]) -> None:
    """Replace the file in one step, so that a kill at any moment leaves the old or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".writing-") as folder:
        with open(draft := Path(folder, NAME), "w+b") as file:
            try:
                torch.save({"format": FORMAT, "kind": kind, **state}, file)
                _load(file)
            except (pickle.PickleError, AttributeError, TypeError) as error:
                raise CheckpointError(
                    f"{path} was not written: the state holds an object that could not be read "
                    "back without running code. Keep a module's extra state, and any names, to "
                    "tensors, NumPy arrays, numbers, text, lists and dictionaries"
                ) from error
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def _load(file: IO[bytes]) -> Any:
    file.seek(0)
    hosts = torch.serialization.get_safe_globals()  # leaving the block would withdraw these too
    with torch.serialization.safe_globals([part for part in _NUMPY if part not in hosts]):
        return torch.load(file, map_location="cpu", weights_only=True)


def read_any(path: Path | None, kind: str) -> dict[str, Any] | None:
    """The state, if there is a file."""
    return read(path, kind) if path and path.exists() else None


def read(path: Path, kind: str) -> dict[str, Any]:
    """The state, on the CPU. Nothing in the file is executed."""
    with path.open("rb") as file:
        try:
            if (bad := zipfile.ZipFile(file).testzip()) is not None:  # torch checks no checksums
                raise zipfile.BadZipFile(f"wrong checksum for {bad}")
            state = _load(file)
        except Exception as error:
            raise CheckpointError(
                f"{path} is damaged, or is no checkpoint. Restore it, or use another folder"
            ) from error
    if not isinstance(state, dict) or state.get("kind") != kind:
        raise CheckpointError(f"{path} is not a checkpoint of a {kind}. Use another folder")
    if state.get("format") != FORMAT:
        raise CheckpointError(
            f"{path} has format {state.get('format')}, and this release reads {FORMAT}. Upgrade "
            "torch_pathint"
        )
    return state
