"""The README of an exported model, from what its run recorded."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.formats.checkpoint.store import Checkpoint
from megatron_lite.formats.hf import run_facts
from megatron_lite.formats.metrics_file import METRICS_FILE, read_metrics
from megatron_lite.formats.output_record import CARD_MARK
from megatron_lite.formats.source import ModelSource, Progress
from megatron_lite.model.decoder_spec import count_parameters
from megatron_lite.runtime.errors import printable

# Chosen by name: the other options hold paths, which are nobody else's business.
_OPTIONS = (
    *("seq_length", "global_batch_size", "optimizer", "lr", "min_lr", "lr_decay_style"),
    *("weight_decay", "bf16", "fp16", "lora_rank", "quantize", "seed"),
)

_STAGE_COLUMNS = {
    "name": "Stage",
    "steps": "Steps",
    "tokens": "Tokens",
    "seq_length": "Sequence length",
    "global_batch_size": "Batch",
    "lr": "Peak rate",
    "lr_decay_style": "Decay",
    "data": "Data",
}


def model_card(source: ModelSource, config: ModelConfig | None, *, is_adapter: bool = False) -> str:
    """`config` is the architecture, where our options describe it."""
    details = source.hub_details()
    tags: dict[str, Any] = {"library_name": "peft" if is_adapter else "transformers"}
    credits = {"base_model": details.base_model, "datasets": list(details.datasets)}
    tags |= {key: value for key, value in credits.items() if value}
    facts: dict[str, Any] = {"Base model": details.base_model}
    if config is not None:
        tags["pipeline_tag"] = "text-generation"
        facts |= {
            "Parameters": count_parameters(config),
            "Layers": config.num_layers,
            "Width": config.hidden_size,
            "Vocabulary": config.vocab_size,
            "Context": config.max_position_embeddings,
        }
    progress = source.progress or Progress()
    if not progress.is_average_of_runs:
        facts |= run_facts.counts(progress)
    stages = []
    if isinstance(source, Checkpoint) and progress.stage and not progress.is_average_of_runs:
        stages = run_facts.stages_of(progress, source.config)
        # A stage with --finetune counts from 0 again, but the weights have had them all.
        facts |= {key.title(): sum(stage[key] for stage in stages) for key in ("steps", "tokens")}
    facts |= {"Data": details.datasets, "Licences of the data": details.licenses}
    facts["Sources of the data"] = [at for at in details.sources if not at.startswith(("/", "~"))]

    sections = [_table("Model", facts.items()), _stage_table(stages)]
    if progress.averaged:
        step = max(each["step"] for each in progress.averaged)
        title = "Average of" if step == progress.iteration else "Trained on from the average of"
        sections.append(_table(title, run_facts.averaged_shares(progress.averaged).items()))
    if isinstance(source, Checkpoint) and not progress.is_average_of_runs:
        values = {name: source.config.get(name) for name in _OPTIONS}
        values |= run_facts.options(source.progress) | {"seed": str(values["seed"] or "")}
        options = [(name.replace("_", "-"), value) for name, value in values.items()]
        sections.append(_table("Data mix", run_facts.mixes(source.progress).items()))
        results = _results(source.path.parent / METRICS_FILE, source.progress.iteration)
        of = f" of stage {_cell(stages[-1]['name'])}" if stages else ""
        sections.append(_table(f"Training option{of}", options))
        sections.append(_table(f"Result{of}", results.items()))
    return _card(tags, sections)


def merged_model_card(base_model: str | None) -> str:
    """For an adapter folder, which records no run. `base_model` is a hub id."""
    tags = {"library_name": "transformers"} | ({"base_model": base_model} if base_model else {})
    return _card(tags, [_table("Model", [("Base model", base_model)])])


def _card(tags: dict[str, Any], sections: list[str]) -> str:
    header = yaml.safe_dump(tags | {"tags": ["megatron-lite"]}, sort_keys=False)
    opening = [f"---\n{header}---", "# Model card", CARD_MARK]
    return "\n\n".join(filter(None, opening + sections)) + "\n"


def _results(path: Path, iteration: int) -> dict[str, Any]:
    """The first and last figures up to the checkpoint's step."""
    found: dict[str, list[tuple[int, float]]] = {}
    for row, _ in read_metrics(path) if path.is_file() else ():
        values = {"loss": row.get("loss_avg") or row.get("loss")}
        values |= {
            key: row.get(key) for key in ("valid_loss", "valid_ppl", "test_loss", "test_ppl")
        }
        tasks = row.get("tasks")
        for task, scores in tasks.items() if isinstance(tasks, dict) else ():
            values[f"{_cell(task)} accuracy"] = scores["accuracy"]
        for key, value in values.items():
            if value is not None and row["iteration"] <= iteration:
                found[key] = [*found.get(key, [])[:1], (row["iteration"], value)]
    return {f"{key} at step {step}": value for key, ends in found.items() for step, value in ends}


def _table(title: str, rows: Iterable[tuple[str, Any]]) -> str:
    lines = [f"| {name} | {_cell(value)} |" for name, value in rows if value]
    return "\n".join([f"| {title} | |", "| --- | --- |", *lines]) if lines else ""


def _stage_table(stages: list[dict[str, Any]]) -> str:
    rows = [list(_STAGE_COLUMNS.values()), ["---"] * len(_STAGE_COLUMNS)]
    rows += [[_cell(stage.get(key) or "") for key in _STAGE_COLUMNS] for stage in stages]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows) if stages else ""


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes"
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.5g}"
    if isinstance(value, list | tuple):
        return ", ".join(map(_cell, value))
    return re.sub(r"([\\`*\[\]<>|&~!])", r"\\\1", printable(" ".join(str(value).split())))
