"""What a file's name says: its format, and the split that it belongs to."""

import logging
import re
from pathlib import PurePath
from typing import Any

from megatron_lite.runtime.errors import counted, listed

logger = logging.getLogger(__name__)

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
TEXT_SUFFIXES = (".txt", ".text")
DATA_SUFFIXES = (*JSON_SUFFIXES, *TEXT_SUFFIXES, ".parquet")
ARCHIVE_SUFFIXES = (".tar", ".tgz", ".zip")
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
# The words by which `datasets` sorts files into splits.
SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
FOR_VALIDATION = "valid-data"  # in place of a split's name, for what --valid-data names
LeftOut = dict[str, list[Any]]  # files that are not read, by the reason
HELD_OUT = "of a validation or test split"
UNKNOWN_FORMAT = "of no known data format"
_SPLIT_OF_WORD = {
    word + ending: split
    for split, words in SPLIT_WORDS.items()
    for word in words
    for ending in ("", "set", "data")
} | dict.fromkeys(("devtest", "heldout", "holdout"), "test")


def is_compressed(path: PurePath) -> bool:
    return path.suffix.lower() in COMPRESSED_SUFFIXES


def format_suffix(path: PurePath) -> str:
    """The suffix under any compression suffix: .jsonl for a.jsonl.zst."""
    return (path.with_suffix("") if is_compressed(path) else path).suffix.lower()


def is_data(path: PurePath) -> bool:
    suffix = format_suffix(path)
    is_known = suffix in DATA_SUFFIXES or (is_compressed(path) and not suffix)
    return is_known and not is_sidecar(path)


def is_archive(path: PurePath) -> bool:
    return format_suffix(path) in ARCHIVE_SUFFIXES


def is_data_or_archive(path: PurePath) -> bool:
    return is_data(path) or is_archive(path)


def is_sidecar(path: PurePath) -> bool:
    """Our own output, when it was written among the input."""
    return path.name.endswith("_document.meta.json")


def words_of(path: PurePath | str) -> list[str]:
    return re.split(r"[^a-z]+", str(path).lower())


def splits_named(path: PurePath | str) -> list[str]:
    words = words_of(re.sub(r"(?i)(h[eo]ld)[-_ ](out)", r"\1\2", str(path)))
    return [_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD]


def split_of(path: PurePath | str) -> str:
    """The last word that names a split decides: training_data/test.jsonl is a test file."""
    return ["train", *splits_named(path)][-1]


def describe_left_out(left_out: LeftOut) -> list[str]:
    some = ((reason, files) for reason, files in left_out.items() if files)
    return [f"{counted(len(files), 'file')} {reason}: {listed(files, 3)}" for reason, files in some]


def log_left_out(name: str, left_out: LeftOut) -> None:
    for note in describe_left_out(left_out):
        logger.info(f"{name}: leaving out {note}")
