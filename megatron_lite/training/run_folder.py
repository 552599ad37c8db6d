"""The --save folder: claiming it, and the small files that stand beside the checkpoints."""

import logging
import socket
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import yaml

from megatron_lite.checkpoint.housekeeping import remove_leftovers, set_aside
from megatron_lite.config.options import flatten
from megatron_lite.config.train import TrainConfig
from megatron_lite.convert.sources import find_megatron
from megatron_lite.parallel.agreement import on_every_rank, on_first_rank
from megatron_lite.parallel.mesh import Mesh
from megatron_lite.runtime.atomic import PARTIAL_SUFFIX, write_text
from megatron_lite.runtime.errors import UserError
from megatron_lite.runtime.locks import held
from megatron_lite.training.monitoring.sinks.jsonl import FILE_NAME as METRICS_FILE
from megatron_lite.training.start import LR_STATE_FILE, Start

logger = logging.getLogger(__name__)

CONFIG_FILE, FINISHED_FILE = "config.yaml", "finished"
CONFIG_VERSION = 1
LOCK_WAIT_SECONDS = 5  # for a job that was killed a moment ago to be gone
VISIBILITY_WAIT_SECONDS = 10  # for a network file system to show a new file


@contextmanager
def claimed(folder: Path, mesh: Mesh) -> Iterator[None]:
    """Hold the folder against other jobs. The system frees the lock when its process dies."""
    world = mesh.world
    probe = folder / world.from_first(f".probe-{uuid.uuid4().hex}{PARTIAL_SUFFIX}")

    def take() -> None:
        with _as_save_problem(folder):
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(held(folder / ".lock", "the run folder", LOCK_WAIT_SECONDS))
            remove_leftovers(folder)
            probe.mkdir()

    with ExitStack() as stack:
        on_first_rank(mesh, take)
        on_every_rank(mesh, lambda: _write_into(probe, world.rank))
        if world.rank == 0:
            remove_leftovers(folder)
        yield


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
            f"{socket.gethostname()} cannot write to --save {folder}: {error.strerror}. "
            "Choose another folder."
        ) from None


def begin_run(folder: Path, config: TrainConfig, start: Start) -> None:
    _set_aside_damaged(folder, start.damaged)
    values = {"format_version": CONFIG_VERSION, **flatten(config)}
    if config.tokenizer.tokenizer_type == "NullTokenizer":  # There the flag leaves out the EOD.
        values["vocab_size"] -= 1
    resolved = yaml.safe_dump(values, sort_keys=False)
    if not start.is_own:
        _clear_earlier_attempt(folder, resolved)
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
            logger.warning("Kept the earlier %s as %s.", path, set_aside(path, ".previous").name)


def _set_aside_damaged(folder: Path, damaged: Mapping[Path, str]) -> None:
    for path in damaged:
        if path.parent == folder and path.exists():
            logger.warning("Kept %s aside as %s.", path, set_aside(path).name)


def write_lr_state(folder: Path, iteration: int, lr: float | None) -> None:
    """As in Megatron-DeepSpeed, `lr` is the --lr flag. Nothing reads it back."""
    if not find_megatron(folder):  # There the file is Megatron's.
        write_text(folder / LR_STATE_FILE, yaml.safe_dump({"iteration": iteration, "lr": lr}))


def is_finished(folder: str | None) -> bool:
    """The last checkpoint comes before the closing evaluation and the export; this comes after."""
    return folder is not None and Path(folder, FINISHED_FILE).exists()


def mark_finished(folder: Path) -> None:
    """Tells a launch script not to requeue."""
    write_text(folder / FINISHED_FILE, "")
