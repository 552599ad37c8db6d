"""The finished work on some shards, kept on disk so that a killed job goes on from it.

A part is written under a name of its own and then renamed, so jobs that no lock keeps apart
cannot mix their tokens.
"""

import json
import os
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from megatron_lite.config.sections.data import ReadingConfig
from megatron_lite.corpus.hf_datasets import DatasetShard
from megatron_lite.data.indexed.prefixes import absolute
from megatron_lite.data.indexed.provenance import ProvenanceWriter
from megatron_lite.preprocess.documents import Documents
from megatron_lite.runtime.atomic import hidden_name, write_json
from megatron_lite.runtime.errors import naming

Shard = Path | DatasetShard
SMALLEST_PART_BYTES = 1 << 18  # Smaller files share a part, since each part costs a few syncs.
_MARKER = "done"


def local_path(shard: Shard) -> Path | None:
    return shard if isinstance(shard, Path) else shard.path


def source_name(shard: Shard) -> str:
    """For the provenance file. Links are not followed, since a hub cache's lead to bare hashes."""
    return str(absolute(path) if (path := local_path(shard)) else shard)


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
class JobPart:
    """Its files are not named .bin or .idx, so that nothing takes them for finished data."""

    shards: tuple[Shard, ...]
    folder: Path  # holds a folder for each setting of the flags for bad lines
    outputs: int
    reading: ReadingConfig

    @property
    def input_bytes(self) -> int:
        return sum(path.stat().st_size for path in map(local_path, self.shards) if path)

    @property
    def own_result(self) -> Path:
        return self.folder / f"{self.reading.on_bad_line}-{self.reading.max_record_mb}"

    def files(self, folder: Path) -> list[Path]:
        """The documents and the names of their sources, for each output in turn."""
        kinds = ("documents", "sources")
        return [folder / f"{output}.{kind}" for output in range(self.outputs) for kind in kinds]

    def result(self) -> "Result | None":
        """None unless the part is finished, complete and still right.

        It stays right when the user follows the advice of a later shard's error, and skips bad
        lines or raises the size limit, unless the part had bad lines itself.
        """
        for folder in sorted(self.folder.glob("[!.]*")):
            try:
                marker = json.loads((folder / _MARKER).read_bytes())
                is_complete = marker["sizes"] == [
                    file.stat().st_size for file in self.files(folder)
                ]
            except (FileNotFoundError, ValueError):
                continue
            counts = Counter(marker["counts"])
            is_clean = not counts["bad lines"] and marker["limit"] <= self.reading.max_record_mb
            if is_complete and (is_clean or folder == self.own_result):
                return Result(self.files(folder), counts)
        return None


@dataclass(frozen=True)
class Result:
    files: list[Path]
    counts: Counter[str]  # what was read and skipped

    def size(self, output: int) -> int:
        return self.files[2 * output].stat().st_size

    def documents(
        self, output: int, dtype: np.dtype, origins: ProvenanceWriter
    ) -> Iterator[Documents]:
        """Their sources are added to `origins`, and numbered as they are there."""
        with self.files[2 * output + 1].open("rb") as lines:
            names = (json.loads(line).encode(errors="surrogateescape") for line in lines)
            first = origins.add_sources(names)
        with self.files[2 * output].open("rb") as file:
            for batch in Documents.read(file, dtype):
                batch.entries["source"] += first
                yield batch


class PartWriter:
    def __init__(self, part: JobPart) -> None:
        self.part = part
        self._scratch = hidden_name(part.own_result)
        self._scratch.mkdir(parents=True)
        self._files = [path.open("wb") for path in part.files(self._scratch)]

    def append(self, output: int, documents: Documents, new_sources: Sequence[str]) -> None:
        file, names = self._files[2 * output : 2 * output + 2]
        with naming(Path(file.name)):
            documents.write(file)
            names.writelines(f"{json.dumps(name)}\n".encode() for name in new_sources)
            file.flush()
            names.flush()

    def finish(self, counts: Counter[str]) -> None:
        for file in self._files:
            os.fsync(file.fileno())
        sizes = [file.tell() for file in self._files]
        marker = {"counts": counts, "sizes": sizes, "limit": self.part.reading.max_record_mb}
        write_json(self._scratch / _MARKER, marker)
        if self.part.result() is None:  # Otherwise another job was quicker, with the same tokens.
            shutil.rmtree(self.part.own_result, ignore_errors=True)  # a damaged one
            self._scratch.rename(self.part.own_result)
        self.close()

    def close(self) -> None:
        for file in self._files:
            with suppress(OSError):  # A full disk has been reported by `append`.
                file.close()
        shutil.rmtree(self._scratch, ignore_errors=True)
