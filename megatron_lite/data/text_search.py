"""The documents of an indexed file that hold given texts, in memory that ignores its size.

It compares text and not ids, because a text has other ids inside a document than alone.
"""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from megatron_lite.data.blend.token_files import TokenFiles
from megatron_lite.data.indexed.index import Index
from megatron_lite.data.text_matcher import Match, TextMatcher
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.spelling import Spelling

CHUNK_TOKENS = 1 << 15
_BLOCK_DOCUMENTS = 4096


class TextSearch:
    def __init__(self, texts: Sequence[str], tokenizer: Tokenizer, run_words: int) -> None:
        self._spelling = Spelling(tokenizer)
        # Through the tokenizer, which may change a text's case or its Unicode form.
        encoded = [np.array(tokenizer.encode(text), np.int64) for text in texts]
        spelled = [self._spelling.texts(ids, [0, len(ids)])[0] for ids in encoded]
        self.unspellable = [number for number, text in enumerate(spelled) if not text.strip()]
        self._matcher = TextMatcher(spelled, run_words)
        # The pieces of a long document overlap by more than any text, however it is spaced there.
        self._overlap = 2 * max(map(len, encoded)) + 1024

    def find(self, prefix: Path) -> Iterator[tuple[int, Match]]:
        """In the order of the documents."""
        for document, pieces in itertools.groupby(self._in_pieces(prefix), lambda pair: pair[0]):
            whole = Match()
            for _, match in pieces:
                whole.contained |= match.contained
                whole.overlapping |= match.overlapping
            yield document, whole

    def _in_pieces(self, prefix: Path) -> Iterator[tuple[int, Match]]:
        files = TokenFiles()  # It reads, and mapped pages would count as memory.
        for first, bounds in self._chunks(prefix):
            ids = files.read(prefix, bounds[0], bounds[-1])
            texts = self._spelling.texts(ids, [bound - bounds[0] for bound in bounds])
            for place, match in self._matcher.find(texts).items():
                yield first + place, match

    def _chunks(self, prefix: Path) -> Iterator[tuple[int, list[int]]]:
        """A document's number, and the bounds of it and the next ones, or of a piece of it."""
        stride, first, bounds = max(CHUNK_TOKENS, self._overlap), 0, [0]
        for document, end in enumerate(_document_ends(prefix)):
            if end - bounds[0] > stride and bounds[1:]:
                yield first, bounds
                first, bounds = document, bounds[-1:]
            while end - bounds[0] > stride + self._overlap:
                yield document, [bounds[0], bounds[0] + stride + self._overlap]
                bounds = [bounds[0] + stride]
            bounds.append(end)
        if bounds[1:]:
            yield first, bounds


def _document_ends(prefix: Path) -> Iterator[int]:
    documents = range(1, Index(prefix).document_count + 1)
    for first in range(0, len(documents), _BLOCK_DOCUMENTS):
        # A new mapping for each block gives back the pages of the last.
        yield from map(Index(prefix).document_start, documents[first : first + _BLOCK_DOCUMENTS])
