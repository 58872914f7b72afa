"""The one file in which a long job keeps its state."""

import os
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import torch

from torch_pathint.errors import CheckpointError

FORMAT = 1
NAME = "checkpoint.pt"


def locate(place: str | os.PathLike[str]) -> Path:
    """The file itself, or the one in that folder."""
    path = Path(place)
    return path if path.is_file() else path / NAME


def write(path: Path, kind: str, state: dict[str, Any]) -> None:
    """Replace the file in one step, so that a kill at any moment leaves the old or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".writing-") as folder:
        with open(draft := Path(folder, NAME), "wb") as file:
            torch.save({"format": FORMAT, "kind": kind, **state}, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def read_any(path: Path | None, kind: str) -> dict[str, Any] | None:
    """The state, if there is a file."""
    return read(path, kind) if path and path.exists() else None


def read(path: Path, kind: str) -> dict[str, Any]:
    """The state, on the CPU. Nothing in the file is executed."""
    with path.open("rb") as file:
        try:
            if (bad := zipfile.ZipFile(file).testzip()) is not None:  # torch checks no checksums
                raise zipfile.BadZipFile(f"wrong checksum for {bad}")
            file.seek(0)
            state = torch.load(file, map_location="cpu", weights_only=True)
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
