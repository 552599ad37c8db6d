"""From --train-data that holds chats or completions to training and validation streams."""

import hashlib
import itertools
import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from megatron_lite.chat.catalog import RowSource, find_source, is_described
from megatron_lite.chat.examples import PROMPT_TOO_LONG, ExampleMaker, empty_source
from megatron_lite.chat.omissions import describe_notes
from megatron_lite.chat.rows import is_conversation
from megatron_lite.config.options import flag
from megatron_lite.config.sections.batch import BatchConfig
from megatron_lite.config.sections.data import DEFAULT_SPLIT, DataConfig, ReadingConfig
from megatron_lite.config.sections.finetune import FinetuneConfig
from megatron_lite.corpus.file_names import FOR_VALIDATION
from megatron_lite.corpus.records import RecordReader
from megatron_lite.corpus.sources import without_held_out
from megatron_lite.data.batch import Integers
from megatron_lite.data.blend.split import Split
from megatron_lite.datasets.held_out import HeldOut, scored
from megatron_lite.datasets.packing import PackedExamples, ResumeRules, began_at_version_1
from megatron_lite.preprocess import release_cache
from megatron_lite.preprocess.cache import ask_once, has_validation_split
from megatron_lite.preprocess.example_store import ExampleSet, StoredExamples, store_examples
from megatron_lite.runtime.errors import Problems, UserError, counted
from megatron_lite.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_TEXT_ONLY_FLAGS = ("valid_data_path", "test_data_path", "eod_mask_loss")
EXAMPLE_FLAGS = ("chat_template", "no_packing", "drop_fields", "template_may_drop")
_ROWS_TO_JUDGE_BY = 10
Division = tuple[list[ExampleSet], list[ExampleSet], str]  # training, validation, its fingerprint


def is_finetuning_data(data: DataConfig, finetuning: FinetuneConfig) -> bool:
    """Judged by the first rows. --json-keys says that they are plain text, whatever they hold."""
    if not data.train_data:
        return False
    keys = data.reading.json_keys
    if finetuning.response_template is not None:
        if keys != ReadingConfig.json_keys:
            raise UserError(
                "--response-template looks in the key text. Leave --json-keys out, and describe "
                f"the data set in a YAML file with `fields: {{text: {keys[0]}}}`."
            )
        return True
    names_text = finetuning.plain_text or keys != ReadingConfig.json_keys
    kinds = {not names_text and _holds_examples(name, data): name for name in data.train_data}
    if (empty := kinds.pop(None, None)) and False not in kinds:  # A shard of text may be empty.
        raise empty_source(empty)
    if len(kinds) > 1:
        raise UserError(
            f"{kinds[True]} holds fine-tuning examples and {kinds[False]} plain text. "
            "Train on each kind in a run of its own."
        )
    if False in kinds and (given := [flag(n) for n in EXAMPLE_FLAGS if getattr(finetuning, n)]):
        cause = "--json-keys makes it plain text" if names_text else "it has no such rows"
        raise UserError(
            f"Leave out {' and '.join(given)}, or replace {kinds[False]} with chats or with "
            f"prompts and responses: {cause}."
        )
    return True in kinds


def _holds_examples(name: str, data: DataConfig) -> bool | None:
    """None if it is empty."""

    def look() -> bool | None:
        reader = RecordReader(data.reading)
        records = (record for record in reader.read([name]) if not record.is_empty_file)
        answer = None
        for record in itertools.islice(records, _ROWS_TO_JUDGE_BY):
            if answer := record.kind != "text" and is_conversation(record.row):
                return True
        return False if reader.counts["bad lines"] else answer

    return is_described(name) or ask_once(name, data.data_cache_path, ["holds examples"], look)


