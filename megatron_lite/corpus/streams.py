"""A file as a stream of bytes or of lines, whatever its compression and encoding."""

import io
from collections.abc import Callable, Iterator
from typing import Any

from xopen import xopen

from megatron_lite.runtime.errors import UserError

HEAD_BYTES = 1 << 16
_PZSTD_MAGIC = b"\x50\x2a\x4d\x18"  # a frame that zstd skips, and that xopen does not know


def decompressed(file: Any, name: str, on_read: Callable[[int], None]) -> io.BufferedReader:
    """The content of an open, buffered file. `peek()` gives its first HEAD_BYTES."""
    return io.BufferedReader(_Content(_Source(file, name, on_read), name), HEAD_BYTES)


class _Source(io.BufferedIOBase):
    """Counts what is read. It shows xopen no name, so that the content decides the codec."""

    def __init__(self, file: Any, name: str, on_read: Callable[[int], None]) -> None:
        self._file, self._label, self._on_read = file, name, on_read
        self.is_exhausted = False

    def readable(self) -> bool:
        return True

    def peek(self, size: int) -> bytes:
        return self._call(self._file.peek, size)

    def read(self, size: int | None = -1) -> bytes:
        data = self._call(self._file.read, size)
        self._on_read(len(data))
        self.is_exhausted = not data
        return data

    def _call(self, method: Callable[[Any], bytes], size: int | None) -> bytes:
        try:
            return method(size)
        except UserError:
            raise
        except Exception as error:  # A disk, the hub and an archive each have their own types.
            raise UserError(f"Cannot read {self._label}: {error}") from error


class _Content(io.RawIOBase):
    """Turns every way in which compressed data can fall short into a UserError."""

    def __init__(self, source: _Source, name: str) -> None:
        self._source, self._label = source, name
        codec = "zst" if source.peek(4).startswith(_PZSTD_MAGIC) else None
        untyped: Any = source
        self._stream = xopen(untyped, "rb", threads=0, format=codec)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._stream.read(len(buffer))
        except UserError:
            raise
        except EOFError:
            raise UserError(
                f"{self._label} is truncated: its compressed data stops early. Copy it again."
            ) from None
        except Exception as error:  # Each codec has its own type.
            raise self._damaged(str(error)) from None
        # Of joined files, bz2 and lzma take a damaged one for the end and drop all that follow.
        if not data and not self._source.is_exhausted:
            raise self._damaged("other bytes follow its compressed data")
        buffer[: len(data)] = data
        return len(data)

    def _damaged(self, reason: str) -> UserError:
        return UserError(f"{self._label} is damaged ({reason}). Copy it again.")


def lines(stream: Any, encoding: str, name: str, limit: int) -> Iterator[str | ValueError]:
    """Lines that end in LF, where the file has LF, CRLF or CR. A bad line is given as its error.

    LineTooLong comes as soon as a line passes `limit` bytes, and that line is never held whole.
    """
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    text = io.TextIOWrapper(stream, encoding, errors)
    try:
        while line := text.readline(limit + 1):
            is_ended = line.endswith("\n")
            if len(line) - is_ended > limit:
                yield LineTooLong()
                while line and not line.endswith("\n"):
                    line = text.readline(HEAD_BYTES)
            elif line.isascii():
                yield line
            else:
                content = line.encode("utf-8", errors)
                yield LineTooLong() if len(content) - is_ended > limit else _decoded(content)
    except UnicodeDecodeError as error:
        raise UserError(f"{name} is broken {encoding}: {error.reason}. Copy it again.") from None


class LineTooLong(ValueError):
    pass


def _decoded(content: bytes) -> str | UnicodeDecodeError:
    try:
        return content.decode("utf-8", "surrogatepass")  # Half a pair is mended later.
    except UnicodeDecodeError as error:
        return error
