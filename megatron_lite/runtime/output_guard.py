"""The check that every command makes before its work: may this output be written?"""

import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from megatron_lite.runtime.atomic import PARTIAL_SUFFIX
from megatron_lite.runtime.errors import UserError, describe_os_error


def check_output(
    path: Path,
    *,
    flag: str,
    inputs: Iterable[Path | str],
    kind: str,
    is_ours: Callable[[Path], bool],
    overwrite: bool,
    is_folder: bool = False,
) -> None:
    """Refuse an output that would destroy something, or that cannot be written.

    `is_ours` tells whether what lies at `path` is `kind` (such as "a plot"), and so was written
    by this kind of command. Nothing else is replaced, even with `overwrite`.
    """
    refuse_input(path, inputs, flag=flag)
    if os.path.lexists(path):
        if not path.exists():
            raise UserError(f"{path} is a link that leads nowhere. Choose another {flag}.")
        if not (path.is_dir() if is_folder else path.is_file()):
            wanted = "folder" if is_folder else "regular file"
            raise UserError(f"{path} already exists and is not a {wanted}. Choose another {flag}.")
        is_empty = not any(path.iterdir()) if is_folder else path.stat().st_size == 0
        if not (is_empty or is_ours(path)):
            raise UserError(
                f"{path} already exists and is not {kind}, so it is never replaced. "
                f"Choose another {flag}, or move it away."
            )
        if not (is_empty or overwrite):
            raise UserError(f"{path} already exists. Choose another {flag}, or pass --overwrite.")
    # A folder is written where a link leads, while a file takes the place of the link.
    check_writable((path.resolve() if is_folder else path).parent, flag=flag)


def refuse_input(output: Path, inputs: Iterable[Path | str], *, flag: str) -> None:
    """Refuse an output that is, holds or links to an input. Inputs that are no paths pass."""
    if (target := _identity(output)) is None:
        return
    is_folder = output.is_dir()
    for name in inputs:
        path = Path(os.path.expanduser(name))
        if (identity := _identity(path)) is None:
            continue
        if identity == target:
            raise UserError(
                f"{output} is both an input ({name}) and the output. Choose another {flag}."
            )
        if is_folder and any(_identity(folder) == target for folder in _folders_above(path)):
            raise UserError(f"{output} holds the input {name}. Choose another {flag}.")


def check_writable(folder: Path, *, flag: str) -> None:
    """Try a write in `folder`, or in the nearest folder above it if it is still to be made."""
    folder = folder.absolute()
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    try:
        with tempfile.TemporaryFile(dir=nearest, prefix=".", suffix=PARTIAL_SUFFIX) as probe:
            os.write(probe.fileno(), b"\0")
    except OSError as error:
        error.filename = nearest
        raise UserError(f"Cannot write {flag}: {describe_os_error(error)}") from None


def check_model_path(path: Path | str) -> None:
    """safetensors and tokenizers would fail on such a folder as if its files were damaged."""
    try:
        str(path).encode()
    except UnicodeEncodeError:
        raise UserError(
            f"The path {path} is not UTF-8, which a model's folder needs. Rename the folder."
        ) from None


def _identity(path: Path) -> tuple[int, int] | None:
    """The same for all names of a file: symbolic links, hard links, other mounts."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _folders_above(path: Path) -> set[Path]:
    """Those of its name, of its content, and of what its entries link to."""
    links = [entry for entry in path.iterdir() if entry.is_symlink()] if path.is_dir() else []
    places = [Path(os.path.abspath(path)), *(Path(os.path.realpath(p)) for p in (path, *links))]
    return {folder for place in places for folder in place.parents}
