"""Samples files: reading anyone's, and growing our own so that a stopped job loses one batch."""

import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_lite.evaluation.output_files import OutputFiles
from megatron_lite.evaluation.rows import read_rows
from megatron_lite.runtime.atomic import write_json, write_text
from megatron_lite.runtime.errors import UserError, naming, suggest
from megatron_lite.runtime.locks import held

VERSION = 1
START_AFRESH = "Choose another --output, or pass --overwrite to discard them."


def read_samples(source: str, task_ids: Collection[str]) -> dict[str, list[str]]:
    """Each task's completions, in the file's order."""
    completions: dict[str, list[str]] = {}
    for row in read_rows(source):
        task_id = row.task_id()
        if task_id not in task_ids:
            ids = list(task_ids)
            raise UserError(
                f"{row.place}: --problems has no task {task_id}; its tasks run from {ids[0]} to "
                f"{ids[-1]}.{'' if task_id.isdecimal() else suggest(task_id, ids)}"
            )
        completions.setdefault(task_id, []).append(row.text("completion", or_number=True))
    return completions


def json_lines(rows: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def sample_name(task_id: str, number: int) -> str:
    return f"{task_id} {number}"


@dataclass
class SavedSamples:
    files: OutputFiles | None  # None keeps them in memory alone
    rows: dict[str, dict[str, Any]]  # by sample_name

    def add(self, rows: dict[str, dict[str, Any]]) -> None:
        self.rows |= rows
        if self.files:
            self.files.discard_scores()
            with naming(self.files.samples), self.files.samples.open("ab") as file:
                file.write(json_lines(rows.values()).encode())
                file.flush()
                os.fsync(file.fileno())

    def put_in_order(self, names: Iterable[str]) -> None:
        """So that the file does not show how it was batched, or where it was stopped."""
        self.rows = {name: self.rows[name] for name in names} | self.rows
        if self.files:
            write_text(self.files.samples, json_lines(self.rows.values()))


@contextmanager
def open_saved_samples(
    files: OutputFiles | None, settings: dict[str, Any], *, overwrite: bool
) -> Iterator[SavedSamples]:
    """The saved samples, if `settings` (all that they depend on) made them."""
    if files is None:
        yield SavedSamples(None, {})
        return
    path, lock = files.samples, files.samples.with_name(f".{files.samples.name}.lock")
    with ExitStack() as stack:
        try:
            stack.enter_context(held(lock, "another job", timeout=0))
        except TimeoutError:
            raise UserError(f"Another job is writing {path}. Choose another --output.") from None
        stack.callback(lock.unlink, missing_ok=True)
        if overwrite:
            files.discard_scores()
            path.unlink(missing_ok=True)
        if path.exists():
            _check_same_settings(path, files.settings, settings)
        else:
            write_json(files.settings, {"version": VERSION} | settings)
        yield SavedSamples(files, _complete_rows(path) if path.exists() else {})


def _check_same_settings(path: Path, settings_path: Path, settings: dict[str, Any]) -> None:
    try:
        saved = json.loads(settings_path.read_bytes())
        if saved["version"] > VERSION:
            raise UserError(f"{settings_path} is from a newer megatron_lite. Upgrade to resume it.")
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise UserError(
            f"{path} holds samples, but no sound {settings_path.name} says how they were made. "
            + START_AFRESH
        ) from None
    changes = [
        f"{name} {saved.get(name)} (now {value})"
        for name, value in settings.items()
        if saved.get(name) != value
    ]
    if changes:
        raise UserError(f"{path} holds samples made with {', '.join(changes)}. {START_AFRESH}")


def _complete_rows(path: Path) -> dict[str, dict[str, Any]]:
    *lines, unfinished = path.read_bytes().split(b"\n")
    rows = {}
    for number, line in enumerate(lines, start=1):
        try:
            row = json.loads(line)
            rows[sample_name(row["task_id"], row["sample"])] = row
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{path}, line {number} is damaged. Delete that line.") from None
    os.truncate(path, path.stat().st_size - len(unfinished))  # A kill can cut the last line short.
    return rows
