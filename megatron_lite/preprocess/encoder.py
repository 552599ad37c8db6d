"""Texts to the token arrays that an indexed file holds."""

from dataclasses import dataclass

import numpy as np

from megatron_lite.tokenizer import Tokenizer


@dataclass(frozen=True)
class Encoded:
    tokens: np.ndarray  # the documents back to back
    lengths: np.ndarray

    def framed(self, bos_id: int | None, eod_id: int | None, dtype: np.dtype) -> "Encoded":
        """With BOS and EOD around each document, and without those that gave no token."""
        tokens, lengths = self.tokens.astype(dtype), self.lengths[self.lengths > 0]
        marks = [mark for mark in (bos_id, eod_id) if mark is not None]
        if marks:
            ends = np.cumsum(lengths)
            sides = [(bos_id, ends - lengths), (eod_id, ends)]
            places = np.stack([side for mark, side in sides if mark is not None], axis=1)
            tokens = np.insert(tokens, places.ravel(), np.tile(marks, len(lengths)))
        return Encoded(tokens, lengths + len(marks))

    def first(self, count: int) -> "Encoded":
        """The fewest whole documents that have this many tokens."""
        lengths = self.lengths[: np.searchsorted(np.cumsum(self.lengths), count) + 1]
        return Encoded(self.tokens[: lengths.sum()], lengths)


def encode_texts(tokenizer: Tokenizer, texts: list[str]) -> Encoded:
    """May be called from several threads at once."""
    rows = tokenizer.encode_arrays(texts)
    return Encoded(np.concatenate(rows), np.array([len(row) for row in rows]))
