"""--train-data and --valid-data: raw text, tokenized into the cache on first use."""

import logging
import math
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np

from megatron_lite.config.sections.batch import BatchConfig
from megatron_lite.config.sections.data import DEFAULT_SPLIT, DataConfig
from megatron_lite.corpus.file_names import FOR_VALIDATION
from megatron_lite.corpus.sources import find_sources, without_held_out
from megatron_lite.data.blend.dataset_config import DatasetConfig, DataSource, without_suffix
from megatron_lite.data.blend.list_file import read_list
from megatron_lite.data.blend.parts import FilePart
from megatron_lite.data.blend.split import Split
from megatron_lite.data.indexed.file import IndexedFile, IndexedWriter
from megatron_lite.data.indexed.overlap import shared_sequences
from megatron_lite.data.indexed.prefixes import find_prefixes
from megatron_lite.preprocess import release_cache
from megatron_lite.preprocess.cache import (
    cache_entry,
    has_validation_split,
    tokenize_cached,
)
from megatron_lite.runtime.errors import UserError, counted
from megatron_lite.tokenizer import Tokenizer

logger = logging.getLogger(__name__)
CORPUS = "text"
_STREAM_MARGIN = 1.05  # The cut between training and validation falls on a document's end.


def open_raw(
    data: DataConfig,
    batch: BatchConfig,
    tokenizer: Tokenizer,
    split: Split,
    tokens_needed: int | None,
    trained: Sequence[FilePart] = (),
) -> tuple[DatasetConfig | None, DatasetConfig | None]:
    """The training set, and the validation set unless that is to be held out of it.

    `trained` is what the checkpoint that the run continues has read.
    """

    def tokenize(names: Sequence[str], split: str, limit: int | None) -> Path:
        return tokenize_cached(names, tokenizer, data.data_cache_path, data.reading, split, limit)

    valid_tokens = (batch.eval_iters * batch.eval_batch_size + 1) * batch.seq_length
    # For a stream that is all trained on, and for one from which a share is held out.
    all_limit, share_limit = (
        tokens_needed and math.ceil(_STREAM_MARGIN * tokens_needed / share)
        for share in (1, split.train)
    )
    train = valid = None
    may_have_own = not data.valid_data_path and data.split == DEFAULT_SPLIT
    if earlier := release_cache.trained_entry(data, tokenizer, trained, [all_limit, share_limit]):
        train = earlier.prefix
        with IndexedFile(train) as file:
            may_have_own &= len(earlier.tokens) == file.token_count  # Else a share was held out.
        if data.valid_data or may_have_own:
            valid = release_cache.validation_entry(data, tokenizer, train, valid_tokens)
    train_sources = [] if train else _without(data.train_data, data.valid_data)
    has_own = (has_validation_split(name, data.data_cache_path) for name in data.train_data)
    if not valid and data.valid_data:
        valid = tokenize(data.valid_data, FOR_VALIDATION, valid_tokens)
    elif not valid and may_have_own and any(has_own):
        logger.info("Validating on the data's own validation split.")
        valid = tokenize(data.train_data, "validation", valid_tokens)
    if train_sources:
        train = tokenize(train_sources, "train", all_limit if valid else share_limit)
    if train and valid and batch.eval_iters:
        valid = _unseen_rows(data, valid, train)
    return _as_dataset(train), _as_dataset(valid)


def refuse_indexed(source: str, flag: str) -> None:
    """A data list is a text file too, and the run would train on its few lines."""
    path = Path(source).expanduser()
    is_other_file = path.exists() and path.suffix not in (".bin", ".idx")
    if not is_other_file and Path(f"{without_suffix(str(path))}.idx").exists():
        right = "--data-path" if flag == "--train-data" else f"{flag}-path"
        raise UserError(f"{flag} takes raw text. {source} is indexed: pass it as {right}.")
    try:
        entries = read_list(path) if path.is_file() and path.stat().st_size < 4 << 20 else []
    except UserError:
        return
    first = next((without_suffix(entry.pattern) for entry in entries if entry.weight != 0), "")
    if first and (find_prefixes(first, path.parent) or find_prefixes(first, Path())):
        raise UserError(f"{flag} takes raw text. {source} is a list: pass it as --data-file-list.")


def _as_dataset(prefix: Path | None) -> DatasetConfig | None:
    return DatasetConfig((DataSource(Fraction(1), prefix.absolute(), CORPUS),)) if prefix else None


def _without(names: Sequence[str], valid_names: Sequence[str]) -> list[str]:
    """A glob or a folder of training files may take in the validation files too."""
    if not names or not valid_names:
        return list(names)
    valid = find_sources(valid_names, FOR_VALIDATION, quiet=True)
    held_out = {found.resolve() for found in valid if isinstance(found, Path)}
    kept: list[str] = []
    for name in without_held_out(names):
        sources = find_sources([name])
        others = [
            str(found) if isinstance(found, Path) else found.location
            for found in sources
            if not isinstance(found, Path) or found.resolve() not in held_out
        ]
        if dropped := len(sources) - len(others):
            logger.info(f"{name}: not training on {counted(dropped, 'file')} of --valid-data.")
        kept += others if dropped else [name]
    if not kept:
        raise UserError("--valid-data names all of --train-data. Name other files, or use --split.")
    return kept


def _unseen_rows(data: DataConfig, valid_prefix: Path, train_prefix: Path) -> Path:
    """A copy of the validation file without the documents that the training file has too."""
    with IndexedFile(valid_prefix) as valid, IndexedFile(train_prefix) as train:

        def build(folder: Path) -> None:
            with IndexedWriter(folder / "data", valid.dtype, valid.sidecar) as writer:
                for number in np.flatnonzero(~shared_sequences(valid, train)).tolist():
                    writer.add_document(valid.sequence(number))

        # The folders of cache entries are named for their content.
        key = ["unseen rows", valid_prefix.parent.name, train_prefix.parent.name]
        prefix = cache_entry(data.data_cache_path, key, build) / "data"
        total = valid.sequence_count
    with IndexedFile(prefix) as unseen:
        if total and not unseen.sequence_count:
            raise UserError(
                "Every validation row is in the training data too. Pass other --valid-data, or "
                "hold a share out with --split."
            )
        if shared_rows := total - unseen.sequence_count:
            logger.warning(
                f"Not scoring {shared_rows:,} of {counted(total, 'validation row')}, which the "
                "training data has too."
            )
    return prefix
