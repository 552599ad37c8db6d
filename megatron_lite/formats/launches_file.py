"""launches.jsonl, which has one object for each launch of a run and for each rollback."""

import json
import os
import re
from datetime import datetime
from pathlib import Path
from typing import Any

from megatron_lite.formats.metrics_file import METRICS_FILE, read_metrics
from megatron_lite.runtime.atomic import write_text
from megatron_lite.runtime.errors import UserError

LAUNCHES_FILE = "launches.jsonl"
FORMAT_VERSION = 1
LAUNCH, ROLLBACK = "launch", "rollback"
# A kill leaves no time to write, so each entry starts with the outcome that a kill would leave.
UNFINISHED = "running or killed"

Entry = dict[str, Any]

_REQUIRED = {"kind": str, "number": int, "started": str, "step": int, "outcome": str}
_URL_SECRETS = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=[?&])([\w.-]+=)[^&\s]+")
_SECRET_VARIABLE = re.compile(r".*(TOKEN|KEY|SECRET|PASSWORD)")


def read_launches(folder: Path) -> list[Entry]:
    """Oldest first. A run that release 0.1.0 trained has none."""
    path, entries = folder / LAUNCHES_FILE, []
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else (), 1):
        if not line.strip():
            continue
        try:
            entry = dict(json.loads(line))
        except (ValueError, TypeError, RecursionError):
            entry = {}
        if (version := entry.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise UserError(
                f"{path}, line {number}: format_version is {version}, and this megatron_lite "
                f"reads version {FORMAT_VERSION}. Upgrade it."
            )
        if not all(isinstance(entry.get(key), kind) for key, kind in _REQUIRED.items()):
            raise UserError(
                f"{path}, line {number} is not a launch as `train` records it. Correct that line, "
                "or move the file away."
            )
        entries.append(entry)
    return entries


def write_launches(folder: Path, entries: list[Entry]) -> None:
    """Only the holder of the run folder's lock may write."""
    write_text(folder / LAUNCHES_FILE, "".join(json.dumps(entry) + "\n" for entry in entries))


def with_new_entry(folder: Path, kind: str, step: int, **details: Any) -> list[Entry]:
    """The folder's entries and one more. The caller has the lock, so no earlier launch is alive."""
    entries = read_launches(folder)
    if entries and entries[-1]["outcome"] == UNFINISHED:
        entries[-1] |= {"outcome": "killed", **_last_sign_of_life(folder, entries[-1])}
    number = 1 + max((entry["number"] for entry in entries if entry["kind"] == kind), default=0)
    entry = {"kind": kind, "number": number, "started": timestamp(), "step": step}
    return [*entries, entry | {"outcome": UNFINISHED, **details, "format_version": FORMAT_VERSION}]


def _last_sign_of_life(folder: Path, launch: Entry) -> Entry:
    path, last = folder / METRICS_FILE, {}
    for row, _ in read_metrics(path) if path.exists() else ():
        last = row
    if isinstance(last.get("time"), float) and last["time"] >= started_at(launch):
        return {"ended": timestamp(last["time"]), "last_step": last["iteration"]}
    return {}


def timestamp(seconds: float | None = None) -> str:
    moment = datetime.now() if seconds is None else datetime.fromtimestamp(seconds)
    return moment.astimezone().isoformat(timespec="milliseconds")


def started_at(entry: Entry) -> float:
    return datetime.fromisoformat(entry["started"]).timestamp()


def rollbacks(folder: Path) -> list[Entry]:
    return [entry for entry in read_launches(folder) if entry["kind"] == ROLLBACK]


def aside_folder(folder: Path, rollback: Entry) -> Path:
    return folder / f"rollback_{rollback['number']}"


def without_secrets(value: Any) -> Any:
    """A URL may hold a password or a signature, and a library's error may quote a token."""
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    if not isinstance(value, str):
        return value
    for name, secret in os.environ.items():
        if len(secret) >= 8 and _SECRET_VARIABLE.fullmatch(name):
            value = value.replace(secret, "***")
    return _URL_SECRETS.sub(r"\1***", value) if "://" in value else value
