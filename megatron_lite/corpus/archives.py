"""The data files inside a tar or zip archive. Nothing is unpacked to disk."""

import tarfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from megatron_lite.corpus import file_names, streams
from megatron_lite.runtime.errors import UserError

Members = Iterator[tuple[str, Callable[[], Any] | None]]  # a link has nothing to open
_LARGEST_HEADER = 1 << 20


def is_tar(head: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(head[: tarfile.BLOCKSIZE], "utf-8", "replace")
    except tarfile.HeaderError:
        return False
    return True


def data_members(members: Members, archive: str) -> Iterator[tuple[str, Any]]:
    """The name and the open file of each member that would be read if it lay in a folder."""
    wants_all = file_names.split_of(PurePosixPath(archive).name) != "train"
    left_out: file_names.LeftOut = {}
    has_data = False
    for name, open_member in members:
        path = PurePosixPath(name)
        if any(part.startswith(".") and part != ".." for part in path.parts):
            continue
        if open_member is None:
            left_out.setdefault("stored as links", []).append(name)
        elif not file_names.is_data_or_archive(path):
            left_out.setdefault(file_names.UNKNOWN_FORMAT, []).append(name)
        elif not wants_all and file_names.split_of(path) != "train":
            left_out.setdefault(file_names.HELD_OUT, []).append(name)
        else:
            has_data = True
            with open_member() as file:
                yield f"{archive}/{path}", file
    if not has_data:
        held = "; ".join(["no file to read", *file_names.describe_left_out(left_out)])
        raise UserError(
            f"The archive {archive} holds {held}. Unpack it, and name its files with a glob."
        )
    file_names.log_left_out(archive, left_out)


def check_not_mixed(archive: Path) -> None:
    """For one that is to be scored. Of its splits, `data_members` would read the training files."""
    name = str(archive)
    if not file_names.is_archive(archive) or file_names.split_of(archive.name) != "train":
        return
    with archive.open("rb") as file:
        if archive.suffix.lower() == ".zip":
            members = zip_members(file, name)
        else:
            members = tar_members(streams.decompressed(file, name, lambda size: None), name)
        for path in (PurePosixPath(member) for member, _ in members):
            if file_names.is_data_or_archive(path) and file_names.split_of(path) != "train":
                raise UserError(
                    f"The archive {name} is divided into splits, as {path} shows, and only its "
                    "training files would be read. Unpack it, and name the folder."
                )


def tar_members(stream: Any, name: str) -> Members:
    try:
        # Zeros end an archive, and another may be joined to it.
        with tarfile.open(fileobj=stream, mode="r|", ignore_zeros=True, tarinfo=_Header) as tar:
            end = 0
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]  # It would keep millions.
                end = tar.offset
                if not member.isdir():
                    yield member.name, partial(tar.extractfile, member) if member.isfile() else None
            if tar.offset == end:
                raise tarfile.ReadError("it has no end mark")
    except tarfile.TarError as error:
        raise _damaged(name, error) from None


def zip_members(file: Any, name: str) -> Members:
    def open_member(member: zipfile.ZipInfo) -> Any:
        try:
            return archive.open(member)
        except (zipfile.BadZipFile, RuntimeError) as error:  # such as for a password
            raise UserError(f"Cannot read {name}: {error}. Unpack it.") from None

    try:
        archive = zipfile.ZipFile(file)
    except zipfile.BadZipFile as error:
        raise _damaged(name, error) from None
    with archive:
        for member in archive.infolist():
            if not member.is_dir():
                yield member.filename, partial(open_member, member)


def _damaged(name: str, error: Exception) -> UserError:
    return UserError(f"The archive {name} is truncated or damaged ({error}). Copy it again.")


class _Header(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Any:
        """tarfile passes over a damaged header in silence, and its file is lost."""
        module: Any = tarfile
        try:
            return super().fromtarfile(tar)
        except (module.InvalidHeaderError, module.TruncatedHeaderError, RecursionError) as error:
            raise tarfile.ReadError(str(error)) from None

    def _proc_member(self, tar: tarfile.TarFile) -> Any:
        """tarfile's hook for subclasses. It reads a long name or extended header into memory."""
        if not self.isfile() and self.size > _LARGEST_HEADER:
            raise tarfile.ReadError("a header is over 1 MB")
        return super()._proc_member(tar)  # type: ignore[misc]
