"""The --save folder: claiming it, and the small files that stand beside the checkpoints."""

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from megatron_lite.config.parsing.stored import CONFIG_FILE, stored_values
from megatron_lite.config.train import TrainConfig
from megatron_lite.formats.checkpoint.housekeeping import DAMAGED_SUFFIX, remove_leftovers
from megatron_lite.formats.launches_file import LAUNCHES_FILE
from megatron_lite.formats.metrics_file import METRICS_FILE
from megatron_lite.formats.recipe_file import STAGES_FILE
from megatron_lite.monitoring.metrics import RUN_ID_FILE, read_run_id
from megatron_lite.monitoring.sinks.wandb import SENT_FILE
from megatron_lite.parallel.agreement import on_every_rank, on_first_rank
from megatron_lite.parallel.mesh import Mesh
from megatron_lite.runtime.atomic import hidden_name, set_aside, write_text
from megatron_lite.runtime.errors import UserError, describe_os_error
from megatron_lite.runtime.locks import held
from megatron_lite.runtime.output_guard import check_model_path, check_output
from megatron_lite.training.kept_exclusions import EXCLUSIONS_FILE
from megatron_lite.training.plan.start import Start
from megatron_lite.training.rollback import complete_rollback
from megatron_lite.training.run_files import FINISHED_FILE, LOCK_FILE, LR_STATE_FILE

LOCK_WAIT_SECONDS = 5  # for a job that was killed a moment ago to be gone
VISIBILITY_WAIT_SECONDS = 10  # for a network file system to show a new file

_PROBE = "probe"
_WRITTEN_HERE = (
    CONFIG_FILE,
    FINISHED_FILE,
    LAUNCHES_FILE,
    LR_STATE_FILE,
    RUN_ID_FILE,
    SENT_FILE,
    STAGES_FILE,
    EXCLUSIONS_FILE,
    _PROBE,
)


@contextmanager
def claimed(folder: Path, mesh: Mesh) -> Iterator[None]:
    """Hold the folder against other jobs. The system frees the lock when its process dies."""
    world = mesh.world
    probe = world.from_first(hidden_name(folder / _PROBE))

    def take() -> None:
        check_model_path(folder)
        with _as_save_problem(folder):
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(held(folder / LOCK_FILE, "the run folder", LOCK_WAIT_SECONDS))
            remove_leftovers(folder, _WRITTEN_HERE)
            _refuse_foreign_files(folder)
            complete_rollback(folder)
            probe.mkdir()

    with ExitStack() as stack:
        on_first_rank(mesh, take)
        on_every_rank(mesh, lambda: _write_into(probe, world.rank))
        if world.rank == 0:
            remove_leftovers(folder, _WRITTEN_HERE)
        yield


def _refuse_foreign_files(folder: Path) -> None:
    """--save may name a project's folder, with files of its own under the names that we write."""
    tests: dict[str, Callable[[Path], bool]] = {
        CONFIG_FILE: lambda path: "format_version" in _read_config(path),
        RUN_ID_FILE: lambda path: read_run_id(path) is not None,
        FINISHED_FILE: lambda _: False,  # Ours is empty, which the guard lets pass.
    }
    for name, is_ours in tests.items():
        kind = "the file of that name that `train` writes"
        check_output(
            folder / name, flag="--save", inputs=(), kind=kind, is_ours=is_ours, overwrite=True
        )


def _read_config(path: Path) -> dict[str, Any]:
    try:
        values = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError:
        return {}
    return values if isinstance(values, dict) else {}


def _write_into(probe: Path, rank: int) -> None:
    deadline = time.monotonic() + VISIBILITY_WAIT_SECONDS
    while True:
        with suppress(OSError):  # A listing, since a failed look-up by name is cached for longer.
            if probe in probe.parent.iterdir():
                break
        if time.monotonic() > deadline:
            raise UserError(
                f"{socket.gethostname()} does not see the --save folder {probe.parent} that rank 0 "
                "sees. Put it on a file system that all hosts share."
            )
        time.sleep(0.5)
    with _as_save_problem(probe.parent):
        (probe / str(rank)).write_text("written")


@contextmanager
def _as_save_problem(folder: Path) -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise UserError(
            f"Another job is writing to --save {folder}. Stop it, or choose another folder."
        ) from None
    except OSError as error:
        raise UserError(
            f"{socket.gethostname()} cannot write to --save {folder}: {describe_os_error(error)}"
        ) from None


def begin_run(folder: Path, config: TrainConfig, start: Start) -> None:
    for path in start.damaged:
        if path.parent == folder and os.path.lexists(path):
            set_aside(path, DAMAGED_SUFFIX)
    resolved = yaml.safe_dump(stored_values(config), sort_keys=False)
    if not start.is_own:
        _clear_earlier_attempt(folder, resolved)
    elif _is_annotated(folder / CONFIG_FILE):
        set_aside(folder / CONFIG_FILE)
    write_text(folder / CONFIG_FILE, resolved)
    (folder / FINISHED_FILE).unlink(missing_ok=True)


def _clear_earlier_attempt(folder: Path, resolved: str) -> None:
    """One that ended before its first checkpoint. Its files are kept unless this run repeats it."""
    config_file, metrics = folder / CONFIG_FILE, folder / METRICS_FILE
    if config_file.exists() and config_file.read_bytes() == resolved.encode():
        metrics.unlink(missing_ok=True)
        return
    for path in (config_file, metrics):
        if path.exists():
            set_aside(path)


def _is_annotated(path: Path) -> bool:
    """Whether someone has added to the stored config what rewriting it would lose."""
    if not path.exists():
        return False
    return path.read_bytes() != yaml.safe_dump(_read_config(path), sort_keys=False).encode()
