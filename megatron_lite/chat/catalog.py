"""Where fine-tuning rows come from: files and data sets, or YAML files that describe them."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from megatron_lite.chat.fields import MARKS
from megatron_lite.chat.rows import (
    CHAT_KEYS,
    PROMPT_KEYS,
    RESPONSE_KEYS,
    SYSTEM_KEYS,
    FieldMismatch,
    Row,
    as_json,
    as_text,
    without,
)
from megatron_lite.config.options import build, option
from megatron_lite.config.parsing.yaml_file import parse_yaml
from megatron_lite.corpus.records import RawRecord, RecordReader
from megatron_lite.runtime.errors import UserError, listed, suggest
from megatron_lite.runtime.text_file import read_text

BUILT_IN = {path.stem: path for path in Path(__file__).parent.glob("*.yaml")}
FIELDS = ("prompt", "response", "system", "messages", "tools", "text")
# Once a description says where the prompt or the response is, these must not stand in for it.
_RIVALS = {
    "prompt": (*CHAT_KEYS, *PROMPT_KEYS, "context"),
    "response": (*CHAT_KEYS, *RESPONSE_KEYS, "chosen", "rejected"),
    "system": SYSTEM_KEYS,
}
# What still counts where a description names the whole example. Nothing else is guessed at.
_ALWAYS_READ = {"tools", "functions", "history", *SYSTEM_KEYS, *MARKS}
_PLACEHOLDER = re.compile(r"\{([^\W\d][\w -]*)\}")


@dataclass(frozen=True)
class Description:
    """The keys of a data set's YAML file, apart from `fields`."""

    version: int = option(1, "Of this format.")
    id: str | None = option(None, "A data set on the Hugging Face hub.")
    path: str | None = option(None, "Or a file, glob or folder, relative to the YAML file.")
    revision: str | None = option(None, "The hub data set's branch or commit.")
    config: str | None = option(None, "Its configuration.")
    split: str = option("train", "Its split to train on.")
    valid_split: str | None = option(None, "Its split to validate on. Default: a held-out part.")
    prompt_template: str | None = option(None, "The prompt, with {field} for a field's value.")
    response_template: str | None = option(None, "Likewise the response.")
    system_template: str | None = option(None, "Likewise the system message.")
    max_samples: int | None = option(None, "Read only this many rows.", minimum=1)
    license: str | None = option(None, "For the model card.", aliases=("licence",))
    source: str | None = option(None, "For the model card.")


@dataclass(frozen=True)
class RowSource:
    name: str  # in logs and metrics
    location: str  # as RecordReader takes it
    split: str = "train"
    description: Description = field(default_factory=Description)
    fields: dict[str, str] = field(default_factory=dict)  # our name -> the data set's

    @property
    def tags(self) -> dict[str, str]:
        tags = {key: getattr(self.description, key) for key in ("id", "license", "source")}
        return {key: value for key, value in tags.items() if value}

    def records(self, reader: RecordReader) -> Iterator[RawRecord]:
        records = reader.read([self.location], self.split)
        return itertools.islice(records, self.description.max_samples)

    def own_validation(self) -> "RowSource | None":
        """Where its validation split would be. A hub data set's description must name it."""
        about = self.description
        if not about.id:
            return replace(self, split="validation")
        if not about.valid_split:
            return None
        return replace(self, location=_hub_location(about, about.valid_split), split="train")

    def shape(self, record: RawRecord) -> Row:
        """The record's row, under the names that `read_conversation` knows."""
        row = record.row
        if record.kind == "table":
            row = {key: _without_nulls(value) for key, value in row.items()}
        shaped = {ours: _field(row, theirs) for ours, theirs in self.fields.items()}
        taken = set(self.fields.values())
        for name in ("prompt", "response", "system"):
            if template := getattr(self.description, f"{name}_template"):
                shaped[name] = _PLACEHOLDER.sub(lambda m: _filled_in(row, m[1]), template)
                taken.update(_PLACEHOLDER.findall(template))
        rivals = {key for name in shaped for key in _RIVALS.get(name, ())}
        if {"prompt", "response"} <= shaped.keys() or "messages" in shaped:
            rivals |= row.keys() - _ALWAYS_READ
        # A template may quote the question in the answer, where it is still the prompt too.
        rivals |= taken - {*PROMPT_KEYS, *RESPONSE_KEYS, "text"}
        return without(row, rivals) | shaped


def is_described(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml")) or (
        name in BUILT_IN and not Path(name).exists()
    )


def find_source(name: str, split: str = "train") -> RowSource:
    if not is_described(name):
        return RowSource(name, name, split)
    path = BUILT_IN.get(name) or Path(name).expanduser()
    values = parse_yaml(read_text(path, "The data set"), path)
    try:
        about, fields = _read_description(values)
    except UserError as error:
        # The options' own messages spell keys as flags.
        message = re.sub(r"--([\w-]+)", lambda m: m[1].replace("-", "_"), str(error))
        raise UserError(f"{path}: {message}") from None
    if about.path:
        location = str(path.parent / Path(about.path).expanduser())
    else:
        location = _hub_location(about, about.split)
    return RowSource(path.stem, location, split, about, fields)


def _read_description(values: Any) -> tuple[Description, dict[str, str]]:
    if not isinstance(values, dict):
        raise UserError("a data set is described by keys and values, such as `id: openai/gsm8k`.")
    if str(values.get("version")).isdecimal() and int(values["version"]) > 1:
        raise UserError(f"version {values['version']} needs a newer megatron_lite.")
    fields = values.pop("fields", None) or {}
    for name in (name for name, value in values.items() if isinstance(value, list | dict)):
        raise UserError(f"{name} must be one value, not a list or a mapping.")
    about = build(Description, values)
    if not isinstance(fields, dict) or not all(isinstance(v, str) for v in fields.values()):
        raise UserError("fields maps our names to the data set's, such as {prompt: question}.")
    for name in fields.keys() - set(FIELDS):
        raise UserError(
            f"fields takes {', '.join(FIELDS)}, not {name}.{suggest(str(name), FIELDS)}"
        )
    if both := [name for name in fields if getattr(about, f"{name}_template", None)]:
        raise UserError(f"{both[0]} is under fields and has a {both[0]}_template. Keep one.")
    if bool(about.id) == bool(about.path):
        raise UserError("give either id (a hub data set) or path (files).")
    if about.path and (
        about.revision or about.config or about.valid_split or about.split != "train"
    ):
        raise UserError("revision, config and splits go with id. Let path name the files to read.")
    return about, fields


def _hub_location(about: Description, split: str) -> str:
    revision = f"@{about.revision}" if about.revision else ""
    return f"{about.id}{revision}:{about.config or ''}:{split}"


def _field(row: Row, name: str) -> Any:
    if name not in row:
        raise FieldMismatch(
            f"the row has no field {name}, only {listed(row, 10)}.{suggest(name, row)} "
            "Mend the YAML file."
        )
    return row[name]


def _filled_in(row: Row, name: str) -> str:
    """A list of values, such as a question's choices, takes a line for each."""
    value = _field(row, name)
    if isinstance(value, list) and all(isinstance(item, str | int | float) for item in value):
        return "\n".join(as_text(item, name) for item in value)
    if isinstance(value, dict):
        return as_json(value, name)
    return as_text(value, name)


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all the others, such as every tool's parameters."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
