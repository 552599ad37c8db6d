"""From --train-data that holds chats or completions to training and validation streams."""

import hashlib
import itertools
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from megatron_lite.chat.examples import PROMPT_TOO_LONG, ExampleMaker
from megatron_lite.chat.packing import ExampleSet, PackedExamples, ResumeRules, began_at_version_1
from megatron_lite.chat.rows import is_conversation
from megatron_lite.config.options import flag
from megatron_lite.config.sections.data import DEFAULT_SPLIT, DataConfig
from megatron_lite.config.train import TrainConfig
from megatron_lite.corpus.records import RecordReader
from megatron_lite.corpus.sources import FOR_VALIDATION, without_held_out
from megatron_lite.data.batch import Integers, SampleStream
from megatron_lite.data.blend.split import Split
from megatron_lite.preprocess.cache import ask_once
from megatron_lite.preprocess.catalog import RowSource, find_source, is_described
from megatron_lite.preprocess.example_store import (
    StoredExamples,
    cache_of,
    describe_notes,
    read_examples,
    store_examples,
    version_1_examples,
)
from megatron_lite.runtime.errors import Problems, UserError, counted
from megatron_lite.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_TEXT_ONLY_FLAGS = ("valid_data_path", "test_data_path", "eod_mask_loss")
_EXAMPLE_FLAGS = ("chat_template", "no_packing", "drop_fields", "template_may_drop")
_ROWS_TO_JUDGE_BY = 10
Division = tuple[list[ExampleSet], list[ExampleSet], str]  # training, validation, its fingerprint


def is_finetuning_data(config: TrainConfig) -> bool:
    """Judged by the first rows. --json-keys says that they are plain text, whatever they hold."""
    data, finetuning = config.data, config.finetuning
    if not data.train_data:
        return False
    if finetuning.response_template is not None:
        if data.json_keys != DataConfig.json_keys:
            raise UserError(
                "--response-template looks in the key text. Leave --json-keys out, and describe "
                f"the data set in a YAML file with `fields: {{text: {data.json_keys[0]}}}`."
            )
        return True
    names_text = finetuning.plain_text or data.json_keys != DataConfig.json_keys
    kinds = {not names_text and _holds_examples(name, data): name for name in data.train_data}
    if len(kinds) > 1:
        raise UserError(
            f"{kinds[True]} holds fine-tuning examples and {kinds[False]} plain text. "
            "Train on each kind in a run of its own."
        )
    if False in kinds and (given := [flag(n) for n in _EXAMPLE_FLAGS if getattr(finetuning, n)]):
        cause = "--json-keys makes it plain text" if names_text else "it has no such rows"
        raise UserError(
            f"Leave out {' and '.join(given)}, or replace {kinds[False]} with chats or with "
            f"prompts and responses: {cause}."
        )
    return True in kinds


def _holds_examples(name: str, data: DataConfig) -> bool:
    if is_described(name):
        return True

    def look() -> bool:
        records = RecordReader(data.on_bad_line, data.max_record_mb).read([name])
        rows = itertools.islice(records, _ROWS_TO_JUDGE_BY)
        return any(record.kind != "text" and is_conversation(record.row) for record in rows)

    return bool(ask_once(name, cache_of(data), ["holds examples"], look))


def open_finetuning_data(
    config: TrainConfig,
    tokenizer: Tokenizer,
    *,
    encoder_decoder: bool = False,
    position: dict[str, Any] | None = None,
) -> tuple[SampleStream, SampleStream | None, Tokenizer]:
    """Training, validation, and the tokenizer with whatever the chat template added to it.

    `position` is the data's state in the checkpoint that the run continues.
    """
    data, batch = config.data, config.batch
    if refused := [flag(name) for name in _TEXT_ONLY_FLAGS if getattr(data, name)]:
        raise UserError(f"Leave out {', '.join(refused)}: --train-data holds fine-tuning examples.")
    if data.document_separator and config.finetuning.response_template is None:
        raise UserError("Leave out --document-separator: it is for text files, not for chats.")
    # A run that version 1 began keeps its vocabulary and ids, and is not refused for its rows.
    is_old = began_at_version_1(position)
    maker = ExampleMaker(
        tokenizer.as_json() if is_old else tokenizer,
        config.finetuning,
        encoder_decoder=encoder_decoder,
        add_end_token=not is_old,
    )

    def stream(sets: list[ExampleSet], seed: int) -> PackedExamples:
        packing = not config.finetuning.no_packing
        return PackedExamples(
            sets, batch.seq_length, seed, packing=packing, encoder_decoder=encoder_decoder
        )

    division, identity = None, ""
    if is_old and position:
        _, marker, _, templates, _ = maker.settings
        identity = (maker.tokenizer if templates else tokenizer).identity
        identity = position.get("version_1_tokenizer") or identity
        division = _version_1_division(config, [identity, marker, encoder_decoder, templates])
        if division and stream(division[0], batch.seed).is_stream_of(position):
            logger.info("The run goes on with the examples that an earlier release cached.")
        else:
            division = None
    train, valid, held_out = division or _division(config, maker, strict=not is_old)
    if batch.eval_iters and not valid and Split.parse(data.split).train < 1:
        logger.warning("There are too few examples to hold any out, so there is no validation.")

    training = stream(train, batch.seed)
    is_unrecorded = is_old and position and not position.get("held_out")
    if is_unrecorded and valid and not training.never_trained_on(held_out, position or {}):
        logger.warning(
            "There is no validation: the examples have changed since this run began, and the "
            "version that began it did not record which it held out."
        )
        valid = []
    held_out = held_out if valid and batch.eval_iters else ""
    training.rules = ResumeRules(held_out, data.accept_changed_data, identity)
    # Validation has a seed of its own, so that runs with different seeds score the same examples.
    return training, stream(valid, 0) if valid else None, maker.tokenizer


