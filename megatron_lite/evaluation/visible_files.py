"""What a generated program may read: the system and Python, and nothing in a home folder."""

import os
import site
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_PRIVATE = ("/home", "/root", "/run", "/tmp", "/var/tmp", "/dev")
_PYTHON_PARTS = ("bin", "lib", "lib64", "pyvenv.cfg")


def readable_paths() -> list[str]:
    """Landlock can only grant, so this lists everything that lies beside a private folder."""
    import pwd

    homes = [os.environ.get(name) for name in ("HOME", "HF_HOME", "TMPDIR")]
    with suppress(KeyError):  # A container can run as a user without a name.
        homes.append(pwd.getpwuid(os.getuid()).pw_dir)
    private = {Path(name).resolve() for name in filter(None, (*_PRIVATE, *homes))} - {Path("/")}
    # Python itself is often installed in a home folder.
    prefixes = {sys.prefix, sys.base_prefix}
    needed = [
        *(Path(prefix, part) for prefix in prefixes for part in _PYTHON_PARTS),
        *map(Path, site.getsitepackages()),
        *map(Path, filter(os.path.isabs, os.environ.get("LD_LIBRARY_PATH", "").split(":"))),
    ]
    python = [
        path for path in needed if not any(each.is_relative_to(path.resolve()) for each in private)
    ]
    return [str(path) for path in (*_beside(Path("/"), private), *python)]


def _beside(folder: Path, private: set[Path]) -> Iterator[Path]:
    for path in folder.iterdir() if os.access(folder, os.R_OK) else ():
        if path in private or os.path.islink(path):  # A link's target is judged where it lies.
            continue
        if any(each.is_relative_to(path) for each in private):
            yield from _beside(path, private)
        else:
            yield path
