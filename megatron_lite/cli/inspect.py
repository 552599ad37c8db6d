"""megatron-lite inspect"""

import argparse
import glob
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from megatron_lite.cli import inspect_data
from megatron_lite.config.options import REQUIRED, flag, option, options_of
from megatron_lite.config.parsing.flags import parse_config, with_dashes
from megatron_lite.config.sections.tokenizer import TokenizerConfig
from megatron_lite.data.blend.dataset_config import (
    DatasetConfig,
    without_companions,
    without_suffix,
)
from megatron_lite.data.indexed.prefixes import find_prefixes
from megatron_lite.formats.recipe_file import STAGES_FILE
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer import load_tokenizer

Kind = Literal["indexed", "list", "model"]
_FLAG_FOR: dict[Kind, str] = {
    "indexed": "--data-path",
    "list": "--data-file-list",
    "model": "--load",
}

_MODEL_MARKS = ("iter_*", "global_step*", "config.json", STAGES_FILE)


@dataclass(frozen=True)
class InspectConfig:
    """Look inside indexed data, a data list or a checkpoint.

    With --step or --examples it takes the flags of `train` instead, and needs no model flags.
    """

    target: tuple[str, ...] = option(
        REQUIRED, "Prefixes, a folder of them, a list, a checkpoint or a hub id.", positional=True
    )
    step: int | None = option(None, "Show what this step, from 1, trains on.", minimum=1)
    model: str | None = option(
        None, "With --step: show this model's loss on each sample. By default it names the run too."
    )
    examples: int | None = option(None, "Show this many fine-tuning examples.", minimum=1)
    json: bool = option(False, "Print JSON, one object a line.")
    documents: int | None = option(
        None, "Documents to show. Default: 3 of a file, or 1 of each corpus.", minimum=0
    )
    first_document: int = option(0, "The number of the first one, from 0.", minimum=0)
    max_tokens: int = option(200, "Tokens to show of each; 0 is all, as --step shows.", minimum=0)
    verify: bool = option(False, "Compare a checkpoint's files with their checksums.")
    vocab_size: int = option(0, "For NullTokenizer.", minimum=0)
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)


def run(argv: list[str]) -> None:
    asked, rest = _take_run_flags(argv)
    if asked.keys() & {"step", "examples"} and not {"-h", "--help"} & set(rest):
        from megatron_lite.cli import inspect_run

        if rest and not rest[0].startswith("-"):
            kind, first = _identify(rest[0])
            rest = [_FLAG_FOR[kind], first, *rest[1:]]
        if "step" in asked:
            inspect_run.show_step(
                asked["step"], rest, asked.get("max_tokens", 0), asked.get("model")
            )
        else:
            inspect_run.show_examples(asked["examples"], rest)
        return

    # A target may come with the flag that `train` takes it by.
    words = [word for word in argv if with_dashes(word) not in _FLAG_FOR.values()]
    config = parse_config(InspectConfig, words, "inspect")
    targets = without_companions(config.target)
    kind, target = _identify(targets[0])
    if kind != "indexed" and targets[1:]:
        raise UserError(f"{target} is a {kind}, which is inspected alone. Drop {targets[1]}.")
    _refuse_idle_flags(config, kind)
    is_named = config.tokenizer.names_a_tokenizer
    tokenizer = load_tokenizer(config.tokenizer, config.vocab_size) if is_named else None
    if kind == "model":
        from megatron_lite.cli.inspect_model import describe_model, format_model

        report = describe_model(target, tokenizer, verify=config.verify)
        print(json.dumps(report) if config.json else format_model(report))
        return

    if kind == "list":
        dataset = DatasetConfig.from_file_list(target)
    else:
        dataset = DatasetConfig.from_data_path([target, *targets[1:]], "inspect")
    dataset.check_files()
    is_file = kind == "indexed" and len(dataset.sources) == 1
    count = (3 if is_file else 1) if config.documents is None else config.documents
    numbers = range(config.first_document, config.first_document + count)
    excerpts = inspect_data.Excerpts(numbers, config.max_tokens, tokenizer)
    if is_file:
        report = inspect_data.describe_file(dataset.sources[0].prefix, excerpts)
    else:
        report = inspect_data.describe_list(dataset, excerpts)
    print(json.dumps(report) if config.json else inspect_data.format_data(report))


def _take_run_flags(argv: list[str]) -> tuple[dict[str, Any], list[str]]:
    parser = argparse.ArgumentParser(
        add_help=False, allow_abbrev=False, exit_on_error=False, argument_default=argparse.SUPPRESS
    )
    for name in ("step", "examples", "max_tokens", "model"):
        parser.add_argument(flag(name))
    try:
        given, rest = parser.parse_known_args([with_dashes(word) for word in argv])
    except argparse.ArgumentError as error:
        raise UserError(f"{error}. See megatron-lite inspect --help.") from None
    options = options_of(InspectConfig)
    asked = {name: options[name].convert(value) for name, value in vars(given).items()}
    if "examples" in asked and (others := sorted(asked.keys() - {"examples"})):
        raise UserError(f"{flag(others[-1])} and --examples exclude each other. Keep one.")
    if "model" in asked and "step" not in asked:
        raise UserError(
            "--model goes with --step N. To describe a model, name it without the flag."
        )
    return asked, rest


def _identify(target: str) -> tuple[Kind, str]:
    from megatron_lite.formats.hf.files import is_hub_id

    path = Path(target).expanduser()
    if find_prefixes(without_suffix(str(path)), Path()):
        return "indexed", target
    if path.is_file():
        return "list", target
    is_model = any(any(path.glob(name)) for name in _MODEL_MARKS)
    if path.is_dir() and not is_model and any(path.rglob("*.idx")):
        return "indexed", f"{glob.escape(str(path))}/**"
    is_data_name = target.endswith(("_document", ".bin", ".idx", ".txt"))
    is_remote = (
        "/" in target and not path.parent.exists() and not is_data_name and is_hub_id(target)
    )
    # What is not there is reported as indexed data, whose message suggests the nearest prefix.
    return "model" if path.is_dir() or is_remote else "indexed", target


def _refuse_idle_flags(config: InspectConfig, kind: Kind) -> None:
    if config.vocab_size and config.tokenizer.tokenizer_type != "NullTokenizer":
        raise UserError("--vocab-size goes with --tokenizer-type NullTokenizer. Drop the flag.")
    options = options_of(InspectConfig)
    for name in ("documents", "first_document", "max_tokens") if kind == "model" else ("verify",):
        if getattr(config, name) != options[name].default:
            what = "a model" if kind == "model" else "data"
            raise UserError(f"{flag(name)} does not apply: {config.target[0]} is {what}.")
