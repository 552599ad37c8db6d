"""From a run's flags to its training, validation and test streams."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

from megatron_lite.config.options import flag, options_of
from megatron_lite.config.sections.batch import BatchConfig
from megatron_lite.config.sections.data import (
    TRAINING_SOURCES,
    DataConfig,
    FimConfig,
    ReadingConfig,
)
from megatron_lite.config.sections.finetune import FinetuneConfig
from megatron_lite.config.train import TrainConfig
from megatron_lite.data.batch import SampleStream
from megatron_lite.data.blend.changes import OTHER_VALIDATION
from megatron_lite.data.blend.exclusions import Exclusions
from megatron_lite.data.blend.fim import FillInTheMiddle
from megatron_lite.data.blend.order import SampleOrder
from megatron_lite.data.blend.parts import long_enough
from megatron_lite.data.blend.reader import DocumentMasks, SampleReader
from megatron_lite.data.blend.split import Split
from megatron_lite.data.blend.stream import Blend
from megatron_lite.data.blend.token_files import TokenFiles
from megatron_lite.datasets.batch_schedule import BatchSchedule
from megatron_lite.datasets.finetuning import (
    EXAMPLE_FLAGS,
    is_finetuning_data,
    open_finetuning_data,
)
from megatron_lite.datasets.held_out import HeldOut, held_out_text
from megatron_lite.datasets.listing import Listing, list_files
from megatron_lite.datasets.packing import ExampleFacts
from megatron_lite.datasets.raw import refuse_indexed
from megatron_lite.runtime.errors import Problems, UserError, counted
from megatron_lite.tokenizer import Tokenizer

logger = logging.getLogger(__name__)
_MASK_FLAGS = ("eod_mask_loss", "reset_position_ids", "reset_attention_mask")
Scoring = tuple[HeldOut, HeldOut]  # validation, test


@dataclass(frozen=True)
class Datasets:
    train: SampleStream
    valid: HeldOut
    test: HeldOut
    tokenizer: Tokenizer | None  # the one to train and export with: fine-tuning may add to it
    examples: ExampleFacts | None = None  # None where the run trains on plain text
    listing: Listing | None = None  # not for raw data, whose cache may be local to a host
    score_without: Callable[[frozenset[str]], Scoring] | None = None  # takes files' contents

    def excluding(self, earlier: Exclusions) -> Self:
        """With the documents that an earlier launch excluded. It comes before `resume`."""
        if not isinstance(self.train, Blend) or not earlier.by_file:
            return self
        exclusions = self.train.exclusions.adding(earlier.by_file, 0)
        return replace(self, train=replace(self.train, exclusions=exclusions))

    def resume(self, state: dict[str, Any] | None, consumed: int) -> Self:
        """The training stream goes on, and the others score nothing that it may have read."""
        train, valid, test = self.train.resume(state, consumed), self.valid, self.test
        if isinstance(train, Blend) and train.unscored and self.score_without:
            valid, test = self.score_without(train.unscored)
        if self.valid and not valid:
            raise UserError(
                "The data has changed since the run began, so the part that --split holds out may "
                f"have been trained on. {OTHER_VALIDATION}"
            )
        return replace(self, train=train, valid=valid, test=test)


def tokens_needed(batch: BatchConfig) -> int | None:
    """None where the run's length follows from its data, or is not given."""
    if batch.epochs or not (batch.train_iters or batch.train_samples or batch.train_tokens):
        return None
    return BatchSchedule(batch).total_samples * batch.seq_length + 1


def names_training_data(data: DataConfig) -> bool:
    return any(getattr(data, name) for name in TRAINING_SOURCES)


def open_datasets(
    config: TrainConfig,
    tokenizer: Tokenizer | None,
    *,
    tokens_needed: int | None,
    encoder_decoder: bool = False,
    position: dict[str, Any] | None = None,
    listing: Listing | None = None,
) -> Datasets:
    """`tokens_needed` bounds what is taken from a streamed data set; None takes all of it.

    `position` is the data state of the checkpoint that the run continues. With another rank's
    `listing`, no file is touched until a sample is read from it.
    """
    data, batch, finetuning = config.data, config.batch, config.finetuning
    _check_flags(data, finetuning, tokenizer)
    if tokenizer is not None and is_finetuning_data(data, finetuning):
        if data.exclude_documents or data.fim.fim_data:
            name = "--exclude-documents" if data.exclude_documents else "--fim-data"
            raise UserError(f"Leave out {name}: --train-data holds fine-tuning examples.")
        train, valid, tokenizer = open_finetuning_data(
            data, batch, finetuning, tokenizer, encoder_decoder=encoder_decoder, position=position
        )
        return Datasets(train, valid, (), tokenizer, train.facts())
    if encoder_decoder:
        raise UserError(
            "An encoder-decoder model trains on prompts and responses, not on plain text. "
            "Give --train-data such rows."
        )
    files = TokenFiles(max(config.model.vocab_size, tokenizer.vocab_size if tokenizer else 0))
    listing, tokenizer = list_files(data, batch, tokenizer, files, tokens_needed, position, listing)
    return _open_text(data, batch, tokenizer, files, listing)


