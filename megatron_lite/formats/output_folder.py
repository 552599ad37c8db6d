"""A converted model's folder: it appears complete, and replaces only files that we wrote."""

import filecmp
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron_lite.formats.output_record import (
    RECORD_FILE,
    Origin,
    OutputRecord,
    files_in,
    read_record,
    write_record,
)
from megatron_lite.runtime.atomic import scratch_directory, sync, unused_name
from megatron_lite.runtime.errors import UserError, listed, naming
from megatron_lite.runtime.output_guard import check_model_path, check_output

logger = logging.getLogger(__name__)


def check_folder(
    output: Path, inputs: Iterable[Path | str], *, overwrite: bool, flag: str = "--output"
) -> None:
    check_output(
        output,
        flag=flag,
        inputs=inputs,
        kind="a model that megatron_lite converted",
        is_ours=lambda folder: read_record(folder) is not None,
        overwrite=overwrite,
        is_folder=True,
    )
    target = output.resolve()
    check_model_path(target)
    if Path.cwd().is_relative_to(target) or os.path.ismount(target):
        raise UserError(
            f"{output} holds the working folder or is a mount point, so it cannot be replaced. "
            f"Choose a new folder in it as {flag}."
        )
    record = read_record(output)
    if record is None or record.format == "hf":
        return
    # A job can train on in a checkpoint's folder, and needs what we wrote there.
    if others := [name for name in files_in(output) if not record.is_as_written(output, name)]:
        raise UserError(
            f"{output} has been in use since it was converted: it holds {listed(others, 3)}. "
            f"It is never replaced. Choose another {flag}."
        )


@contextmanager
def writing_folder(
    output: Path, format: str, overwrite: bool, origin: Origin | None = None
) -> Iterator[Path]:
    """A scratch folder that becomes `output` when the block ends without an error."""
    check_folder(output, (), overwrite=overwrite)
    target = output.resolve()
    with naming(output), scratch_directory(target) as scratch:
        yield scratch
        write_record(scratch, format, origin)
        for entry in [*scratch.rglob("*"), scratch]:
            sync(entry)
        check_folder(output, (), overwrite=overwrite)  # Hours may have passed.
        if (record := read_record(target)) is None:
            scratch.rename(target)
        else:
            # Under a name that no clean-up takes, so that a kill loses none of the user's files.
            old = target.rename(unused_name(target, ".previous"))
            scratch.rename(target)
            sync(target.parent)
            _carry_over(old, record, target)
        sync(target.parent)


def _carry_over(old: Path, record: OutputRecord, new: Path) -> None:
    """Delete what we wrote in `old`, and move all else into `new`."""
    (old / RECORD_FILE).unlink(missing_ok=True)
    names = [name for name in files_in(old) if name in record.files]
    for name in names:
        if record.is_as_written(old, name) or _same_content(old / name, new / name):
            (old / name).unlink()
    folders = {old / folder for name in names for folder in Path(name).parents[:-1]}
    for folder in sorted(folders, reverse=True):
        if not any(folder.iterdir()):
            folder.rmdir()
    for path in sorted(old.iterdir(), reverse=True):  # NAME.previous first, so it keeps its name
        place = new / path.name
        if path.name in record.files or os.path.lexists(place):
            place = unused_name(place, ".previous")
            logger.warning("%s may hold your edits, so it is kept as %s.", path.name, place)
        path.rename(place)
    old.rmdir()


def _same_content(first: Path, second: Path) -> bool:
    return first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False)
