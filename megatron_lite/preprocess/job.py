"""One preprocessing job: plan its parts, tokenize those not yet done, and join them."""

import dataclasses
import logging
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from megatron_lite.config.sections.data import ReadingConfig
from megatron_lite.corpus.records import MEGABYTE, WHOLE_TEXT_LETTERS
from megatron_lite.corpus.row_ids import NO_ID, check_id_key
from megatron_lite.corpus.snapshot import Snapshot, stamp, strict_stamp
from megatron_lite.corpus.texts import BLANK, MENDED
from megatron_lite.data.indexed.file import IndexedWriter, Sidecar, token_dtype
from megatron_lite.preprocess.ordering import Ordering
from megatron_lite.preprocess.parts import JobPart, Result, Shard, group, local_path, source_name
from megatron_lite.preprocess.progress import TokenizingProgress
from megatron_lite.preprocess.ranks import Ranks
from megatron_lite.preprocess.workers import Workers
from megatron_lite.runtime.errors import UserError, counted, listed
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.base import digest

logger = logging.getLogger(__name__)

RULES_VERSION = 2  # Raise it when the same input would give other documents, to retire old work.
REPEATS = "repeats"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe_skips(counts: Counter[str]) -> str:
    bad, blank = counted(counts["bad lines"], "bad line"), counted(counts[BLANK], "empty text")
    words = [f"skipped {bad} and {blank}"]
    if counts[MENDED]:
        words.append(f"put U+FFFD for broken surrogates in {counted(counts[MENDED], 'text')}")
    if counts[NO_ID]:
        words.append(f"found no id for {counted(counts[NO_ID], 'document')}")
    if REPEATS in counts:
        words.append(f"dropped {counted(counts[REPEATS], 'repeated document')}")
    return "; ".join(words)


