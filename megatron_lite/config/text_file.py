"""Small text files that people write by hand."""

import json
from pathlib import Path

from megatron_lite.runtime.errors import UserError


def read_text(path: Path, given_as: str) -> str:
    """The file's text, whether it is UTF-8 or UTF-16, with or without a byte order mark."""
    try:
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise UserError(f"{given_as} {path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8."
        ) from None
