"""SentencePiece BPE, several times as fast: the library's ids for each word are remembered.

BPE only joins neighbours that spell a piece. If no piece has a space after another character, no
join crosses the start of a word, so a text's ids are those of its words. SentencePiece itself
takes a whole text as one word. The look-ups are array operations, which free the GIL.
"""

import itertools
import threading
from typing import Any

import numpy as np
from sentencepiece import SentencePieceProcessor

from megatron_lite.tokenizer.sentencepiece_proto import SPACE, ModelProto, Piece, TrainerSpec

# The cache is a hash table in which a word replaces the one in its row. A row has 64 bytes: the
# word itself, padded with 0xFF (which no UTF-8 has), then the number of its ids, then the ids.
ROW_BITS, WORD_BYTES, MOST_IDS = 19, 16, 11
_ROW, _COUNT = 16, 4  # in uint32
_PADDING = np.triu(np.full((WORD_BYTES + 1, WORD_BYTES), 0xFF, np.uint8)).view(np.uint64).T.copy()
_MIXERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F], np.uint64)
_SEPARATOR = "\x01"  # between the new words of one call to the library
_CALL_BYTES = 2048  # The library is slower on long texts.


def splits_into_words(proto: Any) -> bool:
    pieces = [piece.piece for piece in proto.pieces]
    return (
        proto.trainer_spec.model_type == TrainerSpec.BPE
        and not proto.trainer_spec.treat_whitespace_as_suffix
        and proto.normalizer_spec.escape_whitespaces
        and SPACE in pieces  # An unknown space would join other unknown characters in one token.
        and not any(" " in piece or SPACE in piece.lstrip(SPACE) for piece in pieces)
        and not any(_SEPARATOR in piece and piece != _SEPARATOR for piece in pieces)
    )


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The numbers of each range(start, start + length), back to back."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


class WordEncoder:
    def __init__(self, processor: Any, proto: Any) -> None:
        self._processor, spec = processor, proto.normalizer_spec
        self._normalizes = bool(spec.precompiled_charsmap or spec.remove_extra_whitespaces)
        self._prefix = " " if spec.add_dummy_prefix else ""
        self._of_words = _processor_of_words(proto)
        self._separator_id = self._of_words.piece_to_id(_SEPARATOR)
        self._cache = np.full((1 << ROW_BITS, _ROW), 0xFFFFFFFF, np.uint32)
        self._lock = threading.Lock()

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """May be called from several threads at once."""
        normal = [self._normalized(text) for text in texts]
        rows = self._encode([b"" if _SEPARATOR in text else text.encode() for text in normal])
        return [
            row if len(row) else np.array(self._processor.encode(text), np.uint32)
            for text, row in zip(texts, rows, strict=True)
        ]

    def _normalized(self, text: str) -> str:
        if self._normalizes:
            return self._processor.normalize(text).replace(SPACE, " ")
        return text and self._prefix + text.replace(SPACE, " ")

    def _encode(self, texts: list[bytes]) -> list[np.ndarray]:
        bounds = np.cumsum([0, *map(len, texts)])
        data = np.frombuffer(b"".join([*texts, bytes(WORD_BYTES)]), np.uint8)
        is_space = data[: bounds[-1] + 1] == ord(" ")
        is_edge = np.concatenate([[True], is_space[1:] > is_space[:-1]])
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
            rows = self._cache.take(slots, axis=0)
        words = rows.view(np.uint64)
        new = np.flatnonzero((words[:, 0] != head) | (words[:, 1] != tail) | (lengths > WORD_BYTES))

        counts = rows[:, _COUNT].astype(np.intp)
        places = np.arange(_COUNT + 1, rows.size, _ROW)  # of each word's first id
        new_ids, firsts, counts[new] = self._ask_library(data, starts[new], lengths[new])
        places[new] = rows.size + firsts
        ids = np.concatenate([rows.ravel(), new_ids])[_ranges(places, counts)]

        fits = (lengths[new] <= WORD_BYTES) & (counts[new] <= MOST_IDS)
        new, firsts = new[fits], firsts[fits]
        words[new, 0], words[new, 1], rows[new, _COUNT] = head[new], tail[new], counts[new]
        rows[new, _COUNT + 1 :] = new_ids.take(firsts[:, None] + np.arange(MOST_IDS), mode="clip")
        _, one_a_slot = np.unique(slots[new], return_index=True)
        with self._lock:
            self._cache[slots[new[one_a_slot]]] = rows[new[one_a_slot]]
        return ids, counts

    def _ask_library(
        self, data: np.ndarray, starts: np.ndarray, lengths: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Ids, and for each word the place of its first one and their number."""
        joined, ends = data[_ranges(starts, lengths + 1)], np.cumsum(lengths + 1)
        joined[ends - 1] = ord(_SEPARATOR)
        cuts = ends[np.diff(ends // _CALL_BYTES, append=-1) != 0].tolist()
        calls = (joined[start:stop].tobytes() for start, stop in itertools.pairwise([0, *cuts]))
        found = itertools.chain.from_iterable(map(self._of_words.encode, calls))
        ids = np.fromiter(found, np.uint32)
        separators = np.flatnonzero(ids == self._separator_id)
        counts = np.diff(separators, prepend=-1) - 1
        return ids, separators - counts, counts


def _processor_of_words(original: Any) -> Any:
    """It takes text that is normalized already, and joins nothing to the separator."""
    proto = ModelProto(pieces=original.pieces, trainer_spec=original.trainer_spec)
    proto.normalizer_spec.add_dummy_prefix = proto.normalizer_spec.remove_extra_whitespaces = False
    present = next((piece for piece in proto.pieces if piece.piece == _SEPARATOR), None)
    (present or proto.pieces.add(piece=_SEPARATOR)).type = Piece.USER_DEFINED
    return SentencePieceProcessor(model_proto=proto.SerializeToString())
