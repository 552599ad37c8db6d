"""--train-data and --valid-data: raw text, tokenized into the cache on first use."""

import hashlib
import logging
import math
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np

from megatron_lite.config.data import DEFAULT_SPLIT, DataConfig
from megatron_lite.config.train import TrainConfig
from megatron_lite.data.dataset_config import (
    DatasetConfig,
    DataSource,
    find_prefixes,
    without_suffix,
)
from megatron_lite.data.indexed import IndexedFile, IndexedWriter
from megatron_lite.data.list_file import read_list
from megatron_lite.data.split import Split
from megatron_lite.preprocess.cache import cache_entry, tokenize_cached
from megatron_lite.preprocess.sources import find_sources, has_split
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer import Tokenizer

logger = logging.getLogger(__name__)
CORPUS = "text"
_STREAM_MARGIN = 1.05  # The cut between training and validation falls on a document's end.


def open_raw(
    config: TrainConfig, tokenizer: Tokenizer, split: Split, tokens_needed: int | None
) -> tuple[DatasetConfig | None, DatasetConfig | None]:
    """The training set, and the validation set unless that is to be held out of it."""
    data, batch = config.data, config.batch
    train = valid = None
    valid_tokens = (batch.eval_iters * batch.global_batch_size + 1) * batch.seq_length
    train_sources = _without(data.train_data, data.valid_data)
    if data.valid_data:
        valid = _tokenize(data, data.valid_data, tokenizer, "train", valid_tokens)
    elif _has_own_validation(data):
        logger.info("Validating on the data's own validation split.")
        valid = _tokenize(data, data.train_data, tokenizer, "validation", valid_tokens)
    if train_sources:
        share = 1 if valid else split.train
        limit = tokens_needed and math.ceil(_STREAM_MARGIN * tokens_needed / share)
        train = _tokenize(data, train_sources, tokenizer, "train", limit)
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


def _has_own_validation(data: DataConfig) -> bool:
    chose_other = data.valid_data_path or data.split != DEFAULT_SPLIT
    return not chose_other and has_split(data.train_data, "validation")


def _without(names: Sequence[str], valid_names: Sequence[str]) -> list[str]:
    """A glob or a folder of training files may take in the validation files too."""
    if not names or not valid_names:
        return list(names)
    held_out = {found.resolve() for found in find_sources(valid_names) if isinstance(found, Path)}
    kept = []
    for name in names:
        files = [found for found in find_sources([name]) if isinstance(found, Path)]
        others = [str(file) for file in files if file.resolve() not in held_out]
        if len(others) < len(files):
            logger.info(f"{name}: not training on {len(files) - len(others)} --valid-data file(s).")
        kept += others if len(others) < len(files) else [name]
    if not kept:
        raise UserError("--valid-data names all of --train-data. Name other files, or use --split.")
    return kept


def _tokenize(
    data: DataConfig, sources: Sequence[str], tokenizer: Tokenizer, split: str, limit: int | None
) -> Path:
    return tokenize_cached(
        sources,
        tokenizer,
        _cache_dir(data),
        json_keys=data.json_keys,
        on_bad_line=data.on_bad_line,
        max_record_mb=data.max_record_mb,
        split=split,
        token_limit=limit,
    )


def _cache_dir(data: DataConfig) -> Path | None:
    return Path(data.data_cache_path) if data.data_cache_path else None


def _unseen_rows(data: DataConfig, valid_prefix: Path, train_prefix: Path) -> Path:
    """A copy of the validation file without the documents that the training file has too."""
    with IndexedFile(valid_prefix) as valid, IndexedFile(train_prefix) as train:

        def build(folder: Path) -> None:
            wanted = {_digest(valid.sequence(n)) for n in range(valid.sequence_count)}
            suspects = np.flatnonzero(np.isin(_outlines(train), _outlines(valid)))
            shared = wanted.intersection(_digest(train.sequence(n)) for n in suspects.tolist())
            with IndexedWriter(folder / "data", valid.dtype, valid.sidecar) as writer:
                for ids in map(valid.sequence, range(valid.sequence_count)):
                    if _digest(ids) not in shared:
                        writer.add_document(ids)

        # The folders of cache entries are named for their content.
        key = ["unseen rows", valid_prefix.parent.name, train_prefix.parent.name]
        prefix = cache_entry(_cache_dir(data), key, build) / "data"
        total = valid.sequence_count
    with IndexedFile(prefix) as unseen:
        if total and not unseen.sequence_count:
            raise UserError(
                "Every validation row is in the training data too. Pass other --valid-data, or "
                "hold a share out with --split."
            )
        if shared_rows := total - unseen.sequence_count:
            logger.warning(
                f"{shared_rows:,} of {total:,} validation rows are in the training data too, and "
                "are not scored."
            )
    return prefix


def _outlines(file: IndexedFile) -> np.ndarray:
    """A number for each sequence, from its length and three tokens: few then need hashing."""
    lengths = file.lengths.astype(np.int64)
    starts, tokens = np.cumsum(lengths) - lengths, file.tokens(0, file.token_count)
    outlines = lengths
    for quarter in (1, 2, 3):
        outlines = outlines * 1_000_003 + tokens[starts + lengths * quarter // 4]
    return outlines


def _digest(ids: np.ndarray) -> bytes:
    return hashlib.sha256(ids.tobytes()).digest()
