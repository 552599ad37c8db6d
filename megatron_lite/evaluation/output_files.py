"""The files of `evaluate --output`, and which existing ones it may replace."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_lite.evaluation.config import EvaluateConfig
from megatron_lite.runtime.errors import UserError
from megatron_lite.runtime.output_guard import check_output

_MOST_BYTES = 16 << 20  # of scores, settings or one row


@dataclass(frozen=True)
class OutputFiles:
    scores: Path
    samples: Path
    settings: Path
    verdicts: Path

    def discard_scores(self) -> None:
        """For when the samples that they are of change."""
        self.scores.unlink(missing_ok=True)
        self.verdicts.unlink(missing_ok=True)


def output_files(config: EvaluateConfig) -> OutputFiles | None:
    if not config.output:
        return None
    scores = Path(config.output).expanduser()
    stem = scores.name.removesuffix(".json")
    kinds = ("samples.jsonl", "settings.json", "verdicts.jsonl")
    return OutputFiles(scores, *(scores.parent / f"{stem}.{kind}" for kind in kinds))


def check_output_files(files: OutputFiles, config: EvaluateConfig) -> None:
    inputs = list(filter(None, [*config.problems, config.samples, config.prompting.shots_from]))

    def check(path: Path, kind: str, is_ours: Callable[[Path], bool], replace: bool = True) -> None:
        kind = f"an evaluation's {kind}"
        check_output(
            path, flag="--output", inputs=inputs, kind=kind, is_ours=is_ours, overwrite=replace
        )

    generates = config.scores_samples and not config.samples
    # Saved samples have settings, which are compared before anything is replaced.
    owns_samples = generates or _is_same_file(config.samples, files.samples)
    goes_on = owns_samples and files.samples.exists()
    replace = config.overwrite or goes_on or _repeats(config, _object_in(files.scores))
    check(files.scores, "scores", _is_scores, replace)
    if config.scores_samples:
        check(files.verdicts, "verdicts", _is_verdicts)
    if generates:
        check(files.settings, "settings", _is_settings)
        check(files.samples, "samples", lambda path: _is_samples(path, files.settings))
    elif not owns_samples and _is_samples(files.samples, files.settings):
        raise UserError(
            f"{files.scores} belongs to the samples in {files.samples}, which this evaluation does "
            "not score. Choose another --output."
        )


def _repeats(config: EvaluateConfig, scores: dict[str, Any]) -> bool:
    """Whether these scores are of the same task, and of the same run, model or samples."""
    if scores.get("task") != config.task:
        return False
    if config.samples:
        return _is_same_file(config.samples, Path(str(scores.get("samples_file"))))
    scored, model = Path(str(scores.get("model"))), Path(config.load.model or "").expanduser()
    same_data = set(scores.get("by_source", ())) == set(config.problems)
    return same_data and model.resolve() in (scored.resolve(), scored.parent.resolve())


def _is_same_file(name: str | None, path: Path) -> bool:
    return name is not None and Path(name).expanduser().resolve() == path.expanduser().resolve()


def _is_scores(path: Path) -> bool:
    keys = _object_in(path).keys()
    return {"version", "task"} <= keys and bool({"by_source", "problems_in_file"} & keys)


def _is_settings(path: Path) -> bool:
    return {"version", "task", "weights"} <= _object_in(path).keys()


def _is_samples(path: Path, settings: Path) -> bool:
    """A kill can cut the first row short, and the settings are written before it."""
    first_row = _object_in(path, first_line=True)
    return path.exists() and (_is_settings(settings) or "prompt_digest" in first_row)


def _is_verdicts(path: Path) -> bool:
    return _object_in(path, first_line=True).keys() == {"task_id", "sample", "passed", "failure"}


def _object_in(path: Path, *, first_line: bool = False) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        with path.open("rb") as file:
            value = json.loads((file.readline if first_line else file.read)(_MOST_BYTES))
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
