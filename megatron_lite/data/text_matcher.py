"""Finding many texts in many documents at once: whole, or by a run of their words.

Both sides are reduced to lower-case words without punctuation, in which any span has a rolling hash
that array operations compute. A run of words matches by its 64-bit hash. A whole text is first
found by the hash of its middle, and then compared.
"""

import functools
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

_DROPPED, _SPACE, _END = 0, 1, 2  # No letter has one of these codes.
_BASE = 0x9E3779B97F4A7C15
_MIDDLES = (64, 48, 32, 24, 16, 12, 8, 6, 4, 3, 2, 1)  # the lengths that a text's middle may have
_TEXTS_AT_ONCE = 256


@dataclass
class Match:
    """Texts, by their place in the matcher's list."""

    contained: set[int] = field(default_factory=set)
    overlapping: set[int] = field(default_factory=set)  # by a run of words


class TextMatcher:
    def __init__(self, texts: Sequence[str], run_words: int) -> None:
        """With `run_words` 0, only whole texts match."""
        self._texts, self._run_words = [" ".join(text.split()) for text in texts], run_words
        self._without_letters: list[int] = []
        runs, middles = [], defaultdict(list)
        for first in range(0, len(texts), _TEXTS_AT_ONCE):
            words = _Words(self._texts[first : first + _TEXTS_AT_ONCE])
            if run_words:
                starts, stops = words.runs(run_words)
                owners = words.owners(starts)
                inside = owners == words.owners(stops)
                runs.append((words.hashes(starts, stops)[inside], first + owners[inside]))
            for number, span in enumerate(words.spans(), first):
                if middle := next((size for size in _MIDDLES if size <= len(span)), 0):
                    width, stride = _window(middle)
                    starts = span.start + (len(span) - middle) // 2 + np.arange(stride)
                    hashes = words.hashes(starts, starts + width)
                    middles[middle].append((hashes, np.full(stride, number)))
                elif self._texts[number]:
                    self._without_letters.append(number)
        self._runs = _HashTable(runs) if runs else None
        self._middles = {_window(middle): _HashTable(each) for middle, each in middles.items()}

    def find(self, documents: Sequence[str]) -> dict[int, Match]:
        """By a document's place in `documents`, for those that match."""
        words, found = _Words(documents), defaultdict[int, Match](Match)
        if self._runs:
            starts, stops = words.runs(self._run_words)
            for document, texts in self._runs.look_up(words, starts, words.hashes(starts, stops)):
                found[document].overlapping.update(texts)
        candidates = defaultdict[int, set[int]](set)
        for (width, stride), table in self._middles.items():
            starts = np.arange(0, words.length - width, stride)
            for document, texts in table.look_up(words, starts, words.windows(width, stride)):
                candidates[document].update(texts)
        for document in range(len(documents)) if self._without_letters else ():
            candidates[document].update(self._without_letters)
        for document, numbers in candidates.items():
            spaced = " ".join(documents[document].split())
            if contained := {number for number in numbers if self._texts[number] in spaced}:
                found[document].contained = contained
        return dict(sorted(found.items()))


def _window(middle: int) -> tuple[int, int]:
    """A width and a stride such that one of the windows lies inside any span of that length."""
    stride = max(1, middle // 4)
    return middle - stride + 1, stride


class _Words:
    """Texts as one array of codes, with one space around each word and _END after each text."""

    def __init__(self, texts: Sequence[str]) -> None:
        joined = " " + "   ".join(texts) + "   "
        codes = _codes().take(np.frombuffer(joined.encode("utf-32-le"), "<u4"), mode="clip")
        codes[np.cumsum([len(text) + 3 for text in texts]) - 1] = _END
        codes = codes[codes != _DROPPED]
        is_space = codes == _SPACE
        codes = codes[np.concatenate([[True], ~(is_space[1:] & is_space[:-1])])]
        self.length = len(codes)
        self._spaces, self._ends = np.flatnonzero(codes == _SPACE), np.flatnonzero(codes == _END)
        powers, self._inverses = _powers(self.length.bit_length())
        self._sums = np.zeros(self.length + 1, np.uint64)
        np.cumsum(codes * powers[: self.length], out=self._sums[1:])

    def hashes(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return (self._sums[stops] - self._sums[starts]) * self._inverses[starts]

    def windows(self, width: int, stride: int) -> np.ndarray:
        """`hashes` of the spans that start at range(0, length - width, stride)."""
        starts = slice(0, max(0, self.length - width), stride)
        return (self._sums[width:][starts] - self._sums[starts]) * self._inverses[starts]

    def runs(self, words: int) -> tuple[np.ndarray, np.ndarray]:
        return self._spaces[:-words], self._spaces[words:]

    def spans(self) -> list[range]:
        ends = self._ends.tolist()
        return [range(last + 2, end - 1) for last, end in zip([-1, *ends], ends, strict=False)]

    def owners(self, places: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._ends, places)


class _HashTable:
    """From a hash to the texts that have it. A bitmap turns most hashes away before the search."""

    def __init__(self, hashes_and_texts: Sequence[tuple[np.ndarray, np.ndarray]]) -> None:
        hashes, texts = map(np.concatenate, zip(*hashes_and_texts, strict=True))
        order = np.argsort(hashes)
        self._hashes, self._texts = hashes[order], texts[order]
        bits = min(28, len(hashes).bit_length() + 6)
        self._shift, self._bitmap = np.uint64(64 - bits), np.zeros(1 << bits, bool)
        self._bitmap[hashes >> self._shift] = True

    def look_up(
        self, words: _Words, starts: np.ndarray, hashes: np.ndarray
    ) -> Iterator[tuple[int, list[int]]]:
        """Each document with the texts of a hash that it has."""
        likely = np.flatnonzero(self._bitmap.take((hashes >> self._shift).view(np.int64)))
        firsts = np.searchsorted(self._hashes, hashes[likely])
        is_hit = self._hashes.take(firsts, mode="clip") == hashes[likely]
        owners = words.owners(starts[likely[is_hit]])
        for document, first in set(zip(owners.tolist(), firsts[is_hit].tolist(), strict=True)):
            stop = self._hashes.searchsorted(self._hashes[first], "right")
            yield document, self._texts[first:stop].tolist()


@functools.cache
def _codes() -> np.ndarray:
    """By code point. No letter lies beyond these, and the last is dropped."""

    def code(letter: str) -> int:
        if unicodedata.category(letter)[0] in "LMN":
            return ord(letter.lower()[0])
        return _SPACE if letter.isspace() else _DROPPED

    return np.array([*map(code, map(chr, range(0x34000))), _DROPPED], np.uint32)


@functools.cache
def _powers(bits: int) -> tuple[np.ndarray, np.ndarray]:
    """_BASE to the 1, 2, ... and to the 0, -1, ..., modulo 2 ** 64."""
    powers = np.full(1 << bits, _BASE, np.uint64).cumprod()
    inverses = np.full(1 << bits, pow(_BASE, -1, 1 << 64), np.uint64).cumprod()
    return powers, inverses * np.uint64(_BASE)
