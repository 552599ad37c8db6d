"""From a run's flags to its training, validation and test streams."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from megatron_lite.config.data import DEFAULT_SPLIT, TRAINING_SOURCES, DataConfig
from megatron_lite.config.options import flag
from megatron_lite.config.train import TrainConfig
from megatron_lite.data.batch import SampleStream
from megatron_lite.data.blend import Blend
from megatron_lite.data.dataset_config import DatasetConfig
from megatron_lite.data.list_file import read_words
from megatron_lite.data.order import SampleOrder
from megatron_lite.data.parts import Ingredient, cut_files, long_enough
from megatron_lite.data.reader import DocumentMasks, SampleReader
from megatron_lite.data.split import Split
from megatron_lite.data.steps import batch_history
from megatron_lite.data.token_files import TokenFiles
from megatron_lite.runtime.errors import Problems, UserError
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.training.batch_schedule import BatchSchedule
from megatron_lite.training.datasets.finetuning import is_finetuning_data, open_finetuning_data
from megatron_lite.training.datasets.raw import open_raw, refuse_indexed

logger = logging.getLogger(__name__)
_MASK_FLAGS = ("eod_mask_loss", "reset_position_ids", "reset_attention_mask")
_EXAMPLE_FLAGS = ("response_template", "chat_template", "no_packing")


@dataclass(frozen=True)
class Datasets:
    train: SampleStream
    valid: SampleStream | None
    test: SampleStream | None
    tokenizer: Tokenizer | None  # the one to train and export with: fine-tuning may add to it

    def resume(self, state: dict[str, Any] | None, consumed: int) -> Self:
        return replace(self, train=self.train.resume(state, consumed))


def tokens_needed(config: TrainConfig) -> int | None:
    """None where the run's length follows from its data, or is not given."""
    batch = config.batch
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
) -> Datasets:
    """`tokens_needed` bounds what is taken from a streamed data set; None takes all of it."""
    _check_flags(config, tokenizer)
    if tokenizer is not None and is_finetuning_data(config):
        train, valid, tokenizer = open_finetuning_data(
            config, tokenizer, encoder_decoder=encoder_decoder
        )
        return Datasets(train, valid if config.batch.eval_iters else None, None, tokenizer)
    if encoder_decoder:
        raise UserError(
            "An encoder-decoder model trains on prompts and responses, not on plain text. "
            "Give --train-data such rows."
        )
    return _open_text(config, tokenizer, tokens_needed)


def _open_text(config: TrainConfig, tokenizer: Tokenizer | None, needed: int | None) -> Datasets:
    batch = config.batch
    vocab_size = max(config.model.vocab_size, tokenizer.vocab_size if tokenizer else 0)
    files = TokenFiles(vocab_size)
    train, valid, test = _find_parts(config, tokenizer, files, needed)
    reader = SampleReader(files, batch.seq_length, _masks(config.data, tokenizer, train))

    def evaluation(ingredients: list[Ingredient]) -> Blend | None:
        samples = batch.eval_iters * max(1, batch.global_batch_size)
        order = SampleOrder.for_evaluation(ingredients, batch.seq_length, samples)
        count = sum(sum(counts.values()) for counts in order.phases[0].mix.values())
        return Blend(order, reader, count) if count else None

    held_out = tuple(item.part for item in valid + test)
    train = long_enough(train, batch.seq_length)
    samples = sum(item.part.sample_count(batch.seq_length) for item in train)
    order = SampleOrder.for_training(train, batch.seq_length, batch.seed)
    valid_stream, test_stream = evaluation(valid), evaluation(test)
    if batch.eval_iters and valid and valid_stream is None:
        raise UserError(
            f"{valid[0].part.prefix} has {len(valid[0].part.tokens)} tokens for validation, too "
            "few to score. Hold out more, as with --split 90,10, or pass --eval-iters 0."
        )
    if batch.eval_iters and test and test_stream is None:
        logger.warning("The test data has too few tokens to score, so there is no final test.")
    stream = Blend(order, reader, samples, held_out, batch_history(batch))
    return Datasets(stream, valid_stream, test_stream, tokenizer)


