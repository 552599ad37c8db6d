"""Streaming from the `datasets` library."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron_lite.runtime.errors import UserError, require
from megatron_lite.tokenizer.base import digest


@dataclass(frozen=True)
class DatasetShard:
    name: str  # says which data set, revision, config and split
    index: int
    count: int
    version: str  # changes when a folder's files do
    stream: Any = field(compare=False, repr=False)

    def __str__(self) -> str:
        return self.name if self.count == 1 else f"{self.name}, shard {self.index}"

    def rows(self) -> Iterator[dict[str, Any]]:
        with _explained(f"Cannot read {self}"):
            yield from self.stream.shard(self.count, self.index, contiguous=True)


def _was_saved_to_disk(folder: Path) -> bool:
    is_one_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return is_one_split or (folder / "dataset_dict.json").is_file()


def is_dataset_folder(folder: Path) -> bool:
    """Written by save_to_disk, or a repository whose card says which files are which split."""
    card = folder / "README.md"
    header = re.match(rb"---\s(.*?)\n---", card.read_bytes(), re.DOTALL) if card.is_file() else None
    return _was_saved_to_disk(folder) or bool(header and re.search(rb"(?m)^configs:", header[1]))


def open_dataset(
    location: str, revision: str | None, config: str | None, splits: Sequence[str], required: bool
) -> list[DatasetShard]:
    """The shards of the first of `splits` that the data set has."""
    datasets = _import_datasets(location)
    is_local = Path(location).is_dir()
    failure = "cannot be read as a data set" if is_local else "is neither a file nor a hub data set"
    with _explained(f"{location} {failure}"):
        if _was_saved_to_disk(Path(location)):
            found = datasets.load_from_disk(location)
        else:
            found = datasets.load_dataset(location, config, revision=revision, streaming=True)
    by_split = found if isinstance(found, dict) else {"train": found}
    split = next((name for name in splits if name in by_split), None)
    if split is None:
        if required:
            fix = (
                f"its folder, {location}/SPLIT" if is_local else f"{location}:{config or ''}:SPLIT"
            )
            known = ", ".join(map(str, by_split))
            raise UserError(f"{location} has no split {splits[0]}, only {known}. Name one: {fix}")
        return []
    stream = by_split[split]
    if isinstance(stream, datasets.Dataset):
        if not len(stream):
            return []
        stream = stream.to_iterable_dataset(max(1, min(len(stream), len(stream.cache_files))))
    name = f"{location}{'@' + revision if revision else ''}:{config or ''}:{split}"
    files = sorted(Path(location).rglob("*")) if is_local else []
    statuses = [(str(file), file.stat()) for file in files if file.is_file()]
    version = digest([(file, status.st_size, status.st_mtime_ns) for file, status in statuses])
    count = stream.num_shards
    return [DatasetShard(name, index, count, version, stream) for index in range(count)]


def _import_datasets(location: str) -> Any:
    needed_for = f"{location} is no data file. Reading it as a Hugging Face data set"
    require("datasets", extra="datasets", needed_for=needed_for)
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
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The network, Arrow and the hub each have their own types.
        raise UserError(f"{what}: {str(error).strip() or repr(error)}") from error
