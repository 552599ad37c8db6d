"""Tokenize parts: this thread reads and writes, in order, while a pool of threads encodes.

The tokenizer libraries free the GIL, so threads do what processes would, with nothing to pickle,
nothing left behind by a kill, and no fork inside a training rank.
"""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

import numpy as np

from megatron_lite.config.sections.data import ReadingConfig
from megatron_lite.corpus.records import RecordReader
from megatron_lite.corpus.row_ids import NO_ID, id_of
from megatron_lite.corpus.texts import BLANK, documents
from megatron_lite.data.indexed.file import Sidecar, token_dtype
from megatron_lite.data.indexed.provenance import encode_id
from megatron_lite.preprocess.documents import ENTRY, Documents
from megatron_lite.preprocess.parts import JobPart, PartWriter, source_name
from megatron_lite.preprocess.progress import TokenizingProgress
from megatron_lite.runtime.errors import UserError, listed
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.simple import NullTokenizer

BATCH_LETTERS = 1 << 18  # The tokenizer libraries need much memory for each letter.


@dataclass
class _Texts:
    """The next batch of one output. A part numbers its sources through all its batches."""

    source: int = -1
    source_name: str | None = None
    new_sources: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    origins: list[tuple[int, int, bytes]] = field(default_factory=list)  # source, row, id

    def add(self, text: str, source_name: str, row: int, row_id: bytes) -> None:
        if source_name != self.source_name:
            self.source, self.source_name = self.source + 1, source_name
            self.new_sources.append(source_name)
        self.texts.append(text)
        self.origins.append((self.source, row, row_id))


@dataclass(frozen=True)
class _Batch:
    writer: PartWriter
    counts: Counter[str]  # the part's
    output: int = 0
    size: int = 0
    new_sources: Sequence[str] = ()
    result: Future[Documents] | None = None  # None marks the end of the part


@dataclass(frozen=True)
class Workers:
    tokenizer: Tokenizer
    reading: ReadingConfig
    id_key: str | None
    frame: Sidecar
    threads: int
    progress: TokenizingProgress

    def tokenize(self, parts: Sequence[JobPart], token_limit: int | None = None) -> None:
        """With a limit, the parts end at the first document that reaches it between them."""
        with ExitStack() as cleanup:
            pool = ThreadPoolExecutor(self.threads, thread_name_prefix="tokenize")
            cleanup.callback(pool.shutdown, cancel_futures=True)
            for batch in self._in_order(self._batches(parts, pool, cleanup)):
                if batch.result is None:
                    batch.writer.finish(batch.counts)
                    continue
                encoded = batch.result.result()
                batch.counts[BLANK] += batch.size - len(encoded)
                if token_limit is not None:
                    encoded = encoded.first(token_limit)
                    token_limit -= len(encoded.tokens)
                batch.writer.append(batch.output, encoded, batch.new_sources)
                batch.counts.update(documents=len(encoded), tokens=len(encoded.tokens))
                if self.id_key is not None:
                    batch.counts[NO_ID] += int((encoded.entries["id_length"] == 0).sum())
                self.progress.wrote(len(encoded), len(encoded.tokens))
                if token_limit is not None and token_limit <= 0:
                    batch.writer.finish(batch.counts)
                    return

    def _in_order(self, batches: Iterator[_Batch]) -> Iterator[_Batch]:
        """Reads just far enough ahead to keep every thread busy."""
        waiting: deque[_Batch] = deque()
        try:
            for batch in batches:
                waiting.append(batch)
                while len(waiting) > self.threads + 1 or (waiting and not waiting[0].result):
                    yield waiting.popleft()
        except UserError:
            yield from waiting  # The shards before a bad one are still finished and kept.
            raise
        yield from waiting

    def _batches(
        self, parts: Sequence[JobPart], pool: ThreadPoolExecutor, cleanup: ExitStack
    ) -> Iterator[_Batch]:
        for part in parts:
            writer = cleanup.enter_context(closing(PartWriter(part)))
            reader = RecordReader(self.reading, self.progress.read)
            for output, some in self._texts(part, reader):
                result = pool.submit(self._encode, some, part)
                size = len(some.texts)
                yield _Batch(writer, reader.counts, output, size, some.new_sources, result)
            yield _Batch(writer, reader.counts)

    def _texts(self, part: JobPart, reader: RecordReader) -> Iterator[tuple[int, _Texts]]:
        keys, takes_ids = self.reading.json_keys, isinstance(self.tokenizer, NullTokenizer)
        columns = keys if self.id_key in (None, *keys) else (*keys, str(self.id_key))
        held, size = [_Texts() for _ in range(part.outputs)], 0
        for shard in part.shards:
            name, as_given = source_name(shard), str(shard)
            for record in reader.read_shard(shard, columns):
                source = name + record.file.removeprefix(as_given)  # with an archive's member
                row_id = b"" if self.id_key is None else encode_id(id_of(record, self.id_key))
                for key, text in documents([record], keys, reader, takes_ids=takes_ids):
                    # With one output, all keys go to it.
                    held[key % part.outputs].add(text, source, record.item or record.line, row_id)
                    size += len(text) + len(row_id) + 32  # Tiny documents cost memory too.
                    if size >= BATCH_LETTERS:
                        yield from (each for each in enumerate(held) if each[1].texts)
                        held, size = [_Texts(some.source, some.source_name) for some in held], 0
        yield from (each for each in enumerate(held) if each[1].texts)

    def _encode(self, some: _Texts, part: JobPart) -> Documents:
        try:
            rows = self.tokenizer.encode_arrays(some.texts)
        except UserError as error:
            raise UserError(f"{listed(part.shards, 3)}: {error}") from None
        entries = np.zeros(len(rows), ENTRY)
        entries["source"], entries["row"], ids = zip(*some.origins, strict=True)
        entries["length"], entries["id_length"] = [*map(len, rows)], [*map(len, ids)]
        tokens = np.concatenate(rows).astype(token_dtype(self.frame.vocab_size))
        encoded = Documents(entries, tokens, np.frombuffer(b"".join(ids), np.uint8))
        return encoded.framed(self.frame.bos_id, self.frame.eod_id)
