"""Taking a run back to an earlier checkpoint in its own folder, without deleting anything.

The rollback is entered in launches.jsonl before a file moves, and each of its steps can be
repeated. So whoever takes the folder's lock next completes one that was killed.
"""

import logging
import os
import shutil
from contextlib import ExitStack
from pathlib import Path

from megatron_lite.config.parsing.stored import CONFIG_FILE, recorded_options
from megatron_lite.formats.checkpoint.format import folder_name
from megatron_lite.formats.checkpoint.store import Checkpoint, checkpoint_folders, stage_with
from megatron_lite.formats.launches_file import (
    LAUNCHES_FILE,
    ROLLBACK,
    UNFINISHED,
    Entry,
    aside_folder,
    read_launches,
    timestamp,
    with_new_entry,
    write_launches,
)
from megatron_lite.formats.metrics_file import METRICS_FILE, read_metrics
from megatron_lite.formats.output_record import EXPORT_FOLDER
from megatron_lite.formats.recipe_file import read_stages, recipe_of
from megatron_lite.monitoring.metrics import RUN_ID_FILE, read_run_id_in
from megatron_lite.runtime.atomic import atomic_file, sync, unused_name
from megatron_lite.runtime.errors import UserError, listed
from megatron_lite.runtime.locks import held
from megatron_lite.training.export import own_export
from megatron_lite.training.run_files import FINISHED_FILE, LOCK_FILE, LR_STATE_FILE, write_lr_state

logger = logging.getLogger(__name__)


def roll_back(folder: Path, step: int) -> Path | None:
    """The folder that holds what came after `step`, or None if nothing did."""
    folder = stage_with(folder, str(step))
    recipe = recipe_of(folder)
    if not checkpoint_folders(folder):
        raise UserError(f"{folder} holds no checkpoint. Name a run's --save folder.")
    with ExitStack() as stack:
        try:
            for each in filter(None, (recipe, folder)):
                stack.enter_context(held(each / LOCK_FILE, "the run folder", timeout=0))
        except TimeoutError:
            raise UserError(f"A job is writing to {folder}. Stop it, then roll back.") from None
        aside = complete_rollback(folder)
        checkpoints = checkpoint_folders(folder)
        if step not in checkpoints:
            nearest = sorted(checkpoints, key=lambda other: abs(other - step))
            raise UserError(
                f"{folder} has no checkpoint of step {step}. Pass --to with a step that has one. "
                f"The nearest are {listed(nearest)}."
            )
        Checkpoint(checkpoints[step]).verify(sizes_only=True)
        if recipe:
            aside = _set_later_stages_aside(recipe, folder.resolve()) or aside
            if step == max(checkpoints):  # The stage may then be changed, as any that is running.
                (folder / FINISHED_FILE).unlink(missing_ok=True)
        if step == max(checkpoints) and _end_of_step(folder / METRICS_FILE, step) is None:
            return aside
        entries = with_new_entry(folder, ROLLBACK, step, last_checkpoint=max(checkpoints))
        while os.path.lexists(aside_folder(folder, entries[-1])):
            entries[-1]["number"] += 1
        write_launches(folder, entries)
        return complete_rollback(folder)


def _set_later_stages_aside(recipe: Path, stage: Path) -> Path | None:
    """The last one first, so that a kill leaves the recipe at the end of some stage."""
    aside = None
    (recipe / FINISHED_FILE).unlink(missing_ok=True)
    for later in (recipe / name for name in reversed(read_stages(recipe))):
        if later.resolve() == stage:
            break
        if later.exists():
            aside = later.rename(unused_name(later, ".rollback"))
            logger.info("Kept the later stage %s aside as %s.", later.name, aside)
    return aside


def complete_rollback(folder: Path) -> Path | None:
    """Carry out the rollback that was entered last, unless it is done. The caller has the lock."""
    *earlier, entry = read_launches(folder) or [{}]
    if (entry.get("kind"), entry.get("outcome")) != (ROLLBACK, UNFINISHED):
        return None
    step, aside = entry["step"], aside_folder(folder, entry)
    aside.mkdir(exist_ok=True)
    # With these, `aside` is a run folder that can be plotted and branched from.
    for name in (METRICS_FILE, CONFIG_FILE, RUN_ID_FILE, LR_STATE_FILE):
        _copy_once(folder / name, aside)
    if not (aside / LAUNCHES_FILE).exists():
        write_launches(aside, earlier)

    if entry["last_checkpoint"] > step:
        _move(folder / FINISHED_FILE, aside)
        if own_export(folder / EXPORT_FOLDER):
            _move(folder / EXPORT_FOLDER, aside)
    for later, path in reversed(checkpoint_folders(folder).items()):
        if later > step:
            _move(path, aside)
    if (end := _end_of_step(folder / METRICS_FILE, step)) is not None:
        os.truncate(folder / METRICS_FILE, end)
    _cut_tensorboard(folder, aside, step, earlier)
    write_lr_state(folder, step, Checkpoint(folder / folder_name(step)).config.get("lr"))
    sync(aside)
    write_launches(folder, [*earlier, entry | {"outcome": "finished", "ended": timestamp()}])
    return aside


def _end_of_step(metrics: Path, step: int) -> int | None:
    """The offset at which the rows after `step` begin, if there are any."""
    offset = 0
    for row, end in read_metrics(metrics) if metrics.exists() else ():
        if row["iteration"] > step:
            return offset
        offset = end
    return None


def _cut_tensorboard(folder: Path, aside: Path, step: int, launches: list[Entry]) -> None:
    from megatron_lite.monitoring.sinks.tensorboard import event_files, take_back

    places = [folder / "tensorboard"]
    if named := recorded_options(folder).get("tensorboard_dir"):
        places += {Path(launch.get("working_directory", ""), named) for launch in launches or [{}]}
    run_id = read_run_id_in(folder)
    for place in places:
        for path in event_files(place, run_id) if run_id else ():
            _copy_once(path, aside / "tensorboard")
            take_back(path, step)


def _copy_once(path: Path, folder: Path) -> None:
    """A second copy could be of a file that the first attempt has already cut."""
    if path.exists() and not (folder / path.name).exists():
        with path.open("rb") as original, atomic_file(folder / path.name) as copy:
            shutil.copyfileobj(original, copy)


def _move(path: Path, folder: Path) -> None:
    if path.is_symlink():  # A relative link has one more level to climb.
        if not (folder / path.name).is_symlink():
            (folder / path.name).symlink_to(Path("..", path.readlink()))
        path.unlink()
    elif path.exists():
        path.rename(folder / path.name)
