"""The documents of a plain text file."""

import io
import itertools
import re
from collections.abc import Iterable, Iterator

Line = tuple[int, str]  # with its number
_PARAGRAPH_START = re.compile(r"\n[^\S\n]*\n(?=[^\S\n]*\S)")


def documents(
    lines: Iterable[Line], separator: str | None, largest: int, piece: int
) -> Iterator[Line]:
    """Each with its first line. One above `largest` characters comes in pieces of about `piece`."""
    held, first, is_large = io.StringIO(), 0, False
    for line in itertools.chain(_separated(lines, separator) if separator else lines, [None]):
        if line is not None:
            first = first if held.tell() else line[0]
            held.write(line[1])
            if held.tell() <= largest:
                continue
            is_large = True
        text = held.getvalue()
        while is_large and (cut := _cut(text, largest, piece)):
            yield first, text[:cut]
            first, text = first + text.count("\n", 0, cut), text[cut:]
        held = io.StringIO()
        if line is not None:
            held.write(text)
        else:
            is_large = False
            if text and not text.isspace():
                yield first, text


def _cut(text: str, largest: int, piece: int) -> int:
    """Where the first piece ends: at a blank line if possible, else at a line end. 0 for no cut."""
    if paragraph := _PARAGRAPH_START.search(text, piece, largest):
        return paragraph.end()
    if len(text) <= largest:
        return 0
    return text.rfind("\n", 0, largest) + 1 or text.find("\n") + 1


def _separated(lines: Iterable[Line], separator: str) -> Iterator[Line | None]:
    """The lines without the separators at their start and end, and None for each of those."""
    marker = re.escape(separator)
    opening = re.compile(rf"(?:\s*{marker})++")
    closing = re.compile(rf"(?:\s*{re.escape(separator[::-1])})++")  # matched on the reversed line
    for line in lines:
        number, text = line
        if separator not in text:
            yield line
            continue
        if found := opening.match(text):
            text = text[found.end() :]
            yield None
        if found := closing.match(text[::-1]):
            yield number, text[: -found.end()]
            yield None
        elif text and not text.isspace():
            yield number, text
