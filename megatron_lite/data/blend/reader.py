"""From samples to a batch: without excluded documents, with FIM, and with document masks."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from megatron_lite.data.batch import IGNORED, Batch, Integers
from megatron_lite.data.blend.exclusions import Exclusions
from megatron_lite.data.blend.fim import FillInTheMiddle, Flags
from megatron_lite.data.blend.order import SampleLocation
from megatron_lite.data.blend.token_files import TokenFiles
from megatron_lite.runtime.seeds import derive_seed

Row = tuple[Integers, Flags]  # a sample's ids, and which of them end a document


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
    fim: FillInTheMiddle | None = None

    def tokens(self, sample: SampleLocation) -> Integers:
        """seq_length + 1 ids, or fewer where a held-out part is shorter than that."""
        stop = min(sample.offset + self.seq_length + 1, sample.part.tokens.stop)
        return self.files.read(sample.part.prefix, sample.offset, stop)

    def row(self, sample: SampleLocation, number: int, seed: int, exclusions: Exclusions) -> Row:
        """Excluded documents are cut out, not masked. The padding then follows every real token,
        so no causal model can see it, whatever lets its tokens meet.
        """
        ids = self.tokens(sample)
        ends = self._ends(sample, ids)
        if excluded := self.excluded(sample, number, exclusions):
            kept = np.ones(len(ids), bool)
            for span in excluded.values():
                kept[span] = False
            ids, ends = ids[kept], ends[kept]
        if self.fim:
            ids, ends = self.fim.apply(ids, ends, derive_seed(seed, "fim", number))
        return ids[: self.seq_length + 1], ends[: self.seq_length + 1]

    def excluded(
        self, sample: SampleLocation, number: int, exclusions: Exclusions
    ) -> dict[int, slice]:
        """The documents that are cut from this training sample, and their places in it."""
        content, length = sample.part.content, self.seq_length + 1
        if content not in exclusions.by_file:
            return {}
        first, starts = self._documents(sample, length)
        spans = enumerate(pairwise([0, *starts.tolist(), length]), first - 1)
        return {
            document: slice(start, stop)
            for document, (start, stop) in spans
            if start < stop and exclusions.holds(content, document, number)
        }

    def batch(self, rows: Sequence[Row], corpora: Integers) -> Batch:
        tokens = np.full((len(rows), self.seq_length), self.fim.pad_id if self.fim else 0, np.int64)
        labels, ends = np.full_like(tokens, IGNORED), np.zeros(tokens.shape, bool)
        real = [max(0, len(ids) - 1) for ids, _ in rows]
        for row, ((ids, own_ends), length) in enumerate(zip(rows, real, strict=True)):
            tokens[row, :length], labels[row, :length] = ids[:-1], ids[1:]
            ends[row, :length] = own_ends[:-1]
        lengths = None if set(real) <= {self.seq_length} else np.array(real, np.int64)
        if self.masks is None:
            return Batch(tokens, labels, corpora, lengths=lengths)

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
        return Batch(tokens, labels, corpora, positions, documents, lengths=lengths)

    def _ends(self, sample: SampleLocation, ids: Integers) -> Flags:
        """Documents that no EOD closes end where the index says."""
        user = self.masks or self.fim
        if user is None:
            return np.zeros(len(ids), bool)
        ends, facts = ids == user.eod_id, self.files.facts_of(sample.part.prefix)
        if facts.eod_id == user.eod_id:
            return ends
        starts = self._documents(sample, len(ids))[1]
        if facts.last_id != user.eod_id:  # Then it is a BOS where it opens a document, as in GPT-2.
            ends[starts] = False
        ends[starts[starts > 0] - 1] = True
        return ends

    def _documents(self, sample: SampleLocation, length: int) -> tuple[int, Integers]:
        """The number of the first document that starts in the sample, and where each starts."""
        prefix, offset = sample.part.prefix, sample.offset
        first, starts = self.files.documents_from(prefix, offset, offset + length)
        return first, np.array(starts, np.int64) - offset
