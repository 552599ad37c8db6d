"""Decoding a corpus by look-up, many times as fast as a tokenizer's own `decode`."""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from megatron_lite.tokenizer.base import Tokenizer
from megatron_lite.tokenizer.simple import ByteTokenizer


def token_bytes(tokenizer: Tokenizer) -> list[bytes]:
    """Each token's bytes as they read inside a text. A control token has none."""
    byte_of = {piece: byte for byte, piece in enumerate(ByteTokenizer().pieces()[:256])}
    # After another token, since decoders drop the space that opens a text.
    before = tokenizer.encode(tokenizer.probe)[-1]
    skip = len(tokenizer.decode([before]))

    def spell(token: int, piece: str) -> bytes:
        text = tokenizer.decode([before, token])[skip:]
        if "\ufffd" in text:  # It holds a part of a character, which only its name tells.
            if fallback := re.fullmatch("<0x([0-9A-F]{2})>", piece):
                return bytes.fromhex(fallback[1])
            if all(letter in byte_of for letter in piece):
                return bytes(byte_of[letter] for letter in piece)
        return text.encode()

    return [spell(token, piece or "") for token, piece in enumerate(tokenizer.pieces())]


class Spelling:
    """A control token reads as a space."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        spelled = [each or b" " for each in token_bytes(tokenizer)]
        self._bytes = np.array([*spelled, b" "], object)  # The last is for ids beyond these.

    def texts(self, ids: np.ndarray, bounds: Sequence[int]) -> list[str]:
        """The text of the ids from each bound to the next."""
        pieces = self._bytes.take(ids, mode="clip").tolist()
        spans = itertools.pairwise(bounds)
        return [b"".join(pieces[start:stop]).decode(errors="replace") for start, stop in spans]
