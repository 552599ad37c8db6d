"""Where a run's history is logged, which launches it came from, and how runs' options differ."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron_lite.config.options import flag, shown
from megatron_lite.formats.launches_file import (
    LAUNCH,
    Entry,
    aside_folder,
    read_launches,
    rollbacks,
    started_at,
    without_secrets,
)
from megatron_lite.formats.metrics_file import METRICS_FILE
from megatron_lite.monitoring.metrics import read_run_id_in
from megatron_lite.runtime.errors import printable

logger = logging.getLogger(__name__)


@dataclass
class Lineage:
    # Oldest first: a metrics file, and the last of its steps that counts.
    files: list[tuple[Path, float]] = field(default_factory=list)
    launches: list[Entry] = field(default_factory=list)  # those whose steps are in the history


def lineage(metrics: Path) -> Lineage:
    """A branch's history begins with its parent's, up to the step that it was loaded from."""
    if metrics.name != METRICS_FILE:
        return Lineage([(metrics, math.inf)])
    found, seen, last = Lineage(), set(), math.inf
    folder: Path | None = metrics.parent
    while folder is not None and folder.resolve() not in seen:
        seen.add(folder.resolve())
        launches = _surviving(read_launches(folder))
        found.files.insert(0, (folder / METRICS_FILE, last))
        found.launches[:0] = [launch for launch in launches if launch["step"] < last]
        if not launches or not launches[0]["step"]:
            break
        last, folder = min(last, launches[0]["step"]), _parent_folder(folder, launches[0])
    return found


def own_history(metrics: Path) -> Lineage:
    """Without the parent's."""
    return Lineage([(metrics, math.inf)], _surviving(read_launches(metrics.parent)))


def _surviving(entries: list[Entry]) -> list[Entry]:
    """Whatever resumes from a step, or rolls back to it, replaces the launches from there on."""
    launches: list[Entry] = []
    for entry in entries:
        while launches and launches[-1]["step"] >= entry["step"]:
            launches.pop()
        if entry["kind"] == LAUNCH:
            launches.append(entry)
    return launches


def _parent_folder(folder: Path, launch: Entry) -> Path | None:
    parent = launch.get("parent") or {}
    if not parent.get("run_id"):  # It was no run of ours.
        return None
    recorded = Path(parent["path"]).parent
    moved_along = Path(os.path.normpath(folder / os.path.relpath(recorded, launch["save"])))
    if recorded == Path(launch["save"]):  # Release 0.1.0 trained the steps before this launch.
        return None
    for place in (moved_along, recorded):
        if read_run_id_in(place) == parent["run_id"]:
            for rollback in rollbacks(place):  # The parent may have left those steps behind since.
                if rollback["step"] < launch["step"] and started_at(rollback) > started_at(launch):
                    place = aside_folder(place, rollback)
                    break
            if (place / METRICS_FILE).is_file():
                return place
    logger.warning("%s is drawn without its parent, which is no longer in %s.", folder, recorded)
    return None


def differing_options(runs: Sequence[Mapping[str, Any]]) -> dict[str, list[str]]:
    """By flag, each run's value. An option that a run did not record counts as no difference."""
    differences = {}
    for name in dict.fromkeys(name for options in runs for name in options):
        known = [options[name] for options in runs if name in options]
        if name != "save" and any(value != known[0] for value in known):
            values = (without_secrets(options.get(name, "?")) for options in runs)
            differences[flag(name)] = [printable(shown(value)) for value in values]
    return differences
