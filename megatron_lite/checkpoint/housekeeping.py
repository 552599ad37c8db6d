"""Removing and setting aside checkpoints. Only the holder of the run folder's lock calls these."""

import itertools
import shutil
from pathlib import Path

from megatron_lite.checkpoint.store import checkpoint_folders
from megatron_lite.runtime.atomic import PARTIAL_SUFFIX

DAMAGED_SUFFIX = ".damaged"


def prune(run_folder: Path, keep_last: int, keep_every: int | None) -> None:
    for iteration, folder in list(checkpoint_folders(run_folder).items())[:-keep_last]:
        if keep_every is None or iteration % keep_every:
            # Renamed first, so that a kill cannot leave half a checkpoint under a real name.
            doomed = folder.rename(folder.with_name(f".{folder.name}{PARTIAL_SUFFIX}"))
            shutil.rmtree(doomed)


def remove_leftovers(run_folder: Path) -> None:
    """Delete what a killed job was writing."""
    for path in run_folder.glob(f".*{PARTIAL_SUFFIX}"):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def set_aside(path: Path, suffix: str = DAMAGED_SUFFIX) -> Path:
    names = (f"{path.name}{suffix}{number or ''}" for number in itertools.count())
    return path.rename(next(path.with_name(n) for n in names if not path.with_name(n).exists()))
