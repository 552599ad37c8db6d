"""JSON, through Python's own parser.

It keeps integers of any size, and takes lone surrogates, NaN and raw tabs, which real corpora have
and strict parsers refuse.
"""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

from megatron_lite.runtime.errors import UserError

_BETWEEN_VALUES = re.compile(r"[ \t\r\n\ufeff]*")
_LONGEST_WORD = 16  # such as -Infinity or an escaped pair, which the end of a chunk may cut
DEEPEST = 128  # Code that walks a row, as a chat template does, then stays within Python's stack.
TOO_DEEP = f"lists and objects are nested deeper than the limit of {DEEPEST} levels"


class _Decoder(json.JSONDecoder):
    def raw_decode(self, s: str, idx: int = 0) -> tuple[Any, int]:
        try:
            return super().raw_decode(s, idx)
        except RecursionError:
            raise ValueError(TOO_DEEP) from None


_LENIENT = _Decoder(strict=False)


def parse(text: str) -> Any:
    """One value. Raises ValueError, which `reason` puts into words."""
    if is_too_deep(value := _LENIENT.decode(text)):
        raise ValueError(TOO_DEEP)
    return value


def is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, (dict, list)) else []
    for _ in range(DEEPEST):
        level = [
            inner
            for outer in level
            for inner in (outer.values() if isinstance(outer, dict) else outer)
            if isinstance(inner, (dict, list))
        ]
        if not level:
            return False
    return True


def values_in(line: str) -> list[Any]:
    """Several, at the seam of two files that were joined without a line end: {...}{...}."""
    found = []
    position = _skip_space(line, 0)
    while position < len(line):
        value, position = _LENIENT.raw_decode(line, position)
        found.append(value)
        position = _skip_space(line, position)
    return found


def values(
    chunks: Iterator[bytes], encoding: str, name: str, limit: int, too_large: str
) -> Iterator[tuple[int, Any]]:
    """Each item of arrays, or each object spread over lines, with its line; one held at a time."""
    cursor = _Cursor(chunks, encoding, name)
    while letter := cursor.next_letter():
        if letter != "[":
            yield cursor.line, cursor.value(limit, too_large)
            continue
        cursor.advance(1)
        while cursor.next_letter() != "]":
            yield cursor.line, cursor.value(limit, too_large)
            if cursor.next_letter() == ",":
                cursor.advance(1)
            elif cursor.next_letter() != "]":
                raise cursor.broken("the array is cut short or lacks a comma", cursor.line)
        cursor.advance(1)


def reason(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.pos + 1})"
    return str(error)  # nesting, or a number with more digits than Python takes


def _skip_space(text: str, position: int) -> int:
    match = _BETWEEN_VALUES.match(text, position)
    return match.end() if match else position


class _Cursor:
    """A place in a stream of JSON, with the text from there on read as it is needed."""

    def __init__(self, chunks: Iterator[bytes], encoding: str, name: str) -> None:
        self._texts = codecs.iterdecode(chunks, encoding, "surrogatepass")
        self._name, self._text, self._position = name, "", 0
        self.line = 1

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long value is not parsed again for every chunk."""
        held = [self._text[self._position :]]
        missing = len(held[0]) + 1
        try:
            while missing > 0 and (text := next(self._texts, "")):
                held.append(text)
                missing -= len(text)
        except UnicodeDecodeError as error:
            line = self.line + "".join(held).count("\n") + error.object.count(b"\n", 0, error.start)
            raise self.broken(f"not {error.encoding.upper()}", line) from None
        self._text, self._position = "".join(held), 0
        return len(held) > 1

    def advance(self, count: int) -> None:
        self.line += self._text.count("\n", self._position, self._position + count)
        self._position += count

    def next_letter(self) -> str:
        while True:
            self.advance(_skip_space(self._text, self._position) - self._position)
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def value(self, limit: int, too_large: str) -> Any:
        while True:
            end, failure = len(self._text), None
            try:
                value, end = _LENIENT.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                line = self.line + self._text.count("\n", self._position, error.pos)
                failure = self.broken(f"not valid JSON ({error.msg.removesuffix(' at')})", line)
                if "Unterminated" not in error.msg and error.pos < end - _LONGEST_WORD:
                    raise failure from None  # More text would not help.
            except ValueError as error:
                raise self.broken(reason(error), self.line) from None
            if end - self._position > limit:
                raise UserError(f"{self._name}, line {self.line}: {too_large}.")
            if failure is None:
                self.advance(end - self._position)
                return value
            if not self._read_more():
                raise failure

    def broken(self, problem: str, line: int) -> UserError:
        return UserError(
            f"{self._name}, line {line}: {problem}. Mend it: only in JSON Lines can a broken "
            "record be skipped."
        )
