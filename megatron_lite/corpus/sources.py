"""What --input and --train-data name: files, globs, folders and Hugging Face data sets."""

import glob
import logging
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from megatron_lite.corpus import archives, file_names
from megatron_lite.corpus.file_names import FOR_VALIDATION, LeftOut, split_of
from megatron_lite.corpus.hf_datasets import Dataset, DatasetShard, is_dataset_folder
from megatron_lite.runtime.errors import Problems, UserError, counted, listed

logger = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?)(?:@([^:]+))?(?::([^:]*))?(?::([^:]+))?")
_WILDCARD = re.compile(r"[*?[]")


def find_sources(
    names: Sequence[str], split: str = "train", *, quiet: bool = False
) -> list[Path | Dataset]:
    """In the order given, with each glob and folder sorted by name. Opens no data set.

    Only globs, folders and data sets have other splits than "train".
    """
    problems = Problems()
    found: dict[object, Path | Dataset] = {}
    repeated: list[Path | Dataset] = []
    for name in without_held_out(names, quiet=quiet) if split == "train" else names:
        left_out: LeftOut = defaultdict(list)
        with problems.collect():
            for source in _expand(name, split, left_out):
                identity = source.resolve() if isinstance(source, Path) else source
                if identity in found:
                    repeated.append(source)
                found.setdefault(identity, source)
        if not quiet and split in ("train", FOR_VALIDATION):
            file_names.log_left_out(name, left_out)
    problems.raise_if_any()
    if split == FOR_VALIDATION:
        check_scorable([*found.values()])
    if repeated and not quiet:
        some = listed((each if isinstance(each, Path) else each.location for each in repeated), 3)
        logger.warning(f"What is named more than once is read once: {some}")
    return list(found.values())


def check_scorable(sources: Sequence[Path | Dataset]) -> None:
    for source in sources:
        if isinstance(source, Path):
            archives.check_not_mixed(source)


def find_shards(sources: Sequence[Path | Dataset], split: str) -> list[Path | DatasetShard]:
    found = ([source] if isinstance(source, Path) else source.shards(split) for source in sources)
    return [shard for shards in found for shard in shards]


def has_split(names: Sequence[str], split: str) -> bool:
    """Whether any of these data sets, folders or globs has, say, a "validation" split."""
    return bool(find_shards(find_sources(names, split, quiet=True), split))


def local_files(sources: Sequence[Path | Dataset]) -> list[Path]:
    """The files themselves, and all those in the folders of data sets."""
    files: list[Path] = []
    for source in sources:
        if isinstance(source, Path):
            files.append(source)
        elif Path(source.location).is_dir():
            files += visible_files(Path(source.location))
    return files


def hub_dataset(name: str) -> Dataset | None:
    """The hub data set that this names, unless it is or looks like a path."""
    path, hub = Path(os.path.expanduser(name)), _HUB_NAME.fullmatch(name)
    if not hub or path.exists() or _WILDCARD.search(name):
        return None
    suffixes = (*file_names.DATA_SUFFIXES, *file_names.ARCHIVE_SUFFIXES)
    is_file_name = file_names.format_suffix(path) in suffixes or file_names.is_compressed(path)
    if is_file_name or ("/" in hub[1] and Path(hub[1]).parent.is_dir()):
        return None
    return Dataset(hub[1], hub[2], hub[3] or None, hub[4])


def matches(name: str) -> list[Path]:
    """The file or folder of this name, or those that it matches as a glob."""
    path = Path(os.path.expanduser(name))
    if name and path.exists():
        return [path]
    if not _WILDCARD.search(name):
        raise UserError(f"{name or 'An input with an empty name'} does not exist.")
    found = sorted(map(Path, glob.glob(str(path), recursive=True)), key=lambda p: p.parts)
    # With **, a folder's files are matches themselves.
    found = [match for match in found if "**" not in name or not match.is_dir()]
    found = [match for match in found if not file_names.is_sidecar(match)]
    if not found:
        raise UserError(f"No file matches {name}.")
    return found


def _expand(name: str, split: str, left_out: LeftOut) -> list[Path | Dataset]:
    if dataset := hub_dataset(name):
        return [dataset]
    given, paths = Path(os.path.expanduser(name)), matches(name)
    fixed = len(given.parts)  # how many parts of each path the user spelled out
    if paths != [given]:
        fixed = next(number for number, part in enumerate(given.parts) if _WILDCARD.search(part))
    asked_for = file_names.splits_named(Path(*given.parts[fixed:]))  # as by c4-validation.*.gz
    splits: dict[Path | Dataset, str | None] = {}  # None for a data set, which knows its own
    for path in paths:
        if path.is_dir() and is_dataset_folder(path):
            splits[Dataset(str(path))] = None
            continue
        for file in _files_at(path, left_out):
            is_data = file_names.is_data_or_archive(file)  # unlike test_a.py
            own = split_of(Path(*file.parts[fixed:])) if is_data else "train"
            splits[file] = "train" if own in asked_for else own
    if split == FOR_VALIDATION:
        if not given.is_dir():
            return list(splits)
        split = next((each for each in ("validation", "train") if each in splits.values()), "test")
    chosen = [source for source, own in splits.items() if own in (split, None)]
    others = [file for file, own in splits.items() if own != split and isinstance(file, Path)]
    if split == "train" and not chosen:
        raise UserError(
            f"{name} has only files {file_names.HELD_OUT}: {listed(others, 3)}. To read them all "
            "the same, name them alone, or put the split's word into a glob, as in '*test*'."
        )
    left_out[file_names.HELD_OUT if split == "train" else "of other splits"] += others
    return chosen


def _files_at(path: Path, left_out: LeftOut) -> list[Path]:
    if not path.is_dir():
        if not path.is_file():
            raise UserError(f"{path} is a pipe or a broken link. Name the files themselves.")
        return [path]
    everything = visible_files(path)
    packed = [file for file in everything if file_names.is_archive(file)]
    files = [file for file in everything if file_names.is_data(file)]
    if files:
        left_out["in archive format, which the other files may have come from"] += packed
    elif not packed:
        raise UserError(
            f"{path} holds no {', '.join(file_names.DATA_SUFFIXES)} file. "
            f"To read other files as text, name them with a glob such as '{path}/**/*.md'."
        )
    left_out[file_names.UNKNOWN_FORMAT] += sorted(set(everything).difference(files, packed))
    return files or packed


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


def without_held_out(names: Sequence[str], *, quiet: bool = False) -> list[str]:
    """The shell expands a glob without quotes, and then its matches look as if named one by one."""
    paths = {name: Path(os.path.abspath(os.path.expanduser(name))) for name in names}
    paths = {name: path for name, path in paths.items() if path.exists()}
    # A glob's matches are equally deep, and all that follows their common folder was matched.
    fixed = -1
    if len({len(path.parts) for path in paths.values()}) == 1:
        fixed = len(Path(os.path.commonpath(list(paths.values()))).parts)
    held_out = {
        name: path
        for name, path in paths.items()
        if split_of(Path(*path.parts[fixed:])) != "train"
        and (file_names.is_data_or_archive(path) or path.is_dir())
    }
    if len(held_out) == len(paths):
        return list(names)
    if held_out and not quiet:
        logger.info(
            f"Leaving out {counted(len(held_out), 'input')} {file_names.HELD_OUT}: "
            f"{listed(held_out, 3)}. A quoted glob with the split's word, as in '*test*', "
            "reads such files."
        )
    return [name for name in names if name not in held_out]
