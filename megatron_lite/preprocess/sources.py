"""What --input and --train-data name: files, globs, folders and Hugging Face data sets."""

import glob
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron_lite.preprocess.hf_datasets import DatasetShard, is_dataset_folder, open_dataset
from megatron_lite.runtime.errors import Problems, UserError

logger = logging.getLogger(__name__)

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
TEXT_SUFFIXES = (".txt", ".text")
DATA_SUFFIXES = (*JSON_SUFFIXES, *TEXT_SUFFIXES, ".parquet")
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
# The words by which `datasets` sorts a folder's files into splits.
SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?)(?:@([^:]+))?(?::([^:]*))?(?::([^:]+))?")


@dataclass(frozen=True)
class Dataset:
    """A hub id or a folder that the `datasets` library streams."""

    location: str
    revision: str | None = None
    config: str | None = None
    split: str | None = None  # given by the user, in place of the one that the reader wants

    def shards(self, split: str) -> list[DatasetShard]:
        if self.split and split != "train":
            return []
        wanted = (self.split,) if self.split else SPLIT_WORDS[split]
        required = split == "train"
        return open_dataset(self.location, self.revision, self.config, wanted, required=required)


def format_suffix(path: Path) -> str:
    """The suffix under any compression suffix: .jsonl for a.jsonl.zst."""
    inner = path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path
    return inner.suffix.lower()


def find_sources(names: Sequence[str], split: str = "train") -> list[Path | Dataset]:
    """In the order given, with each glob and folder sorted by name. Opens no data set.

    Files named directly are training data; only folders and data sets have other splits.
    """
    problems = Problems()
    found: dict[object, Path | Dataset] = {}
    for name in names:
        with problems.collect():
            for source in _expand(name, split):
                identity = source.resolve() if isinstance(source, Path) else source
                if identity in found:
                    logger.warning(f"{source} is named more than once; it is read once.")
                found.setdefault(identity, source)
    problems.raise_if_any()
    return list(found.values())


def find_shards(sources: Sequence[Path | Dataset], split: str) -> list[Path | DatasetShard]:
    shards: list[Path | DatasetShard] = []
    for source in sources:
        shards += [source] if isinstance(source, Path) else source.shards(split)
    return shards


def has_split(names: Sequence[str], split: str) -> bool:
    """Whether any of these data sets or folders has, say, a "validation" split of its own."""
    return bool(find_shards(find_sources(names, split), split))


def _expand(name: str, split: str) -> list[Path | Dataset]:
    path = Path(os.path.expanduser(name))
    if name and path.exists():
        return _expand_path(path, split)
    if any(letter in name for letter in "*?["):
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)), key=lambda p: p.parts)
        # With **, a folder's files are matches themselves.
        matches = [match for match in matches if "**" not in name or not match.is_dir()]
        matches = [match for match in matches if not _is_sidecar(match)]
        if not matches:
            raise UserError(f"No file matches {name}.")
        return [source for match in matches for source in _expand_path(match, split)]
    hub = _HUB_NAME.fullmatch(name)
    looks_local = format_suffix(path) in DATA_SUFFIXES or path.suffix.lower() in _COMPRESSED
    if not hub or looks_local or ("/" in hub[1] and Path(hub[1]).parent.is_dir()):
        raise UserError(f"{name or 'An input with an empty name'} does not exist.")
    return [Dataset(hub[1], hub[2], hub[3] or None, hub[4])]


def _expand_path(path: Path, split: str) -> list[Path | Dataset]:
    if not path.is_dir():
        if not path.is_file():
            raise UserError(f"{path} is a pipe or a broken link. Name the files themselves.")
        return [path] if split == "train" else []
    if is_dataset_folder(path):
        return [Dataset(str(path))]
    everything = visible_files(path)
    files = [
        file
        for file in everything
        if format_suffix(file) in DATA_SUFFIXES
        or (file.suffix.lower() in _COMPRESSED and not format_suffix(file))
    ]
    files = [file for file in files if not _is_sidecar(file)]
    if not files:
        raise UserError(
            f"{path} holds no {', '.join(DATA_SUFFIXES)} file. "
            f"To read other files as text, name them with a glob such as '{path}/**/*.md'."
        )
    splits = {file: _split_of(file.relative_to(path)) for file in files}
    if "train" not in splits.values():  # Then a file named test.txt is just a file.
        splits = dict.fromkeys(files)
    chosen = [file for file in files if (splits[file] or "train") == split]
    if split == "train":
        _report(path, sorted(set(everything) - set(files)), "of no known data format")
        _report(path, sorted(set(files) - set(chosen)), "of its validation or test split")
    return list(chosen)


def visible_files(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise error

    files, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        is_new = os.path.realpath(parent) not in seen  # A link may lead in a circle.
        seen.add(os.path.realpath(parent))
        folders[:] = sorted(name for name in folders if is_new and not name.startswith("."))
        files += [Path(parent, name) for name in names if is_new and not name.startswith(".")]
    return sorted(files, key=lambda file: file.parts)


def _is_sidecar(path: Path) -> bool:
    """Our own output, when it was written among the input."""
    return path.name.endswith("_document.meta.json")


def _split_of(relative: Path) -> str | None:
    words = set(re.split(r"[^a-z]+", str(relative).lower()))
    return next((split for split, known in SPLIT_WORDS.items() if words & set(known)), None)


def _report(folder: Path, files: list[Path], reason: str) -> None:
    if files:
        names = ", ".join(str(file.relative_to(folder)) for file in files[:3])
        more = ", ..." if len(files) > 3 else ""
        logger.info(f"{folder}: leaving out {len(files):,} file(s) {reason}: {names}{more}")
