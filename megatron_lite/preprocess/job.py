"""One preprocessing job: plan its parts, tokenize those not yet done, and join them."""

import dataclasses
import logging
import os
import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_lite.config.preprocess import ReadingConfig
from megatron_lite.data.indexed import IndexedWriter, Sidecar, token_dtype
from megatron_lite.preprocess.parts import Part, Shard, group, stamp
from megatron_lite.preprocess.progress import Progress
from megatron_lite.preprocess.ranks import Ranks
from megatron_lite.preprocess.records import MEGABYTE, WHOLE_TEXT_BYTES
from megatron_lite.preprocess.texts import BLANK, MENDED
from megatron_lite.preprocess.workers import Workers
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.base import digest

logger = logging.getLogger(__name__)

RULES_VERSION = 1  # Raise it when the same input would give other documents, to retire old work.


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe_skips(counts: Counter[str]) -> str:
    words = [f"skipped {counts['bad lines']:,} bad lines and {counts[BLANK]:,} empty texts"]
    if counts[MENDED]:
        words.append(f"put U+FFFD for broken surrogates in {counts[MENDED]:,} texts")
    return "; ".join(words)


@dataclass(frozen=True)
class Job:
    shards: Sequence[Shard]
    tokenizer: Tokenizer
    reading: ReadingConfig
    frame: Sidecar  # which ids go around each document
    prefixes: Sequence[Path]  # one for each key, or one for all
    parts_folder: Path
    threads: int = 1
    token_limit: int | None = None  # for each streamed data set
    log_interval: int | None = None
    ranks: Ranks = dataclasses.field(default_factory=Ranks)

    def _digest(self, shards: Sequence[Shard], *more: Any) -> str:
        """Of all that decides the tokens of these shards, if they have no bad line."""
        text_cut = min(WHOLE_TEXT_BYTES, int(self.reading.max_record_mb * MEGABYTE))
        rules = [RULES_VERSION, self.reading.json_keys, text_cut, len(self.prefixes)]
        ids = [self.tokenizer.identity, self.frame.bos_id, self.frame.eod_id, self.token_limit]
        return digest([rules, ids, [stamp(shard) for shard in shards], *more])

    def recipe(self) -> str:
        return self._digest(self.shards, dataclasses.asdict(self.reading))

    def _part(self, shards: tuple[Shard, ...]) -> Part:
        stem = self.parts_folder / self._digest(shards)
        return Part(shards, stem, len(self.prefixes), self.reading)

    def run(self) -> Counter[str]:
        """Write the prefixes; return what was counted. The caller keeps other jobs away."""
        recipe = self.recipe()  # Now, since a file may change while the job runs.
        parts = [self._part(some) for some in group(self.shards)]
        if len(set(self.ranks.each(lambda: digest([part.stem.name for part in parts])))) > 1:
            raise UserError("The ranks see different input files. Put them on a shared disk.")
        left = self.ranks.first(lambda: self._unfinished(parts))
        mine = [parts[number] for number in left[self.ranks.rank :: self.ranks.size]]
        try:
            self.ranks.each(lambda: self._tokenize(mine))
        except UserError:
            if self.ranks.rank == 0 and all(part.counts() is None for part in parts):
                shutil.rmtree(self.parts_folder, ignore_errors=True)  # Nothing to go on from.
            raise
        return self.ranks.first(lambda: self._join(parts, recipe))

    def _unfinished(self, parts: list[Part]) -> list[int]:
        """Their numbers, the largest first where ranks take them in turn."""
        left = [number for number, part in enumerate(parts) if part.counts() is None]
        if self.token_limit is not None:  # Where a stream ends depends on all its shards.
            return list(range(len(parts)))
        if done := len(self.shards) - sum(len(parts[number].shards) for number in left):
            logger.info(f"resuming: {done:,} of {len(self.shards):,} shards are already done")
        if self.ranks.size > 1:
            left.sort(key=lambda number: -parts[number].input_bytes)
            if len(left) < self.ranks.size:
                logger.info(f"only {len(left)} of {self.ranks.size} ranks have a shard to read")
        return left

    def _tokenize(self, parts: list[Part]) -> None:
        if not parts:
            return
        self.parts_folder.mkdir(parents=True, exist_ok=True)
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Our threads are the parallelism.
        files = [shard for shard in self.shards if isinstance(shard, Path)]
        has_stream = len(files) < len(self.shards)
        total_bytes = 0 if has_stream else sum(part.input_bytes for part in parts)
        label = f"rank {self.ranks.rank}: " if self.ranks.size > 1 else ""
        with Progress(total_bytes, self.log_interval, label) as progress:
            workers = Workers(self.tokenizer, self.reading, self.frame, self.threads, progress)
            for stream, some in self._by_stream(parts).items():
                workers.tokenize(some, self.token_limit if stream else None)

    def _by_stream(self, parts: list[Part]) -> dict[str | None, list[Part]]:
        """Under a limit, each data set's parts apart. Files, under None, are always read whole."""
        streams: dict[str | None, list[Part]] = {}
        for part in parts:
            is_limited = self.token_limit is not None and not isinstance(part.shards[0], Path)
            streams.setdefault(part.shards[0].name if is_limited else None, []).append(part)
        for name, some in streams.items():
            for part in some if name else []:  # Those beyond the limit stay empty.
                part.begin()
                part.finish(Counter())
        return streams

    def _join(self, parts: list[Part], recipe: str) -> Counter[str]:
        counts: Counter[str] = Counter()
        for part in parts:
            if (counted := part.counts()) is None:
                raise UserError(
                    f"The tokens of {part.shards[0]} are not in {self.parts_folder}. Under "
                    "mpiexec, --output-prefix has to be on a disk that all hosts share."
                )
            counts += counted
        if not counts["documents"]:
            shutil.rmtree(self.parts_folder, ignore_errors=True)
            raise UserError(
                f"No documents under {', '.join(self.reading.json_keys)!r} in "
                f"{', '.join(map(str, self.shards[:3])) or 'the input'}: "
                f"{describe_skips(counts)}. Check the input and --json-keys."
            )
        sidecar = dataclasses.replace(self.frame, recipe=recipe)
        with ExitStack() as writers:
            for output, prefix in enumerate(self.prefixes):
                writer = IndexedWriter(prefix, token_dtype(self.tokenizer.vocab_size), sidecar)
                writers.enter_context(writer)
                for part in parts:
                    part.copy_to(writer, output)
        shutil.rmtree(self.parts_folder)
        return counts
