"""Texts to token arrays: by gigatoken where it gives the reference's ids, else by the reference.

The reference is the tokenizer's own library. gigatoken is about ten times as fast.
"""

import itertools
import logging
import random
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from megatron_lite.preprocess.gigatoken_forms import load_gigatoken
from megatron_lite.tokenizer import ByteTokenizer, Tokenizer
from megatron_lite.tokenizer.base import PROBE
from megatron_lite.tokenizer.huggingface import JsonTokenizer
from megatron_lite.tokenizer.sentencepiece_model import SentencePieceModel

logger = logging.getLogger(__name__)

# Where two tokenizer libraries tend to part ways.
ODD_TEXTS = [
    PROBE,
    " a leading space",
    "  two,\ta tab\r\nand an end ",
    "\n\n" + "".join(f"{' ' * count}x{'.' * count}{'=' * count}" for count in range(1, 40)),
    "I'M he'S 12345678901 \u0663\u00b2 \u00a0\u2003\u200b\u2028\x85\x00\x1f\ufeff\ufffd",
    "A\u030a \u212b \uff21 \u0e2a\u0e27\u0e31\u0e2a \u0928\u092e\u0938\u094d \u200d\u2695",
]
SAMPLES_PER_BATCH, SAMPLE_LETTERS = 4, 2048
BY_REFERENCE = "texts on which gigatoken could differ"


class FastPathMismatch(Exception):
    """gigatoken gave other ids than the reference, so none of its work can be trusted."""


@dataclass(frozen=True)
class Encoded:
    tokens: np.ndarray  # the documents back to back
    lengths: np.ndarray
    by_reference: int = 0  # documents that the fast path handed over

    @classmethod
    def of(cls, rows: list[Any], by_reference: int = 0) -> "Encoded":
        tokens = np.concatenate([np.asarray(row, np.uint32) for row in rows])
        return cls(tokens, np.array([len(row) for row in rows]), by_reference)

    def framed(self, bos_id: int | None, eod_id: int | None, dtype: np.dtype) -> "Encoded":
        """With BOS and EOD around each document, and without those that gave no token."""
        tokens, lengths = self.tokens.astype(dtype), self.lengths[self.lengths > 0]
        marks = [mark for mark in (bos_id, eod_id) if mark is not None]
        if marks:
            ends = np.cumsum(lengths)
            sides = [(bos_id, ends - lengths), (eod_id, ends)]
            places = np.stack([side for mark, side in sides if mark is not None], axis=1)
            tokens = np.insert(tokens, places.ravel(), np.tile(marks, len(lengths)))
        return Encoded(tokens, lengths + len(marks), self.by_reference)

    def first(self, count: int) -> "Encoded":
        """The fewest whole documents that have this many tokens."""
        lengths = self.lengths[: np.searchsorted(np.cumsum(self.lengths), count) + 1]
        return Encoded(self.tokens[: lengths.sum()], lengths, self.by_reference)


class ReferenceEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    def encode(self, texts: list[str]) -> Encoded:
        """May be called from several threads at once."""
        if isinstance(self.tokenizer, ByteTokenizer):
            return Encoded.of([np.frombuffer(text.encode(), np.uint8) for text in texts])
        return Encoded.of(self.tokenizer.encode_batch(texts))


class FastEncoder(ReferenceEncoder):
    def __init__(self, tokenizer: Tokenizer, fast: Any, suspect_ids: list[int]) -> None:
        super().__init__(tokenizer)
        self._fast = fast
        # gigatoken turns a typed <s> into BOS, where the reference leaves it as text. So any
        # document that comes out with such an id is done again.
        self._is_suspect = np.zeros(max(tokenizer.vocab_size, fast.vocab_size), bool)
        self._is_suspect[suspect_ids] = True

    def encode(self, texts: list[str]) -> Encoded:
        encoded = self._encode_unchecked(texts)
        ends = np.cumsum(encoded.lengths)
        chance = random.Random(zlib.crc32(texts[0][:SAMPLE_LETTERS].encode()))
        for number in chance.sample(range(len(texts)), min(len(texts), SAMPLES_PER_BATCH)):
            text = texts[number]
            ids = encoded.tokens[ends[number] - encoded.lengths[number] : ends[number]]
            if len(text) > SAMPLE_LETTERS:  # A whole book would cost as much as not being fast.
                start = chance.randrange(len(text) - SAMPLE_LETTERS)
                text = text[start : start + SAMPLE_LETTERS]
                ids = self._encode_unchecked([text]).tokens
            if ids.tolist() != self.tokenizer.encode(text):
                raise FastPathMismatch(f"the text that starts {text[:40]!r}")
        return encoded

    def _encode_unchecked(self, texts: list[str]) -> Encoded:
        # This call frees the GIL, and its word cache lasts only for the batch: memory stays flat.
        layout = self._fast.encode_batch(texts, parallel=False).layout
        offsets, tokens = np.asarray(layout.offsets), np.asarray(layout.content.data)
        places = np.flatnonzero(self._is_suspect[tokens])
        redo = np.unique(np.searchsorted(offsets, places, side="right") - 1).tolist()
        if not redo:
            return Encoded(tokens, np.diff(offsets))
        rows: list[Any] = [tokens[start:end] for start, end in itertools.pairwise(offsets)]
        redone = self.tokenizer.encode_batch([texts[number] for number in redo])
        for number, ids in zip(redo, redone, strict=True):
            rows[number] = ids
        return Encoded.of(rows, len(redo))


def fastest_encoder(tokenizer: Tokenizer) -> ReferenceEncoder:
    if not isinstance(tokenizer, SentencePieceModel | JsonTokenizer):
        return ReferenceEncoder(tokenizer)
    try:
        encoder = FastEncoder(tokenizer, *load_gigatoken(tokenizer))
        if any(
            encoder._encode_unchecked([t]).tokens.tolist() != tokenizer.encode(t) for t in ODD_TEXTS
        ):
            raise ValueError("its ids differ on a test text")
    except (ImportError, ValueError, RuntimeError, OSError) as error:
        logger.info(
            f"gigatoken cannot stand in for {tokenizer.name} ({str(error).splitlines()[0]}), "
            "so the slower reference library does the work."
        )
        return ReferenceEncoder(tokenizer)
    return encoder