def _division(config: TrainConfig, maker: ExampleMaker, *, strict: bool) -> Division:
    data = config.data
    sources = _sources(without_held_out(data.train_data))
    own = [None if data.valid_data else source.own_validation(cache_of(data)) for source in sources]
    valid_sources = _sources(data.valid_data, FOR_VALIDATION) + [source for source in own if source]
    problems, stored = Problems(), []
    for source in [*sources, *valid_sources]:
        with problems.collect():
            stored.append(store_examples(source, maker, config, strict=strict))
    problems.raise_if_any()
    return _divide(stored[: len(sources)], stored[len(sources) :], data.split)


def _version_1_division(config: TrainConfig, settings: list[Any]) -> Division | None:
    data = config.data
    sources, named = _sources(data.train_data), _sources(data.valid_data)
    # A source's own validation has an entry only if version 1 found that split.
    own = [
        each.own_validation() if each.description.id else replace(each, split="validation")
        for each in sources
    ]
    train = version_1_examples(sources, settings, config)
    valid = version_1_examples(named or [each for each in own if each], settings, config)
    is_whole = len(train) == len(sources) and len(valid) >= len(named)
    return _divide(train, valid, data.split) if is_whole else None


def _sources(names: Sequence[str], split: str = "train") -> list[RowSource]:
    return [find_source(name, split) for name in dict.fromkeys(names)]


def _divide(train: list[StoredExamples], valid: list[StoredExamples], split: str) -> Division:
    """No example is on both sides, even where rows repeat."""
    share = float(1 - Split.parse(split).train)
    if valid and share and split != DEFAULT_SPLIT:
        logger.warning("With validation data of its own, --split holds nothing out.")
    held = [each.digests for each in valid] or [_lowest(each.digests, share) for each in train]
    reserved = np.unique(np.concatenate(held))
    usable = [~np.isin(each.digests, reserved) for each in train]
    if not (training := _select(train, usable)):
        raise UserError(
            "Every training example is in the validation data too. Pass other --valid-data, or "
            "leave that flag out and hold a share out with --split."
        )
    if valid and (shared := sum(int((~keep).sum()) for keep in usable)):
        logger.warning(f"Not training on {counted(shared, 'example')} of the validation data.")
    scored = [np.isin(each.digests, own) for each, own in zip(valid or train, held, strict=True)]
    return training, _select(valid or train, scored), hashlib.sha256(reserved.data).hexdigest()


def _lowest(digests: Integers, share: float) -> Integers:
    """A random share that depends on the examples alone: not on their order, nor on the seed."""
    distinct = np.unique(digests)
    return distinct[: min(round(share * len(distinct)), len(distinct) - 1)]


def _select(stored: list[StoredExamples], keeps: list[np.ndarray]) -> list[ExampleSet]:
    pairs = zip(stored, keeps, strict=True)
    return [each.select(keep) for each, keep in pairs if (keep & each.fits).any()]


def list_examples(
    config: TrainConfig, tokenizer: Tokenizer, count: int, *, encoder_decoder: bool = False
) -> list[dict[str, Any]]:
    """The first examples in file order: `text`, its `trained` stretches, and their `spans`."""
    maker = ExampleMaker(
        tokenizer, config.finetuning, encoder_decoder=encoder_decoder, add_end_token=True
    )
    notes: Counter[str] = Counter()
    sources = _sources(without_held_out(config.data.train_data))
    examples = itertools.chain.from_iterable(
        read_examples(source, maker, config, notes) for source in sources
    )
    seq_length = config.batch.seq_length
    fitted = (maker.fit(each, seq_length, notes) if seq_length else each for each in examples)
    listed = [maker.describe(each) for each in itertools.islice(filter(None, fitted), count)]
    if count and not listed:
        advice = "Raise --seq-length." if notes[PROMPT_TOO_LONG] else maker.advice
        raise UserError(f"--train-data has nothing to learn{describe_notes(notes)}. {advice}")
    if describe_notes(notes):
        logger.warning("%s%s.", counted(len(listed), "example"), describe_notes(notes))
    return listed


def show_examples(examples: Sequence[dict[str, Any]]) -> None:
    """Print them with the trained stretches in green, or in brackets where there is no colour."""
    from rich.console import Console
    from rich.text import Text

    console = Console(soft_wrap=True)
    coloured = console.color_system is not None and not console.no_color
    opening, closing = ("", "") if coloured else ("[[", "]]")
    legend = "green" if coloured else "[[in brackets]]"
    for number, example in enumerate(examples, start=1):
        console.print(Text(f"--- example {number} (trained: {legend})", "bold"))
        # An escape character in the data would otherwise drive the terminal.
        text, shown, done = example["text"].replace("\x1b", "\u241b"), Text(), 0
        for start, stop in example["spans"]:
            shown.append(text[done:start], "dim")
            shown.append(opening + text[start:stop] + closing, "bold green")
            done = stop
        console.print(shown.append(text[done:], "dim"))
