"""From samples to a batch, with its document masks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from megatron_lite.data.batch import IGNORED, Batch, Integers
from megatron_lite.data.blend.order import SampleLocation
from megatron_lite.data.blend.token_files import TokenFiles


@dataclass(frozen=True)
class DocumentMasks:
    """What the end of a document does. An EOD token belongs to the document that it ends."""

    eod_id: int
    mask_loss: bool = False
    reset_positions: bool = False
    reset_attention: bool = False


@dataclass(frozen=True)
class SampleReader:
    files: TokenFiles
    seq_length: int
    masks: DocumentMasks | None = None

    def tokens(self, sample: SampleLocation) -> Integers:
        """seq_length + 1 ids, or fewer where a held-out part is shorter than that."""
        stop = min(sample.offset + self.seq_length + 1, sample.part.tokens.stop)
        return self.files.read(sample.part.prefix, sample.offset, stop)

    def batch(self, samples: Sequence[SampleLocation], corpora: Integers) -> Batch:
        tokens = np.zeros((len(samples), self.seq_length), np.int64)
        labels = np.full_like(tokens, IGNORED)
        for row, sample in enumerate(samples):
            ids = self.tokens(sample)
            tokens[row, : len(ids) - 1] = ids[:-1]
            labels[row, : len(ids) - 1] = ids[1:]
        if self.masks is None:
            return Batch(tokens, labels, corpora)

        ends = tokens == self.masks.eod_id
        for sample, row_ends in zip(samples, ends, strict=True):
            self._add_indexed_ends(sample, row_ends, self.masks.eod_id)
        starts = np.zeros_like(ends)
        starts[:, 1:] = ends[:, :-1]
        positions = documents = None
        if self.masks.mask_loss:
            labels[ends] = IGNORED
        if self.masks.reset_positions:
            places = np.arange(self.seq_length, dtype=np.int64)
            positions = places - np.maximum.accumulate(places * starts, axis=1)
        if self.masks.reset_attention:
            documents = np.cumsum(starts, axis=1, dtype=np.int64)
        return Batch(tokens, labels, corpora, positions, documents)

    def _add_indexed_ends(self, sample: SampleLocation, ends: np.ndarray, eod_id: int) -> None:
        """Documents that no EOD closes end where the index says."""
        facts = self.files.facts_of(sample.part.prefix)
        if facts.eod_id == eod_id:
            return
        stop = sample.offset + self.seq_length + 1
        found = self.files.document_starts(sample.part.prefix, sample.offset, stop)
        starts = np.array(found, np.int64) - sample.offset
        if facts.last_id != eod_id:  # Then that id is a BOS where it opens a document, as in GPT-2.
            ends[starts[starts < self.seq_length]] = False
        ends[starts[starts > 0] - 1] = True
