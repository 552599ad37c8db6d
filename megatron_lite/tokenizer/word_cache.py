"""Encoding a corpus several times as fast, by remembering the library's ids for each word.

A word starts at a space that follows a character other than white space. The cache suits a
tokenizer whose ids for a text are those of its words, each encoded alone. The look-ups are array
operations, which free the GIL.
"""

import itertools
import threading
from collections.abc import Callable

import numpy as np

# It is a hash table in which a word replaces the one in its row. A row has 64 bytes: the word
# itself, padded with 0xFF (which no UTF-8 has), then the number of its ids, then the ids.
ROW_BITS, WORD_BYTES, MOST_IDS = 19, 16, 11
_ROW, _COUNT = 16, 4  # in uint32
_PADDING = np.triu(np.full((WORD_BYTES + 1, WORD_BYTES), 0xFF, np.uint8)).view(np.uint64).T.copy()
_MIXERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F], np.uint64)
# The last byte but one of any white space beyond ASCII is one of these.
_MAY_BE_BLANK = np.isin(np.arange(256), [0xC2, 0x9A, 0x80, 0x81])

SEPARATOR = "\x01"  # between the new words of one call to the library
_CALL_BYTES = 2048  # The libraries are slower on long texts.


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The numbers of each range(start, start + length), back to back."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


class WordCache:
    def __init__(
        self,
        library: Callable[[list[str]], list[list[int]]],
        separator_id: int,
        normalize: Callable[[str], str] = str,
    ) -> None:
        """`library` has to take SEPARATOR as a token that separates the text around it."""
        self._library, self._separator_id = library, separator_id
        self._normalize = normalize
        self._rows = np.full((1 << ROW_BITS, _ROW), 0xFFFFFFFF, np.uint32)
        self._lock = threading.Lock()

    def encode(self, texts: list[str]) -> list[np.ndarray | None]:
        """None for a text that holds SEPARATOR. May be called from several threads at once."""
        texts = list(map(self._normalize, texts))
        rows = iter(self._encode([text.encode() for text in texts if SEPARATOR not in text]))
        return [None if SEPARATOR in text else next(rows) for text in texts]

    def _encode(self, texts: list[bytes]) -> list[np.ndarray]:
        bounds = np.cumsum([0, *map(len, texts)])
        data = np.frombuffer(b"".join([*texts, bytes(WORD_BYTES)]), np.uint8)
        is_edge = data == ord(" ")
        spaces = np.flatnonzero(is_edge)
        is_edge[spaces[(data[spaces - 1] <= ord(" ")) | _MAY_BE_BLANK[data[spaces - 2]]]] = False
        is_edge[bounds] = True
        edges = np.flatnonzero(is_edge)
        ids, counts = self._encode_words(data, edges[:-1], np.diff(edges))
        offsets = np.concatenate([[0], np.cumsum(counts)])[np.searchsorted(edges, bounds)]
        return [ids[start:stop] for start, stop in itertools.pairwise(offsets.tolist())]

    def _encode_words(
        self, data: np.ndarray, starts: np.ndarray, lengths: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Their ids back to back, and how many each has."""
        eight_bytes = np.ndarray(len(data) - 7, np.uint64, data, strides=(1,))  # from each place
        kept = np.minimum(lengths, WORD_BYTES)
        head, tail = (eight_bytes[starts + 8 * half] | _PADDING[half][kept] for half in (0, 1))
        slots = (((head * _MIXERS[0]) ^ (tail * _MIXERS[1])) >> (64 - ROW_BITS)).astype(np.intp)
        with self._lock:
            rows = self._rows.take(slots, axis=0)
        keys = rows.view(np.uint64)
        new = np.flatnonzero((keys[:, 0] != head) | (keys[:, 1] != tail) | (lengths > WORD_BYTES))

        counts = rows[:, _COUNT].astype(np.intp)
        new_ids, firsts, counts[new] = self._ask_library(data, starts[new], lengths[new])
        places = np.arange(_COUNT + 1, rows.size, _ROW)  # of each word's first id
        places[new] = rows.size + firsts
        ids = np.concatenate([rows.ravel(), new_ids])[_ranges(places, counts)]

        fits = (lengths[new] <= WORD_BYTES) & (counts[new] <= MOST_IDS)
        new, firsts = new[fits], firsts[fits]
        keys[new, 0], keys[new, 1], rows[new, _COUNT] = head[new], tail[new], counts[new]
        rows[new, _COUNT + 1 :] = new_ids.take(firsts[:, None] + np.arange(MOST_IDS), mode="clip")
        _, one_a_slot = np.unique(slots[new], return_index=True)
        with self._lock:
            self._rows[slots[new[one_a_slot]]] = rows[new[one_a_slot]]
        return ids, counts

    def _ask_library(
        self, data: np.ndarray, starts: np.ndarray, lengths: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Ids, and for each word the place of its first one and their number."""
        joined, ends = data[_ranges(starts, lengths + 1)], np.cumsum(lengths + 1)
        joined[ends - 1] = ord(SEPARATOR)
        cuts = [0, *ends[np.diff(ends // _CALL_BYTES, append=-1) != 0].tolist()]
        calls = [joined[start:stop].tobytes().decode() for start, stop in itertools.pairwise(cuts)]
        ids = np.fromiter(itertools.chain.from_iterable(self._library(calls)), np.uint32)
        separators = np.flatnonzero(ids == self._separator_id)
        counts = np.diff(separators, prepend=-1) - 1
        return ids, separators - counts, counts
