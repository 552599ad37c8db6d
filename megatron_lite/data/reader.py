"""Samples to batches: reading tokens from a bounded number of open files, and document masks."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from megatron_lite.data.batch import IGNORED, Batch, Integers
from megatron_lite.data.indexed import IndexedFile
from megatron_lite.data.order import Sample
from megatron_lite.data.parts import check_ids

# Two descriptors each. Under `ulimit -n 1024` that leaves most for sockets and checkpoints.
MOST_OPEN_FILES = 128


@dataclass(frozen=True)
class DocumentMasks:
    """What an end-of-document token does. It belongs to the document that it ends."""

    eod_id: int
    mask_loss: bool = False
    reset_positions: bool = False
    reset_attention: bool = False


class SampleReader:
    """Safe to share among streams and threads, which then share the limit on open files."""

    def __init__(
        self, seq_length: int, vocab_size: int | None = None, masks: DocumentMasks | None = None
    ) -> None:
        self._seq_length = seq_length
        self._vocab_size = vocab_size
        self._masks = masks
        self._files: OrderedDict[Path, IndexedFile] = OrderedDict()
        self._lock = threading.Lock()

    def tokens(self, sample: Sample) -> Integers:
        """seq_length + 1 ids, or fewer where a held-out part is shorter than that."""
        prefix = sample.part.prefix
        stop = min(sample.offset + self._seq_length + 1, sample.part.tokens.stop)
        with self._lock:
            ids = self._open(prefix).tokens(sample.offset, stop).astype(np.int64)
        check_ids(ids, prefix, sample.offset, self._vocab_size)
        return ids

    def batch(self, samples: Sequence[Sample], corpora: Integers) -> Batch:
        tokens = np.zeros((len(samples), self._seq_length), np.int64)
        labels = np.full_like(tokens, IGNORED)
        for row, sample in enumerate(samples):
            ids = self.tokens(sample)
            tokens[row, : len(ids) - 1] = ids[:-1]
            labels[row, : len(ids) - 1] = ids[1:]
        if self._masks is None:
            return Batch(tokens, labels, corpora)

        ends = tokens == self._masks.eod_id
        starts = np.zeros_like(ends)
        starts[:, 1:] = ends[:, :-1]
        positions = documents = None
        if self._masks.mask_loss:
            labels[ends] = IGNORED
        if self._masks.reset_positions:
            places = np.arange(self._seq_length, dtype=np.int64)
            positions = places - np.maximum.accumulate(places * starts, axis=1)
        if self._masks.reset_attention:
            documents = np.cumsum(starts, axis=1, dtype=np.int64)
        return Batch(tokens, labels, corpora, positions, documents)

    def _open(self, prefix: Path) -> IndexedFile:
        if prefix in self._files:
            self._files.move_to_end(prefix)
        else:
            if len(self._files) >= MOST_OPEN_FILES:
                self._files.popitem(last=False)[1].close()
            self._files[prefix] = IndexedFile(prefix)
        return self._files[prefix]
