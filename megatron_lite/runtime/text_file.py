"""The one way from the bytes of a user's file to text."""

import io
import json
from pathlib import Path

from megatron_lite.runtime.errors import UserError

LARGEST_MB = 64


def encoding_of(start: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, by the byte order mark or else by the first character."""
    return json.detect_encoding(start)


def decode_text(content: bytes, name: str | Path) -> str:
    """The text without a byte order mark, and with LF for CRLF and CR."""
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding_of(content)).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{name}, line {line}: this is not UTF-8. Save the file as UTF-8."
        ) from None


def read_text(path: Path, given_as: str) -> str:
    """`given_as` is the flag that named the file."""
    try:
        with path.open("rb") as file:
            content = file.read((LARGEST_MB << 20) + 1)
    except OSError as error:
        raise UserError(f"{given_as} {path} cannot be read: {error.strerror}.") from None
    if len(content) > LARGEST_MB << 20:
        raise UserError(f"{given_as} {path} is over the limit of {LARGEST_MB} MB. Check the name.")
    return decode_text(content, path)