@dataclass(frozen=True)
class Job:
    snapshot: Snapshot  # taken before the shards were listed
    shards: Sequence[Shard]
    tokenizer: Tokenizer
    reading: ReadingConfig  # from `with_separator`
    frame: Sidecar  # which ids go around each document
    prefixes: Sequence[Path]  # one for each key, or one for all
    parts_folder: Path
    threads: int = 1
    token_limit: int | None = None  # for each streamed data set
    log_interval: int | None = None
    ranks: Ranks = dataclasses.field(default_factory=Ranks)
    id_key: str | None = None
    ordering: Ordering = dataclasses.field(default_factory=Ordering)

    def _digest(self, shards: Sequence[Shard], stamp_of: Callable[[Path], Any], *more: Any) -> str:
        """Of all that decides the tokens of these shards, if they have no bad line."""
        reading = self.reading
        text_cut = min(WHOLE_TEXT_LETTERS, int(reading.max_record_mb * MEGABYTE))
        rules = [RULES_VERSION, reading.json_keys, reading.document_separator, text_cut]
        ids = [self.tokenizer.identity, self.frame.bos_id, self.frame.eod_id, self.token_limit]
        # The address of a file on the hub holds its commit, so revisions are never mixed.
        files = [stamp_of(path) if (path := local_path(each)) else str(each) for each in shards]
        cards = sorted({shard.card for shard in shards if not isinstance(shard, Path)})
        return digest([rules, len(self.prefixes), ids, files, cards, *more])

    def recipe(self) -> str:
        settings = dataclasses.asdict(self.reading)
        if self.id_key is not None or self.ordering != Ordering():
            settings |= {"id_key": self.id_key, **dataclasses.asdict(self.ordering)}
        return self._digest(self.shards, stamp, settings)

    def _parts(self, recipe: str) -> list[JobPart]:
        parts = []
        for shards in group(self.shards):
            # Where a stream ends depends on all its shards, and on what was skipped in them.
            stream = self._stream(shards[0]) and recipe
            name = self._digest(
                shards, strict_stamp, stream, self.id_key, *map(source_name, shards)
            )
            parts.append(
                JobPart(shards, self.parts_folder / name, len(self.prefixes), self.reading)
            )
        return parts

    def _stream(self, shard: Shard) -> str | None:
        """The shard's data set, if that is read only up to the limit. Files are read whole."""
        return None if self.token_limit is None or isinstance(shard, Path) else shard.dataset

    def run(self) -> Counter[str]:
        """Write the prefixes; return what was counted. The caller then clears the parts."""
        recipe = self.recipe()
        parts = self._parts(recipe)
        if len(set(self.ranks.each(lambda: digest([part.folder.name for part in parts])))) > 1:
            raise UserError("The ranks see different input files. Put them on a shared disk.")
        if (id_key := self.id_key) is not None:
            self.ranks.first(lambda: check_id_key(id_key, self.shards, self.reading))
        left = self.ranks.first(lambda: self._unfinished(parts))
        mine = [parts[number] for number in left[self.ranks.rank :: self.ranks.size]]
        try:
            self.ranks.each(lambda: self._tokenize(mine))
        except UserError:
            if self.ranks.rank == 0:
                for folder in [*(part.folder for part in parts), self.parts_folder]:
                    with suppress(OSError):  # It stays if it holds anything to go on from.
                        folder.rmdir()
            self.snapshot.check()  # A file that is being written ends in half a line.
            raise
        return self.ranks.first(lambda: self._join(parts, recipe))

    def _unfinished(self, parts: list[JobPart]) -> list[int]:
        """Their numbers, the largest first where ranks take them in turn."""
        left = [
            number
            for number, part in enumerate(parts)
            if self._stream(part.shards[0]) or part.result() is None
        ]
        if done := len(self.shards) - sum(len(parts[number].shards) for number in left):
            logger.info(f"resuming with {done:,} of {counted(len(self.shards), 'shard')} done")
        if self.ranks.size > 1:
            left.sort(key=lambda number: -parts[number].input_bytes)
            if len(left) < self.ranks.size:
                logger.info(f"only {counted(len(left), 'shard')} for {self.ranks.size} ranks")
        return left

    def _tokenize(self, parts: list[JobPart]) -> None:
        if not parts:
            return
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Our threads are the parallelism.
        streams: dict[str | None, list[JobPart]] = {}
        for part in parts:
            streams.setdefault(self._stream(part.shards[0]), []).append(part)
        is_sized = not any(streams) and all(map(local_path, self.shards))
        total_bytes = sum(part.input_bytes for part in parts) if is_sized else 0
        label = f"rank {self.ranks.rank}: " if self.ranks.size > 1 else ""
        with TokenizingProgress(total_bytes, self.log_interval, label) as progress:
            workers = Workers(
                self.tokenizer, self.reading, self.id_key, self.frame, self.threads, progress
            )
            for stream, some in streams.items():
                workers.tokenize(some, self.token_limit if stream else None)

    def _results(self, parts: list[JobPart]) -> Iterator[Result]:
        """Of every part but those that lie beyond the limit of their stream."""
        taken: Counter[str | None] = Counter()
        for part in parts:
            stream = self._stream(part.shards[0])
            if stream and taken[stream] >= (self.token_limit or 0):
                continue
            if (result := part.result()) is None:
                cause = "Something deleted them. Run the same command again."
                if self.ranks.size > 1:
                    cause = "Under mpiexec, --output-prefix must be on a disk that all hosts share."
                raise UserError(
                    f"The tokens of {part.shards[0]} are not in {self.parts_folder}. {cause}"
                )
            taken[stream] += result.counts["tokens"]
            yield result

    def _join(self, parts: list[JobPart], recipe: str) -> Counter[str]:
        results = list(self._results(parts))
        counts = sum((result.counts for result in results), Counter[str]())
        if not counts["documents"]:
            shutil.rmtree(self.parts_folder, ignore_errors=True)
            raise UserError(
                f"No documents under {', '.join(self.reading.json_keys)!r} in "
                f"{listed(self.shards, 3) or 'the input'}: "
                f"{describe_skips(counts)}. Check the input and --json-keys."
            )
        sidecar = dataclasses.replace(self.frame, recipe=recipe)
        if self.ordering != Ordering():
            logger.info(f"sorting {counted(counts['documents'], 'document')} on disk")
        written = 0
        with ExitStack() as writers:
            for output, prefix in enumerate(self.prefixes):
                writer = IndexedWriter(prefix, token_dtype(self.tokenizer.vocab_size), sidecar)
                self._write(writers.enter_context(writer), results, output, counts["documents"])
                writer.finish()  # No output is replaced before all are written.
                written += writer.document_count
            self.snapshot.check()
        if self.ordering.deduplicate:
            counts[REPEATS] = counts["documents"] - written
        return counts

    def _write(self, writer: IndexedWriter, results: list[Result], output: int, most: int) -> None:
        origins, dtype = writer.record_provenance(), writer.dtype
        batches = (each for result in results for each in result.documents(output, dtype, origins))
        size = sum(result.size(output) for result in results)
        for batch in self.ordering.apply(batches, most, size, dtype, self.parts_folder):
            entries = batch.entries
            writer.add_tokens(batch.tokens)
            writer.add_index(entries["length"], np.arange(len(batch) + 1))
            origins.add(entries["source"], entries["row"], entries["id_length"], batch.ids)