def _find_parts(
    config: TrainConfig, tokenizer: Tokenizer | None, files: TokenFiles, needed: int | None
) -> tuple[list[Ingredient], list[Ingredient], list[Ingredient]]:
    data = config.data
    problems = Problems()
    own_sets: dict[str, list[Ingredient]] = {}
    for name in ("valid", "test"):
        if words := getattr(data, f"{name}_data_path"):
            with problems.collect():
                dataset = DatasetConfig.from_data_path(words, f"--{name}-data-path")
                own_sets[name] = cut_files(dataset, Split(), tokenizer, files)[0]
    split, raw_train = _split(data), None
    if tokenizer is not None and (data.train_data or data.valid_data):
        problems.raise_if_any()  # Tokenizing may take hours.
        raw_train, raw_valid = open_raw(config, tokenizer, split, needed)
        if raw_valid is not None:
            split = Split()
            own_sets["valid"] = cut_files(raw_valid, split, tokenizer, files)[0]
    with problems.collect():
        train, valid, test = cut_files(raw_train or _indexed_set(data), split, tokenizer, files)
    problems.raise_if_any()

    trained = {item.part.content: item.part.prefix for item in train}
    for item in (item for ingredients in own_sets.values() for item in ingredients):
        if config.batch.eval_iters and item.part.content in trained:
            problems.add(
                f"{item.part.prefix} is for validation or test, but the run would train on the "
                f"same tokens in {trained[item.part.content]}. Name other data, or use --split."
            )
    problems.raise_if_any()
    return (
        train,
        own_sets.get("valid", valid if split.valid else []),
        own_sets.get("test", test if split.test else []),
    )


def _indexed_set(data: DataConfig) -> DatasetConfig:
    if data.data_file_list:
        return DatasetConfig.from_file_list(data.data_file_list)
    if data.data_args_path:
        words = read_words(Path(data.data_args_path).expanduser())
        return DatasetConfig.from_data_path(words, data.data_args_path)
    if data.train_data_path:
        return DatasetConfig.from_data_path(data.train_data_path, "--train-data-path")
    return DatasetConfig.from_data_path(data.data_path)


def _split(data: DataConfig) -> Split:
    split = Split.parse(data.split)
    for name in ("train_data_path", "valid_data_path", "valid_data"):
        if getattr(data, name):
            if data.split != DEFAULT_SPLIT and split != Split():
                logger.warning(
                    f"With {flag(name)}, --split holds nothing out of the training data."
                )
            return Split()
    return split


def _masks(
    data: DataConfig, tokenizer: Tokenizer | None, train: list[Ingredient]
) -> DocumentMasks | None:
    given = [flag(name) for name in _MASK_FLAGS if getattr(data, name)]
    if not given or tokenizer is None:
        return None
    if without := [item.part.prefix for item in train if item.lacks_eod]:
        logger.warning(
            f"{', '.join(given)} will find no document ends in {len(without)} of {len(train)} "
            f"files, such as {without[0]}. Preprocess them again with --append-eod."
        )
    return DocumentMasks(tokenizer.eod_id, *(getattr(data, name) for name in _MASK_FLAGS))


def _check_flags(config: TrainConfig, tokenizer: Tokenizer | None) -> None:
    data, problems = config.data, Problems()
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
        for name in ("json_keys", "on_bad_line", "max_record_mb"):
            if getattr(data, name) != getattr(DataConfig, name):
                problems.add(f"{flag(name)} is for --train-data and --valid-data. Leave it out.")
    for name in _EXAMPLE_FLAGS:
        if getattr(config.finetuning, name) and not data.train_data:
            problems.add(
                f"{flag(name)} is for examples in --train-data; of indexed files every token is "
                "trained. Pass the rows as --train-data, or leave the flag out."
            )
    for name in ("train_data", "valid_data"):
        for source in getattr(data, name)[:1]:
            with problems.collect():
                refuse_indexed(source, flag(name))
    for name in ("train_data", "valid_data", *_MASK_FLAGS):
        if getattr(data, name) and tokenizer is None:
            problems.add(
                f"{flag(name)} needs a tokenizer: pass --tokenizer-type or --tokenizer-model."
            )
    problems.raise_if_any()
