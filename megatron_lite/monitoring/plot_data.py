"""A run's metrics.jsonl as columns of numbers."""

import math
import os
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from megatron_lite.config.parsing.stored import recorded_options
from megatron_lite.formats.launches_file import Entry
from megatron_lite.formats.metrics_file import METRICS_FILE, read_metrics
from megatron_lite.formats.recipe_file import read_stages
from megatron_lite.monitoring.lineage import lineage, own_history
from megatron_lite.monitoring.reports import LAYER_STATS
from megatron_lite.monitoring.sinks.entry import flattened
from megatron_lite.runtime.errors import Problems, UserError, printable

_X_KEYS = {"samples": "consumed_samples", "tokens": "consumed_tokens", "time": "seconds_per_step"}
_KEYS = (
    "iteration",
    "loss",
    "valid_loss",
    "valid_bits_per_byte",
    "lr",
    "grad_norm",
    "loss_max",
    "grad_norm_max",
    "tokens_per_second",
    "peak_memory_gb",
    "max_expert_load",
    "idle_experts",
)
_SPIKE_STEPS = ("loss_max_step", "grad_norm_max_step")
EXPERT_LOADS = "expert_load_percent"


@dataclass(frozen=True)
class Run:
    label: str
    columns: dict[str, np.ndarray]  # each [points, 2]: the step, and the value
    expert_loads: dict[int, np.ndarray]  # by layer, [points, 1 + experts]: the step, and the loads
    launches: list[Entry]  # with those of the runs that it branched from
    options: dict[str, Any]  # of the latest launch
    stages: dict[str, int] = field(default_factory=dict)  # of a recipe: the steps before each

    def series(self, key: str, x_axis: str) -> tuple[np.ndarray, np.ndarray]:
        """Where on the x axis each of this key's values lies, and the values."""
        points = self.columns.get(key, np.empty((0, 2)))
        return self.places(points[:, 0], x_axis), points[:, 1]

    def places(self, steps: np.ndarray, x_axis: str) -> np.ndarray:
        if x_axis == "steps":
            return steps
        if _X_KEYS[x_axis] not in self.columns:
            raise UserError(f"{self.label} has logged no {_X_KEYS[x_axis]}. Pass --x-axis steps.")
        known, positions = self.columns[_X_KEYS[x_axis]].T
        if x_axis == "time":
            # A run that began at a checkpoint logged nothing before it: its first line is taken
            # to cover as many steps as its second.
            gaps = np.diff(known)
            first = min([known[0], *gaps[:1]])
            positions = np.cumsum(positions * np.concatenate([[first], gaps]))
        return np.interp(steps, known, positions, left=0)


def metrics_files(locations: Sequence[str]) -> list[Path]:
    """`locations` are run folders or metrics files."""
    return [path / METRICS_FILE if path.is_dir() else path for path in map(Path, locations)]


def read_runs(locations: Sequence[str], labels: Sequence[str] = ()) -> list[Run]:
    paths = metrics_files(locations)
    problems, runs = Problems(), []
    for path, label in zip(paths, labels or _labels(paths), strict=True):
        with problems.collect():
            if path.name == METRICS_FILE and read_stages(path.parent):
                runs.append(_read_recipe(path.parent, printable(label)))
                continue
            if not path.is_file():
                raise UserError(
                    f"{path} does not exist. Name a run's --save folder, or its {METRICS_FILE}."
                )
            history = lineage(path)
            options = recorded_options(path.parent) if path.name == METRICS_FILE else {}
            columns, loads = _read_columns(path, _rows(history.files))
            runs.append(Run(printable(label), columns, loads, history.launches, options))
    problems.raise_if_any()
    return runs


def _labels(paths: list[Path]) -> list[str]:
    """What is left of each run's path after the part that they all share."""
    places = [Path(os.path.abspath(p.parent if p.name == METRICS_FILE else p)) for p in paths]
    shared = os.path.commonpath([place.parent for place in places])
    return [str(place.relative_to(shared)) for place in places]


def _rows(files: list[tuple[Path, float]]) -> Iterator[dict[str, Any]]:
    for path, last_step in files:
        yield from (row for row, _ in read_metrics(path) if row["iteration"] <= last_step)


def _read_recipe(folder: Path, label: str) -> Run:
    """Its stages end to end. One with --finetune counts from 0 again, so it is moved along."""
    counters = ("iteration", "consumed_samples", "consumed_tokens")
    starts: dict[str, int] = {}
    launches: list[Entry] = []
    recorded = read_stages(folder)

    def rows() -> Iterator[dict[str, Any]]:
        reached = shift = dict.fromkeys(counters, 0)
        for name, options in recorded.items():
            if not (path := folder / name / METRICS_FILE).is_file():
                continue
            history = lineage(path) if not starts else own_history(path)
            shift = reached if options.get("finetune") else shift
            own = [launch["step"] for launch in own_history(path).launches]
            starts[name] = shift["iteration"] + min(own, default=0)
            moved = (at | {"step": at["step"] + shift["iteration"]} for at in history.launches)
            launches.extend(at for at in moved if at["step"] != starts[name])
            for row in _rows(history.files):
                reached = {key: row.get(key, 0) + shift[key] for key in counters}
                spikes = (key for key in _SPIKE_STEPS if isinstance(row.get(key), int))
                yield row | reached | {key: row[key] + shift["iteration"] for key in spikes}

    columns, loads = _read_columns(folder, rows())
    return Run(label, columns, loads, launches, recorded_options(folder / [*starts][-1]), starts)


def _read_columns(
    path: Path, rows: Iterable[dict[str, Any]]
) -> tuple[dict[str, np.ndarray], dict[int, np.ndarray]]:
    points: dict[str, array] = defaultdict(lambda: array("d"))
    loads: dict[int, list[list[int]]] = defaultdict(list)
    for row in rows:
        for layer, each in _expert_loads(row.get(EXPERT_LOADS)):
            if not loads[layer] or len(loads[layer][0]) == 1 + len(each):
                loads[layer].append([row["iteration"], *each])
        values = {key: row.get(key) for key in (*_KEYS, *_X_KEYS.values())}
        # A blend repeats its pattern, so every tenth step can have the same, untypical corpora.
        values["loss"] = row.get("loss_avg") or values["loss"]
        for key in ("loss_by_corpus", "valid_loss_by_corpus", "tasks", *LAYER_STATS):
            values |= {printable(name): each for name, each in flattened(key, row.get(key)).items()}
        for key, value in values.items():
            step = row.get(f"{key}_step", row["iteration"])  # A spike stands where it happened.
            if isinstance(value, int | float) and math.isfinite(value) and isinstance(step, int):
                points[key].extend((step, value))
    if not {"loss", "valid_loss"} & points.keys():
        raise UserError(f"{path} holds no loss yet. A run writes one every --log-interval steps.")
    columns = {key: np.array(pairs).reshape(-1, 2) for key, pairs in points.items()}
    return columns, {layer: np.array(rows, float) for layer, rows in loads.items()}


def _expert_loads(by_layer: object) -> Iterator[tuple[int, list[int]]]:
    for layer, loads in by_layer.items() if isinstance(by_layer, dict) else ():
        is_list = isinstance(loads, list) and {type(load) for load in loads} == {int}
        if is_list and layer.isdecimal():
            yield int(layer), loads