def open_finetuning_data(
    data: DataConfig,
    batch: BatchConfig,
    finetuning: FinetuneConfig,
    tokenizer: Tokenizer,
    *,
    encoder_decoder: bool = False,
    position: dict[str, Any] | None = None,
) -> tuple[PackedExamples, HeldOut, Tokenizer]:
    """Training, validation, and the tokenizer with whatever the chat template added to it.

    `position` is the data's state in the checkpoint that the run continues.
    """
    if refused := [flag(name) for name in _TEXT_ONLY_FLAGS if getattr(data, name)]:
        raise UserError(f"Leave out {', '.join(refused)}: --train-data holds fine-tuning examples.")
    if data.reading.document_separator and finetuning.response_template is None:
        raise UserError("Leave out --document-separator: it is for text files, not for chats.")
    # A run that version 1 began keeps its vocabulary and ids, and is not refused for its rows.
    is_old = began_at_version_1(position)
    maker = ExampleMaker(
        tokenizer.as_json() if is_old else tokenizer,
        finetuning,
        encoder_decoder=encoder_decoder,
        add_end_token=not is_old,
    )

    def stream(sets: list[ExampleSet], seed: int) -> PackedExamples:
        packing = not finetuning.no_packing
        return PackedExamples(
            sets, batch.seq_length, seed, packing=packing, encoder_decoder=encoder_decoder
        )

    division, identity = None, ""
    if is_old and position:
        _, marker, _, templates, _ = maker.settings
        identity = (maker.tokenizer if templates else tokenizer).identity
        identity = position.get("version_1_tokenizer") or identity
        settings = [identity, marker, encoder_decoder, templates]
        division = _version_1_division(data, settings, batch.seq_length)
        if division and stream(division[0], batch.seed).is_stream_of(position):
            logger.info("The run goes on with the examples that an earlier release cached.")
        else:
            division = None
    train, valid, held_out = division or _division(data, maker, batch.seq_length, strict=not is_old)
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
    alone = [(stream([each], 0), each.trained_tokens) for each in valid]
    return training, scored(alone, batch), maker.tokenizer


def _division(data: DataConfig, maker: ExampleMaker, seq_length: int, *, strict: bool) -> Division:
    sources = _sources(without_held_out(data.train_data))
    valid_sources = _sources(data.valid_data, FOR_VALIDATION) or _own_validation(
        source
        for source in sources
        if source.description.id or has_validation_split(source.location, data.data_cache_path)
    )
    problems, stored = Problems(), []
    for source in [*sources, *valid_sources]:
        with problems.collect():
            stored.append(store_examples(source, maker, data, seq_length, strict=strict))
    problems.raise_if_any()
    return _divide(stored[: len(sources)], stored[len(sources) :], data.split)


def _version_1_division(data: DataConfig, settings: list[Any], seq_length: int) -> Division | None:
    sources, named = _sources(data.train_data), _sources(data.valid_data)
    train = release_cache.examples(data, sources, settings, seq_length)
    # A source's own validation has an entry only if version 1 found that split.
    valid = release_cache.examples(data, named or _own_validation(sources), settings, seq_length)
    is_complete = len(train) == len(sources) and len(valid) >= len(named)
    return _divide(train, valid, data.split) if is_complete else None


def _own_validation(sources: Iterable[RowSource]) -> list[RowSource]:
    return [own for source in sources if (own := source.own_validation())]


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
    chosen = [np.isin(each.digests, own) for each, own in zip(valid or train, held, strict=True)]
    return training, _select(valid or train, chosen), hashlib.sha256(reserved.data).hexdigest()


def _lowest(digests: Integers, share: float) -> Integers:
    """A random share that depends on the examples alone: not on their order, nor on the seed."""
    distinct = np.unique(digests)
    return distinct[: min(round(share * len(distinct)), len(distinct) - 1)]


def _select(stored: list[StoredExamples], keeps: list[np.ndarray]) -> list[ExampleSet]:
    pairs = zip(stored, keeps, strict=True)
    return [each.select(keep) for each, keep in pairs if (keep & each.fits).any()]


def list_examples(
    data: DataConfig,
    finetuning: FinetuneConfig,
    tokenizer: Tokenizer,
    count: int,
    *,
    seq_length: int,
    encoder_decoder: bool = False,
) -> list[dict[str, Any]]:
    """The first examples in file order: `text`, its `trained` stretches, and their `spans`."""
    maker = ExampleMaker(tokenizer, finetuning, encoder_decoder=encoder_decoder, add_end_token=True)
    notes: Counter[str] = Counter()
    sources = _sources(without_held_out(data.train_data))
    examples = (each for source in sources for each in maker.read(source, data.reading, notes))
    fitted = (maker.fit(each, seq_length, notes) if seq_length else each for each in examples)
    listed = [maker.describe(each) for each in itertools.islice(filter(None, fitted), count)]
    if count and not listed:
        advice = "Raise --seq-length." if notes[PROMPT_TOO_LONG] else maker.advice
        raise UserError(f"--train-data has nothing to learn{describe_notes(notes)}. {advice}")
    if describe_notes(notes):
        logger.warning("%s%s.", counted(len(listed), "example"), describe_notes(notes))
    return listed
