"""Removing and setting aside checkpoints. Only the holder of the run folder's lock calls these."""

import logging
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from megatron_lite.formats.checkpoint.format import (
    KEEP_MARK,
    MANIFEST,
    ROLLING_MARK,
    Manifest,
    read_manifest,
)
from megatron_lite.formats.checkpoint.store import checkpoint_folders
from megatron_lite.formats.source import Progress
from megatron_lite.runtime.atomic import PARTIAL_SUFFIX, hidden_name, remove_abandoned, unused_name
from megatron_lite.runtime.errors import UserError, describe_os_error, listed

logger = logging.getLogger(__name__)

DAMAGED_SUFFIX = ".damaged"


def last_good(run_folder: Path, now: Progress) -> Path | None:
    """The newest checkpoint from which training went on to apply a step.

    A newer one may hold the weights of a run that has diverged.
    """
    later = now
    for folder in reversed(checkpoint_folders(run_folder).values()):
        if manifest := _manifest_if_complete(folder):
            if later.has_applied_a_step_since(manifest.progress):
                return folder
            later = manifest.progress
    return None


def prune(
    run_folder: Path, keep_last: int | None, keep_every: int | None, spare: Path | None = None
) -> None:
    """Delete the rolling checkpoints before the newest, and what --keep-last does not keep."""
    folders = checkpoint_folders(run_folder)
    # A link is the user's, and so is what it leads to.
    steps = [s for s, f in folders.items() if not f.is_symlink() and (f / MANIFEST).exists()]
    steps = [step for step in steps if not (folders[step] / KEEP_MARK).exists()]
    rolling = [step for step in steps if (folders[step] / ROLLING_MARK).exists()]
    asked_for = [step for step in steps if step not in rolling]
    surplus = asked_for[:-keep_last] if keep_last else []
    for step in rolling + [step for step in surplus if not keep_every or step % keep_every]:
        folder = folders[step]
        try:
            if step < max(folders) and folder != spare:
                _delete(folder)
        except OSError as error:
            logger.warning("%s could not be deleted: %s", folder, describe_os_error(error))


def _delete(folder: Path) -> None:
    """Only the manifest tells which files we wrote, so without it nothing is deleted."""
    if (manifest := _manifest_if_complete(folder)) is None:
        return
    ours = {MANIFEST, ROLLING_MARK, *manifest.files}
    files = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    if others := sorted({path.relative_to(folder).as_posix() for path in files} - ours):
        kept = unused_name(folder, ".kept")
        for name in others:
            (kept / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).rename(kept / name)
        logger.info("Moved what was added to %s to %s: %s", folder, kept.name, listed(others))
    # Renamed first, so that a kill cannot leave half a checkpoint under a real name.
    shutil.rmtree(folder.rename(hidden_name(folder)))


def _manifest_if_complete(folder: Path) -> Manifest | None:
    try:
        return read_manifest(folder)
    except (UserError, OSError):
        return None


def remove_leftovers(run_folder: Path, names: Iterable[str] = ()) -> None:
    """Delete the checkpoints, and the files of these names, that a killed job was writing.

    Other commands and other programs may keep scratch files here too.
    """
    ours = "|".join([r"iter_\d+", *map(re.escape, names)])
    for path in run_folder.glob(f".*{PARTIAL_SUFFIX}"):
        if re.fullmatch(rf"\.({ours})(\.[0-9a-f]{{8}})?", path.stem):
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)
    remove_abandoned(run_folder)
