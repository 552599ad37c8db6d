"""The finished work on some shards, kept on disk so that a killed job goes on from it."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from megatron_lite.config.preprocess import ReadingConfig
from megatron_lite.data.indexed import IndexedWriter, read_chunks
from megatron_lite.preprocess.encoder import Encoded
from megatron_lite.preprocess.hf_datasets import DatasetShard
from megatron_lite.runtime.atomic import write_json

Shard = Path | DatasetShard
SMALLEST_PART_BYTES = 1 << 18  # Smaller files share a part, since each part costs a few syncs.


def stamp(shard: Shard) -> Any:
    """Changes when the shard does, and is the same on every host."""
    if isinstance(shard, Path):
        status = shard.stat()
        return [str(shard.resolve()), status.st_size, status.st_mtime_ns]
    return [str(shard), shard.count, shard.version]


def group(shards: Sequence[Shard]) -> Iterator[tuple[Shard, ...]]:
    small: list[Shard] = []
    size = 0
    for shard in shards:
        if small and isinstance(shard, DatasetShard):
            yield tuple(small)
            small = []
        small.append(shard)
        size += shard.stat().st_size if isinstance(shard, Path) else SMALLEST_PART_BYTES
        if size >= SMALLEST_PART_BYTES:
            yield tuple(small)
            small, size = [], 0
    if small:
        yield tuple(small)


@dataclass(frozen=True)
class Part:
    """Its files are not named .bin or .idx, so that nothing takes them for finished data."""

    shards: tuple[Shard, ...]
    stem: Path
    outputs: int
    reading: ReadingConfig

    @property
    def _leniency(self) -> list[Any]:
        return [self.reading.max_record_mb, self.reading.on_bad_line]

    @property
    def input_bytes(self) -> int:
        return sum(shard.stat().st_size for shard in self.shards if isinstance(shard, Path))

    def _files(self, output: int) -> list[Path]:
        return [self.stem.with_suffix(f".{output}.{kind}") for kind in ("tokens", "lengths")]

    def _all_files(self) -> list[Path]:
        return [file for output in range(self.outputs) for file in self._files(output)]

    def counts(self) -> Counter[str] | None:
        """What was read and skipped, or None unless the part is finished, whole and still right.

        It stays right when the user follows the advice of a later shard's error, and skips bad
        lines or raises the size limit, unless the part had bad lines itself.
        """
        try:
            marker = json.loads(self.stem.with_suffix(".done").read_bytes())
            is_whole = marker["sizes"] == [file.stat().st_size for file in self._all_files()]
        except (FileNotFoundError, ValueError):
            return None
        counts, then = Counter(marker["counts"]), marker["leniency"]
        is_clean = not counts["bad lines"] and then[0] <= self.reading.max_record_mb
        return counts if is_whole and (is_clean or then == self._leniency) else None

    def begin(self) -> None:
        self.stem.with_suffix(".done").unlink(missing_ok=True)
        for file in self._all_files():
            file.write_bytes(b"")

    def append(self, output: int, encoded: Encoded) -> None:
        arrays = (encoded.tokens, encoded.lengths.astype("<i4"))
        for path, array in zip(self._files(output), arrays, strict=True):
            with path.open("ab") as file:
                file.write(array.data)

    def finish(self, counts: Counter[str]) -> None:
        for path in self._all_files():
            with path.open("ab") as file:
                os.fsync(file.fileno())
        sizes = [file.stat().st_size for file in self._all_files()]
        marker = {"counts": counts, "sizes": sizes, "leniency": self._leniency}
        write_json(self.stem.with_suffix(".done"), marker)

    def copy_to(self, writer: IndexedWriter, output: int) -> None:
        tokens_path, lengths_path = self._files(output)
        with tokens_path.open("rb") as file:
            for tokens in read_chunks(file, writer.dtype):
                writer.add_tokens(tokens)
        with lengths_path.open("rb") as file:
            for lengths in read_chunks(file, "<i4"):
                writer.add_index(lengths, np.arange(len(lengths) + 1))
