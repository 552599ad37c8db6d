"""Finding the cache entries that version 1 of the reading rules made.

They serve no new run. A run that began on one goes on with it, since the same files may give other
tokens under today's rules.
"""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from megatron_lite.chat.catalog import RowSource
from megatron_lite.config.sections.data import DataConfig
from megatron_lite.corpus import file_names
from megatron_lite.corpus.hf_datasets import Dataset, is_dataset_folder
from megatron_lite.corpus.sources import hub_dataset, matches, visible_files
from megatron_lite.data.blend.parts import FilePart
from megatron_lite.preprocess import cache
from megatron_lite.preprocess.example_store import StoredExamples
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.base import digest

logger = logging.getLogger(__name__)


def trained_entry(
    data: DataConfig,
    tokenizer: Tokenizer,
    trained: Sequence[FilePart],
    limits: Sequence[int | None],
) -> FilePart | None:
    """The part that the run was trained on, if --train-data still holds what it was made from."""
    by_name = {part.prefix.parent.name: part for part in trained}
    if not by_name or not data.train_data or data.reading.document_separator not in (None, "none"):
        return None
    names = _entry_names(data, tokenizer, data.train_data, "train", limits, data.valid_data)
    name = next((name for name in names if name in by_name), None)
    if name is None:
        return None
    part = by_name[name]
    for folder in (cache.cache_folder(data.data_cache_path) / name, part.prefix.parent):
        if folder.is_dir():
            logger.info(
                f"The run goes on with the tokens that an earlier release made, in {folder}. "
                "They may include files that a new run leaves out."
            )
            return replace(part, prefix=folder / "data")
    logger.warning(
        f"The run began on {part.prefix.parent}, which is gone, so its text is tokenized again. "
        "If that gives other tokens, restore that folder to go on with the same data."
    )
    return None


def validation_entry(
    data: DataConfig, tokenizer: Tokenizer, train: Path, limit: int
) -> Path | None:
    """The prefix of the validation set that lies beside such an entry."""
    sources = (data.valid_data, "train") if data.valid_data else (data.train_data, "validation")
    (name,) = _entry_names(data, tokenizer, *sources, [limit])
    folder = train.parent.with_name(name)
    return folder / "data" if folder.is_dir() else None


def examples(
    data: DataConfig, sources: Sequence[RowSource], settings: list[Any], seq_length: int
) -> list[StoredExamples]:
    """Of those fine-tuning sources that have an entry."""
    reading, found = [data.reading.on_bad_line, data.reading.max_record_mb], []
    for source in sources:
        files = _find([source.location], source.split)
        content = cache.content_key(files, data.data_cache_path, source.split, rules=1)
        shaping = [asdict(source.description), source.fields, reading]
        name = digest(["examples", 1, content, shaping, settings, seq_length])
        if (folder := cache.cache_folder(data.data_cache_path) / name).is_dir():
            found.append(StoredExamples(source, folder, *np.load(folder / "examples.npy")))
    return found


def _entry_names(
    data: DataConfig,
    tokenizer: Tokenizer,
    sources: Sequence[str],
    split: str,
    limits: Sequence[int | None],
    without: Sequence[str] = (),
) -> list[str]:
    """For each token limit, the folder name of the text entry that these sources would have."""
    left_out = {each.resolve() for each in _find(without, "train") if isinstance(each, Path)}
    found = _find(sources, split)
    found = [each for each in found if not isinstance(each, Path) or each.resolve() not in left_out]
    if all(isinstance(source, Path) for source in found):
        limits = [None]
    content = cache.content_key(found, data.data_cache_path, split, rules=1)
    settings = [tokenizer.identity, tokenizer.adds_bos, data.reading.json_keys]
    works = (digest(["text", content, [*settings, limit]]) for limit in limits)
    return [digest([work, data.reading.on_bad_line, data.reading.max_record_mb]) for work in works]


def _find(names: Sequence[str], split: str) -> list[Path | Dataset]:
    found: dict[object, Path | Dataset] = {}
    for name in names:
        if dataset := hub_dataset(name):
            found[dataset] = dataset
            continue
        for source in (source for path in matches(name) for source in _sources_at(path, split)):
            found.setdefault(source.resolve() if isinstance(source, Path) else source, source)
    return list(found.values())


def _sources_at(path: Path, split: str) -> Sequence[Path | Dataset]:
    if not path.is_dir():
        return [path] if split == "train" else []
    if is_dataset_folder(path):
        return [Dataset(str(path))]
    files = [file for file in visible_files(path) if file_names.is_data(file)]
    splits = {file: _split_of(file.relative_to(path)) for file in files}
    if "train" not in splits.values():
        splits = dict.fromkeys(files)
    return [file for file in files if (splits[file] or "train") == split]


def _split_of(relative: Path) -> str | None:
    words, splits = set(file_names.words_of(relative)), file_names.SPLIT_WORDS
    return next((split for split, known in splits.items() if words & set(known)), None)
