"""Asking the `datasets` library which files a data set has. Our own reader reads them."""

import io
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from megatron_lite.config.parsing.yaml_file import parse_yaml
from megatron_lite.corpus.file_names import (
    FOR_VALIDATION,
    HELD_OUT,
    SPLIT_WORDS,
    log_left_out,
    split_of,
)
from megatron_lite.runtime.errors import UserError, listed, require
from megatron_lite.runtime.hub import refuse_if_gated
from megatron_lite.runtime.text_file import decode_text

# The builders whose files we read, each with the options that a card must leave unset for that.
_OUR_FORMATS = {"json": ["field"], "text": [], "parquet": ["columns", "filters"], "arrow": []}
_MOST_CSV_COLUMNS = 1024


@dataclass(frozen=True)
class DatasetShard:
    """One file of a data set."""

    dataset: str  # says which data set, config and split
    location: str  # a path, or an hf:// address with its commit
    # For formats that only `datasets` reads, such as CSV.
    rows: Callable[[], Iterator[dict[str, Any]]] | None = field(default=None, compare=False)
    card: str = ""  # a folder's, since it holds the options for such formats

    def __str__(self) -> str:
        return self.location

    @property
    def path(self) -> Path | None:
        return None if "://" in self.location else Path(self.location)

    def open(self, mode: str) -> Any:
        if self.path:
            return self.path.open(mode)
        import fsspec

        with _explained(f"Cannot read {self}"):
            system, path = fsspec.core.url_to_fs(self.location)
            reader = io.BufferedReader(system.open(path, mode))
            reader.peek()
        return reader


def _was_saved_to_disk(folder: Path) -> bool:
    is_one_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return is_one_split or (folder / "dataset_dict.json").is_file()


def _card_header(folder: Path) -> bytes:
    card = folder / "README.md"
    header = re.match(rb"---\s(.*?)\n---", card.read_bytes(), re.DOTALL) if card.is_file() else None
    return header[1] if header else b""


def is_dataset_folder(folder: Path) -> bool:
    """Written by save_to_disk, or a repository whose card says which files are which split."""
    return _was_saved_to_disk(folder) or bool(re.search(rb"(?m)^configs:", _card_header(folder)))


def commit_of(name: str, revision: str | None) -> str:
    """The commit of a hub data set that `revision` names at this moment."""
    _require_datasets(name)
    from huggingface_hub import HfApi

    with _explained(f"{name} is no file or folder, and cannot be opened as a hub data set", name):
        return str(HfApi().dataset_info(name, revision=revision, expand=["sha"]).sha)


@dataclass(frozen=True)
class Dataset:
    """A hub id or a folder whose files the `datasets` library lists."""

    location: str
    revision: str | None = None
    config: str | None = None
    split: str | None = None  # given by the user, in place of the one that the reader wants

    def shards(self, wanted: str) -> list[DatasetShard]:
        is_main = wanted in ("train", FOR_VALIDATION)
        if self.split and not is_main:
            return []
        location, folder, config = self.location, Path(self.location), self.config or ""
        card = decode_text(_card_header(folder), folder / "README.md")
        parse_yaml(card, folder / "README.md")  # `datasets` sets no limit on nested aliases.
        builder, files = _list_files(location, self.revision, self.config)
        names = (self.split,) if self.split else SPLIT_WORDS["train" if is_main else wanted]
        split = next((name for name in names if name in files), None)
        if split is None:
            if not is_main:
                return []
            fix = f"{location}:{config}:SPLIT"
            if folder.is_dir():
                fix = "its files, with a glob" if builder else f"its folder, {location}/SPLIT"
            raise UserError(
                f"{location} has no split {names[0]}, only {listed(files)}. Name one: {fix}"
            )
        as_listed = self.split or wanted != "train"
        chosen = files[split] if as_listed else _without_held_out(files[split], card, location)
        name = f"{location}{'@' + self.revision if self.revision else ''}:{config}:{split}"
        if builder is None or _is_our_format(builder):
            return [DatasetShard(name, file) for file in chosen]
        return [DatasetShard(name, at, partial(_rows, builder, split, at), card) for at in chosen]


def _list_files(
    location: str, revision: str | None, config: str | None
) -> tuple[Any, dict[str, list[str]]]:
    """The builder, or None for a folder from save_to_disk, and each split's files."""
    datasets = _import_datasets(location)
    if not Path(location).is_dir():
        revision = commit_of(location, revision)  # Every address then names this commit.
    with _explained(f"{location} cannot be read as a data set", location):
        if _was_saved_to_disk(Path(location)):
            found = datasets.load_from_disk(location, keep_in_memory=False)
            by_split = found if isinstance(found, dict) else {"train": found}
            return None, {
                split: [file["filename"] for file in data.cache_files]
                for split, data in by_split.items()
            }
        # By its bare name, a folder called json or text would be taken for that builder.
        where = location if revision else os.path.abspath(location)
        builder = datasets.load_dataset_builder(where, config, revision=revision)
    return builder, {str(split): list(some) for split, some in builder.config.data_files.items()}


def _without_held_out(files: list[str], card: str, location: str) -> list[str]:
    """`datasets` puts all of a folder such as training_data into the train split."""
    names = {file: PurePath(file).name for file in files}
    kept = [file for file, name in names.items() if split_of(name) == "train" or name in card]
    if not kept:  # The data set says that these are its training files, and it has no others.
        return files
    log_left_out(location, {HELD_OUT: sorted(names[file] for file in names.keys() - kept)})
    return kept


def _is_our_format(builder: Any) -> bool:
    options = builder.config
    if builder.name not in _OUR_FORMATS or getattr(options, "sample_by", None) == "paragraph":
        return False
    is_unicode = (getattr(options, "encoding", None) or "utf").lower().startswith("utf")
    return is_unicode and not any(getattr(options, name) for name in _OUR_FORMATS[builder.name])


def _rows(builder: Any, split: str, file: str) -> Iterator[dict[str, Any]]:
    from datasets.data_files import DataFilesDict, DataFilesList

    if builder.name == "csv" and builder.info.features is None:
        # Cells stay as they were typed: pandas would turn 18 into 18.0, and "None" into a null.
        builder.config.converters = dict.fromkeys(range(_MOST_CSV_COLUMNS), str)
        builder.config.na_filter = False
    builder.config.data_files = DataFilesDict({split: DataFilesList([file], [()])})
    with _explained(f"Cannot read {file}"):
        yield from builder.as_streaming_dataset(split)


def _require_datasets(location: str) -> None:
    needed_for = f"{location} is no data file. Reading it as a Hugging Face data set"
    require("datasets", extra="datasets", needed_for=needed_for)


def _import_datasets(location: str) -> Any:
    _require_datasets(location)
    hide_torch = "torch" not in sys.modules and "USE_TORCH" not in os.environ
    if hide_torch:  # Otherwise every stream imports it, for a DataLoader that we do not use.
        os.environ["USE_TORCH"] = "0"
    try:
        import datasets
    finally:
        if hide_torch:
            del os.environ["USE_TORCH"]
    return datasets


@contextmanager
def _explained(what: str, hub_id: str | None = None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The network, Arrow and the hub each have their own types.
        if hub_id:
            refuse_if_gated(hub_id, error)
        raise UserError(f"{what}: {str(error).strip() or repr(error)}") from error