def sample_reader(
    data: DataConfig, seq_length: int, tokenizer: Tokenizer | None, files: TokenFiles
) -> SampleReader:
    given = [getattr(data, name) for name in _MASK_FLAGS]
    masks = DocumentMasks(tokenizer.eod_id, *given) if tokenizer and any(given) else None
    fim = FillInTheMiddle(data.fim, tokenizer) if tokenizer and data.fim.fim_data else None
    return SampleReader(files, seq_length, masks, fim)


def _open_text(
    data: DataConfig,
    batch: BatchConfig,
    tokenizer: Tokenizer | None,
    files: TokenFiles,
    listing: Listing,
) -> Datasets:
    train, valid, test = listing.parts
    reader = sample_reader(data, batch.seq_length, tokenizer, files)

    def score_without(unscored: frozenset[str]) -> Scoring:
        if changed := {part.prefix for part in held_out if part.content in unscored}:
            logger.info(
                f"Not scoring the held-out part of {counted(len(changed), 'changed file')}, which "
                "the run may have trained on."
            )
        return (
            held_out_text(valid, unscored, reader, batch),
            held_out_text(test, unscored, reader, batch),
        )

    held_out = tuple(item.part for item in valid + test) if batch.eval_iters else ()
    train = long_enough(train, batch.seq_length)
    scored_valid, scored_test = score_without(frozenset())
    if batch.eval_iters and valid and not scored_valid:
        raise UserError(
            f"{valid[0].part.prefix} has {counted(len(valid[0].part.tokens), 'token')} for "
            "validation, too few to score. Hold out more, as with --split 90,10, or pass "
            "--eval-iters 0."
        )
    if batch.eval_iters and test and not scored_test:
        logger.warning("The test data has too few tokens to score, so there is no final test.")
    stream = Blend(
        SampleOrder.for_training(train, batch.seq_length, batch.seed),
        reader,
        sum(item.part.sample_count(batch.seq_length) for item in train),
        held_out,
        is_raw=bool(data.train_data),
        accepts_changes=data.accept_changed_data,
        exclusions=Exclusions().adding(listing.excluded or {}, 0),
        excludes_from=None if listing.excluded is None else frozenset(listing.excluded),
    )
    shared = None if data.train_data or data.valid_data or data.mock_data else listing
    return Datasets(stream, scored_valid, scored_test, tokenizer, None, shared, score_without)


def _check_flags(data: DataConfig, finetuning: FinetuneConfig, tokenizer: Tokenizer | None) -> None:
    problems = Problems()
    given = [flag(name) for name in TRAINING_SOURCES if getattr(data, name)]
    if given == ["--data-file-list", "--data-path"]:
        logger.warning("--data-file-list wins over --data-path, as in Megatron-DeepSpeed.")
    elif len(given) > 1:
        problems.add(f"{' and '.join(given)} each name the training data. Give one of them.")
    elif not given:
        problems.add("There is no data. Pass --data-file-list, --data-path or --train-data.")
    if data.valid_data and data.valid_data_path:
        problems.add("--valid-data and --valid-data-path each name the validation data. Give one.")
    with problems.collect():
        Split.parse(data.split)
    if not data.train_data and not data.valid_data:
        for name in options_of(ReadingConfig):
            if getattr(data.reading, name) != getattr(ReadingConfig, name):
                problems.add(f"{flag(name)} is for --train-data and --valid-data. Leave it out.")
    for name in ("response_template", *EXAMPLE_FLAGS):
        if getattr(finetuning, name) and not data.train_data:
            problems.add(
                f"{flag(name)} is for examples in --train-data; of indexed files every token is "
                "trained. Pass the rows as --train-data, or leave the flag out."
            )
    for name in ("train_data", "valid_data"):
        for source in getattr(data, name)[:1]:
            with problems.collect():
                refuse_indexed(source, flag(name))
    for fault in _fim_faults(data.fim):
        problems.add(fault)
    for name in ("train_data", "valid_data", "mock_data", "fim_data", *_MASK_FLAGS):
        if getattr(data.fim if name == "fim_data" else data, name) and tokenizer is None:
            problems.add(
                f"{flag(name)} needs a tokenizer: pass --tokenizer-type or --tokenizer-model."
            )
    problems.raise_if_any()


def _fim_faults(fim: FimConfig) -> Iterator[str]:
    if not fim.fim_data:
        for name in options_of(FimConfig):
            if getattr(fim, name) != getattr(FimConfig, name):
                yield f"{flag(name)} does nothing without --fim-data. Pass both or neither."
    elif (fim.fim_split_sample is None) != (fim.fim_fragment_rate is None):
        yield "--fim-split-sample and --fim-fragment-rate need each other. Pass both or neither."
