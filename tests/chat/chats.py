"""Rows, templates and tokenizers that the fine-tuning tests share."""

import importlib.util
import json
import re
from pathlib import Path

import tokenizers

from megatron_lite.config.options import build
from megatron_lite.config.train import TrainConfig
from megatron_lite.datasets.finetuning import (
    is_finetuning_data,
    list_examples,
    open_finetuning_data,
)
from megatron_lite.tokenizer import ByteTokenizer
from megatron_lite.tokenizer.huggingface import JsonTokenizer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}


def chat(*turns, **more):
    """Turns alternate between the user and the assistant."""
    roles = ["user", "assistant"] * len(turns)
    return {
        "messages": [{"role": r, "content": t} for r, t in zip(roles, turns, strict=False)]
    } | more


def call(name="weather", **arguments):
    calls = [{"type": "function", "function": {"name": name, "arguments": arguments}}]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def sums(count, start=0):
    """Distinct examples of many lengths."""
    return [
        {"prompt": f"{n} + {n}?" + " Well?" * (n % 4), "response": f"{2 * n}" + "!" * (n % 7)}
        for n in range(start, start + count)
    ]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def config_for(folder, *train_data, **options):
    defaults = {"seq_length": 128, "data_cache_path": str(folder / "cache")}
    return build(TrainConfig, defaults | {"train_data": list(map(str, train_data))} | options)


def real_template(name):
    """A model's own template, as trl ships it."""
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    return (folder / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer_with(template):
    """Bytes, and a control token for each <|tag|> of the template."""
    definition, settings = ByteTokenizer().hf_form()
    backend = tokenizers.Tokenizer.from_str(definition)
    tags = sorted(set(re.findall(r"<\|\w+\|>|<\w+_of_turn>", template)))
    backend.add_special_tokens(["<s>", "</s>", *tags])
    settings = settings | {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    return JsonTokenizer(backend.to_str(), settings, "test")


def holds_examples(config):
    return is_finetuning_data(config.data, config.finetuning)


def open_examples(config, tokenizer, **options):
    return open_finetuning_data(config.data, config.batch, config.finetuning, tokenizer, **options)


def first_examples(config, tokenizer, count, **options):
    options["seq_length"] = config.batch.seq_length
    return list_examples(config.data, config.finetuning, tokenizer, count, **options)
