"""From a run's flags to the parts of indexed files that it reads, found once for a job."""

import logging
import os
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_lite.config.options import flag
from megatron_lite.config.sections.batch import BatchConfig
from megatron_lite.config.sections.data import DEFAULT_SPLIT, DataConfig
from megatron_lite.data.blend.dataset_config import DatasetConfig
from megatron_lite.data.blend.exclusion_file import read_excluded
from megatron_lite.data.blend.list_file import read_words
from megatron_lite.data.blend.parts import BlendSource, FilePart, cut_files
from megatron_lite.data.blend.resume import read_state
from megatron_lite.data.blend.split import Split
from megatron_lite.data.blend.token_files import FileFacts, TokenFiles
from megatron_lite.data.indexed.file import IndexedFile
from megatron_lite.data.indexed.sidecar import auto_tokenizer_fingerprint
from megatron_lite.datasets.mock import mock_dataset
from megatron_lite.datasets.raw import open_raw
from megatron_lite.runtime.errors import Problems, UserError
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.stored import tokenizer_for_data

logger = logging.getLogger(__name__)
Parts = tuple[list[BlendSource], list[BlendSource], list[BlendSource]]  # training, validation, test


@dataclass(frozen=True)
class Listing:
    """What the first rank found out about a run's indexed files, so that the others need not."""

    request: tuple[DataConfig, Path, str]  # the flags, and the working and home folders
    parts: Parts
    facts: dict[Path, FileFacts]
    auto_tokenizer_fingerprint: str | None
    excluded: dict[str, set[int]] | None  # what --exclude-documents names, by the files' contents


def list_files(
    data: DataConfig,
    batch: BatchConfig,
    tokenizer: Tokenizer | None,
    files: TokenFiles,
    needed: int | None,
    position: dict[str, Any] | None,
    first: Listing | None,
) -> tuple[Listing, Tokenizer | None]:
    """The listing, and the reading of the tokenizer's folder that made its files.

    The `first` rank's listing is taken unless this rank's flags may name other paths.
    """
    request, problems = (data, Path.cwd(), os.path.expanduser("~")), Problems()
    if first and first.request == request:
        files.facts.update(first.facts)
        return first, tokenizer and tokenizer_for_data(tokenizer, first.auto_tokenizer_fingerprint)
    training, fingerprint = None, None
    if data.mock_data and tokenizer:
        training = mock_dataset(tokenizer, data.data_cache_path)
    elif not data.train_data:
        with problems.collect():
            training = _indexed_set(data)
    if training and tokenizer:
        # Its faults are reported below, with those of the other files.
        with suppress(UserError), IndexedFile(training.sources[0].prefix) as file:
            fingerprint = auto_tokenizer_fingerprint(file.sidecar)
        tokenizer = tokenizer_for_data(tokenizer, fingerprint)
    own_sets: dict[str, list[BlendSource]] = {}
    for name in ("valid", "test"):
        if words := getattr(data, f"{name}_data_path"):
            with problems.collect():
                dataset = DatasetConfig.from_data_path(words, f"--{name}-data-path")
                own_sets[name] = cut_files(dataset, Split(), tokenizer, files)[0]
    split = split_of(data)
    if tokenizer is not None and (data.train_data or data.valid_data):
        problems.raise_if_any()  # Tokenizing may take hours.
        raw_train, raw_valid = open_raw(
            data, batch, tokenizer, split, needed, _saved_parts(position)
        )
        training = training or raw_train
        if raw_valid is not None:
            split = Split()
            own_sets["valid"] = cut_files(raw_valid, split, tokenizer, files)[0]
    if training:
        with problems.collect():
            train, valid, test = cut_files(training, split, tokenizer, files)
    problems.raise_if_any()

    if batch.eval_iters:
        _refuse_trained([item for each in own_sets.values() for item in each], train)
    valid = own_sets.get("valid", valid if split.valid else [])
    test = own_sets.get("test", test if split.test else [])
    if first and _without_paths((train, valid, test)) != _without_paths(first.parts):
        raise UserError(
            f"The data flags name other data on the host {socket.gethostname()} than for the "
            "first rank. Give every host the same files and weights."
        )
    excluded = first.excluded if first else None
    if data.exclude_documents and not first:
        today = [item.part for item in train]
        excluded = read_excluded(Path(data.exclude_documents), today, _saved_parts(position))
    return Listing(request, (train, valid, test), files.facts, fingerprint, excluded), tokenizer


def _saved_parts(position: dict[str, Any] | None) -> list[FilePart]:
    if position and position.get("kind") == "blend":
        return list(read_state(position).parts.values())
    return []


def _refuse_trained(held_out: list[BlendSource], train: list[BlendSource]) -> None:
    trained, problems = {item.part.content: item.part.prefix for item in train}, Problems()
    for part in (item.part for item in held_out if item.part.content in trained):
        problems.add(
            f"{part.prefix} is for validation or test, but the run would train on the same tokens "
            f"in {trained[part.content]}. Name other data, or use --split."
        )
    problems.raise_if_any()


def _without_paths(parts: Parts) -> list[object]:
    return [[(item.part.key, item.part.tokens, item.share) for item in each] for each in parts]


def _indexed_set(data: DataConfig) -> DatasetConfig:
    if data.data_file_list:
        return DatasetConfig.from_file_list(data.data_file_list)
    if data.data_args_path:
        words = read_words(Path(data.data_args_path).expanduser())
        return DatasetConfig.from_data_path(words, data.data_args_path)
    if data.train_data_path:
        return DatasetConfig.from_data_path(data.train_data_path, "--train-data-path")
    return DatasetConfig.from_data_path(data.data_path)


def split_of(data: DataConfig) -> Split:
    split = Split.parse(data.split)
    for name in ("train_data_path", "valid_data_path", "valid_data"):
        if getattr(data, name):
            if data.split != DEFAULT_SPLIT and split != Split():
                logger.warning(
                    f"With {flag(name)}, --split holds nothing out of the training data."
                )
            return Split()
    if data.mock_data and data.split != DEFAULT_SPLIT:
        logger.info("--mock-data is split into thirds whatever --split says, as in Megatron.")
    return Split.parse("1,1,1") if data.mock_data else split
