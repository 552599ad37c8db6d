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


def encode_texts(tokenizer: Tokenizer, texts: list[str]) -> Encoded:
    """May be called from several threads at once."""
    return ReferenceEncoder(tokenizer).encode(texts)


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
        chance = random.Random(zlib.crc32(texts[0][:SAMPLE_LETTERS].encode()))
        samples = []
        for text in chance.sample(texts, min(len(texts), SAMPLES_PER_BATCH)):
            # A stretch only: checking a whole book would cost as much as not being fast.
            start = chance.randint(0, max(0, len(text) - SAMPLE_LETTERS))
            samples.append(text[start : start + SAMPLE_LETTERS])
        return self.encode_checked(texts, samples)

    def encode_checked(self, texts: list[str], samples: list[str]) -> Encoded:
        """The samples ride in the same call, since each call has a large fixed cost."""
        tokens, offsets = self._run_gigatoken(texts + samples)
        places = np.flatnonzero(self._is_suspect[tokens])
        redo = set((np.searchsorted(offsets, places, side="right") - 1).tolist())
        for number, sample in enumerate(samples, len(texts)):
            ids = tokens[offsets[number] : offsets[number + 1]].tolist()
            if number not in redo and ids != self.tokenizer.encode(sample):
                raise FastPathMismatch(f"they disagree on the text that starts {sample[:40]!r}")
        offsets = offsets[: len(texts) + 1]
        numbers = sorted(number for number in redo if number < len(texts))
        if not numbers:
            return Encoded(tokens[: offsets[-1]], np.diff(offsets))
        rows: list[Any] = [tokens[start:end] for start, end in itertools.pairwise(offsets)]
        redone = self.tokenizer.encode_batch([texts[number] for number in numbers])
        for number, again in zip(numbers, redone, strict=True):
            rows[number] = again
        return Encoded.of(rows, len(numbers))

    def _run_gigatoken(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        # This call frees the GIL, and its word cache lasts only for the batch: memory stays flat.
        layout = self._fast.encode_batch(texts, parallel=False).layout
        return np.asarray(layout.content.data), np.asarray(layout.offsets)


def fastest_encoder(tokenizer: Tokenizer) -> ReferenceEncoder:
    if not isinstance(tokenizer, SentencePieceModel | JsonTokenizer):
        return ReferenceEncoder(tokenizer)
    try:
        encoder = FastEncoder(tokenizer, *load_gigatoken(tokenizer))
        encoder.encode_checked([], ODD_TEXTS)
    except (FastPathMismatch, ImportError, ValueError, RuntimeError, OSError) as error:
        logger.info(
            f"gigatoken cannot stand in for {tokenizer.name} ({str(error).splitlines()[0]}), "
            "so the slower reference library does the work."
        )
        return ReferenceEncoder(tokenizer)
    return encoder
