"""A file as chunks of UTF-8, whatever its compression and encoding."""

import bz2
import codecs
import itertools
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import zstandard

from megatron_lite.runtime.errors import UserError

Chunks = Iterator[bytes]
_CHUNK = 1 << 18
_COMPRESSED_STEP = 1 << 12  # small, since a few bytes can stand for megabytes
_DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    b"\x1f\x8b": lambda: zlib.decompressobj(wbits=31),
    b"\x28\xb5\x2f\xfd": lambda: _zstd(),
    b"\x50\x2a\x4d\x18": lambda: _zstd(),  # pzstd starts with a frame to skip.
    b"\xfd7zXZ\0": lzma.LZMADecompressor,
    **{b"BZh%d1AY&SY" % level: bz2.BZ2Decompressor for level in range(1, 10)},
}
_MARKS = {  # UTF-32's little-endian mark starts with UTF-16's, so it comes first.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def peek(chunks: Chunks, size: int) -> tuple[bytes, Chunks]:
    """At least `size` bytes if there are that many, and the chunks from the start again."""
    taken: list[bytes] = []
    total = 0
    while total < size and (chunk := next(chunks, None)) is not None:
        taken.append(chunk)
        total += len(chunk)
    head = b"".join(taken)
    return head, itertools.chain([head], chunks)


def utf8_chunks(path: Path, on_read: Callable[[int], None]) -> Chunks:
    head, chunks = peek(_raw_chunks(path, on_read), 16)
    for magic, start in _DECOMPRESSORS.items():
        if head.startswith(magic):
            head, chunks = peek(_decompressed(chunks, start, path), 1024)
            break
    if encoding := _wide_encoding(head):
        return _transcoded(chunks, encoding, path)
    return itertools.chain([next(chunks).removeprefix(codecs.BOM_UTF8)], chunks)


def _raw_chunks(path: Path, on_read: Callable[[int], None]) -> Chunks:
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            on_read(len(chunk))
            yield chunk


def _zstd() -> Any:
    return zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj()  # for --long=31


def _decompressed(chunks: Chunks, start: Callable[[], Any], path: Path) -> Chunks:
    """Reads members joined end to end. zstandard's own reader takes a cut file for a whole one."""
    member = None
    for chunk in chunks:
        for offset in range(0, len(chunk), _COMPRESSED_STEP):
            data = chunk[offset : offset + _COMPRESSED_STEP]
            while data := data if member else data.lstrip(b"\0"):  # Tape padding may follow one.
                member = member or start()
                try:
                    yield member.decompress(data)
                except (zlib.error, zstandard.ZstdError, lzma.LZMAError, OSError) as error:
                    raise UserError(f"{path} is damaged ({error}). Copy it again.") from None
                data, member = (member.unused_data, None) if member.eof else (b"", member)
    if member:
        raise UserError(f"{path} is truncated: its compressed data stops early. Copy it again.")


def _wide_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows as a zero beside each ASCII letter.
    even, odd = head[0:1024:2], head[1:1024:2]
    for encoding, letters, zeros in (("utf-16-le", even, odd), ("utf-16-be", odd, even)):
        if zeros.count(0) > len(zeros) / 2 and 0 not in letters:
            return encoding
    return None


def _transcoded(chunks: Chunks, encoding: str, path: Path) -> Chunks:
    try:
        for text in codecs.iterdecode(chunks, encoding, "surrogatepass"):
            yield text.encode("utf-8", "surrogatepass")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is broken {encoding}: {error.reason}. Copy it again.") from None


def lines(chunks: Chunks, limit: int) -> Iterator[bytes | None]:
    """Lines without their ends, which are LF, CRLF or CR. None stands for one over the limit.

    It comes as soon as the limit is passed, and that line is never held whole.
    """
    pending: list[bytes] = []
    size, after_cr = 0, False
    for chunk in filter(None, chunks):
        chunk, after_cr = chunk.removeprefix(b"\n") if after_cr else chunk, chunk.endswith(b"\r")
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *ended, rest = chunk.split(b"\n")
        for line in ended:
            if size <= limit:
                yield b"".join([*pending, line]) if size + len(line) <= limit else None
            pending, size = [], 0
        if size <= limit:
            pending.append(rest)
            size += len(rest)
            if size > limit:
                pending = []
                yield None
    if size <= limit:
        yield b"".join(pending)  # Empty after a final line end, so joining gives the file back.
