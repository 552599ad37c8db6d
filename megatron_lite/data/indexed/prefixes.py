"""Finding the indexed files that a name or a glob stands for."""

import bisect
import fnmatch
import glob
import os
import re
from collections.abc import Callable
from pathlib import Path


def names_in(folder: Path) -> list[str]:
    """The names of the prefixes in a folder, sorted."""
    found = (glob.glob(f"*{end}", root_dir=folder, include_hidden=True) for end in (".idx", ".bin"))
    return sorted({name[:-4] for names in found for name in names})


def find_prefixes(
    pattern: str, folder: Path, names_in: Callable[[Path], list[str]] = names_in
) -> list[Path]:
    """Prefixes with a .bin or an .idx: one that lacks the other is reported, not passed over.

    With a cached `names_in`, thousands of globs in one folder need only one listing of it.
    """
    literal = absolute(folder / pattern)
    if os.path.lexists(f"{literal}.idx") or os.path.lexists(f"{literal}.bin"):
        return [literal]
    if not glob.has_magic(pattern):
        return []
    parent, last = os.path.split(pattern)
    start = re.split(r"[*?[]", last)[0]
    if start and not glob.has_magic(parent):
        names = names_in(folder / parent)
        first = bisect.bisect_left(names, start)
        stop = bisect.bisect_right(names, start, key=lambda name: name[: len(start)])
        matches = fnmatch.filter(names[first:stop], last)
        return [absolute(folder / parent / name) for name in matches]
    stem = pattern + "/*" if pattern.endswith("**") else pattern
    found = {
        name[:-4]
        for suffix in (".idx", ".bin")
        for name in glob.glob(stem + suffix, root_dir=folder, recursive=True)
    }
    return [absolute(folder / name) for name in sorted(found)]


def absent_halves(prefix: Path) -> list[str]:
    return [suffix for suffix in (".bin", ".idx") if not os.path.isfile(f"{prefix}{suffix}")]


def absolute(path: Path) -> Path:
    # ".." after a symbolic link leads out of its target, so it cannot just be cancelled.
    return path.parent.resolve() / path.name if ".." in path.parts else path.absolute()
