"""How many bytes of UTF-8 text a run of tokens stands for."""

import numpy as np

from megatron_lite.tokenizer.base import Tokenizer
from megatron_lite.tokenizer.spelling import token_bytes


class TextBytes:
    def __init__(self, tokenizer: Tokenizer) -> None:
        spelled = [*token_bytes(tokenizer), b""]  # The last is for ids beyond the vocabulary.
        self._sizes = np.array([len(each) for each in spelled])
        # SentencePiece opens each document with a space that is not in the text.
        adds_space = b"".join(spelled[id_] for id_ in tokenizer.encode("a")).startswith(b" ")
        self._added = np.array([adds_space and each.startswith(b" ") for each in spelled])
        self._bounds = [id_ for id_ in (tokenizer.bos_id, tokenizer.eod_id) if id_ is not None]

    def count(self, tokens: np.ndarray, previous: np.ndarray) -> int:
        """`previous` has the token before each of `tokens`. Control tokens hold no text."""
        opening = tokens[np.isin(previous, self._bounds)]
        sizes, added = self._sizes.take(tokens, mode="clip"), self._added.take(opening, mode="clip")
        return int(sizes.sum() - added.sum())
