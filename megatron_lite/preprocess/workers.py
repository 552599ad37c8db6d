"""Tokenize parts: this thread reads and writes, in order, while a pool of threads encodes.

The tokenizer libraries free the GIL, so threads do what processes would, with nothing to pickle,
nothing left behind by a kill, and no fork inside a training rank.
"""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np

from megatron_lite.config.sections.data import ReadingConfig
from megatron_lite.corpus.records import RecordReader
from megatron_lite.corpus.texts import BLANK, documents
from megatron_lite.data.indexed.file import Sidecar, token_dtype
from megatron_lite.preprocess.parts import Encoded, JobPart, PartWriter
from megatron_lite.preprocess.progress import TokenizingProgress
from megatron_lite.runtime.errors import UserError, listed
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.simple import NullTokenizer

BATCH_LETTERS = 1 << 18  # The tokenizer libraries need much memory for each letter.


@dataclass(frozen=True)
class _Batch:
    writer: PartWriter
    counts: Counter[str]  # the part's
    output: int = 0
    size: int = 0
    result: Future[Encoded] | None = None  # None marks the end of the part


@dataclass(frozen=True)
class Workers:
    tokenizer: Tokenizer
    reading: ReadingConfig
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
                batch.counts[BLANK] += batch.size - len(encoded.lengths)
                if token_limit is not None:
                    encoded = encoded.first(token_limit)
                    token_limit -= len(encoded.tokens)
                batch.writer.append(batch.output, encoded)
                batch.counts.update(documents=len(encoded.lengths), tokens=len(encoded.tokens))
                self.progress.wrote(len(encoded.lengths), len(encoded.tokens))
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
            for output, texts in self._texts(part, reader):
                result = pool.submit(self._encode, texts, part)
                yield _Batch(writer, reader.counts, output, len(texts), result)
            yield _Batch(writer, reader.counts)

    def _texts(self, part: JobPart, reader: RecordReader) -> Iterator[tuple[int, list[str]]]:
        keys, takes_ids = self.reading.json_keys, isinstance(self.tokenizer, NullTokenizer)
        texts: list[list[str]] = [[] for _ in range(part.outputs)]
        size = 0
        for shard in part.shards:
            records = reader.read_shard(shard, keys)
            for key, text in documents(records, keys, reader, takes_ids=takes_ids):
                texts[key % part.outputs].append(text)  # With one output, all keys go to it.
                size += len(text) + 32  # Tiny documents cost memory beyond their letters.
                if size >= BATCH_LETTERS:
                    yield from ((output, some) for output, some in enumerate(texts) if some)
                    texts, size = [[] for _ in texts], 0
        yield from ((output, some) for output, some in enumerate(texts) if some)

    def _encode(self, texts: list[str], part: JobPart) -> Encoded:
        try:
            rows = self.tokenizer.encode_arrays(texts)
        except UserError as error:
            raise UserError(f"{listed(part.shards, 3)}: {error}") from None
        encoded, frame = Encoded(np.concatenate(rows), np.array([*map(len, rows)])), self.frame
        return encoded.framed(frame.bos_id, frame.eod_id, token_dtype(frame.vocab_size))
