"""Which documents a run's past samples held, and which samples held a document."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from megatron_lite.data.blend.exclusions import Exclusions
from megatron_lite.data.blend.order import SampleOrder
from megatron_lite.data.blend.parts import FilePart
from megatron_lite.data.blend.stored_files import why_lost
from megatron_lite.data.indexed.file import IndexedFile
from megatron_lite.data.indexed.index import Index
from megatron_lite.datasets.packing import PackedExamples


class Visit(NamedTuple):
    sample: int
    is_excluded: bool = False  # whether the document was cut out of that sample


Visits = dict[int, list[Visit]]  # by document


@dataclass(frozen=True)
class Place:
    """What a run knows of a document, apart from its samples."""

    corpus: str | None
    fingerprint: str | None  # of its file, by which --exclude-documents knows that
    is_held_out: bool
    source: str | None = None  # where its file has no record of that


class Past(Protocol):
    first_sample: int  # Nothing is known of those before it.
    lost: dict[str, None]  # why each file that was asked about could not be used

    @property
    def prefixes(self) -> list[Path]: ...

    def is_usable(self, prefix: Path) -> bool: ...

    def place(self, file: IndexedFile, document: int) -> Place: ...

    def visits(self, file: IndexedFile, document: int) -> list[Visit]: ...

    def documents_in(self, samples: range) -> Iterator[tuple[Path, Visits]]: ...


class PastText:
    """Of a blend. A file that was appended to is several parts with one prefix."""

    def __init__(self, order: SampleOrder, consumed: int, exclusions: Exclusions) -> None:
        self._order, self._exclusions = order, exclusions
        self.first_sample = order.phases[0].start
        self.lost: dict[str, None] = {}
        self._counts = order.counts(consumed)
        self._corpora = {key: name for at in order.phases for key, name in at.corpus_of.items()}
        self._parts: dict[Path, list[FilePart]] = defaultdict(list)
        for part in order.parts.values():
            self._parts[part.prefix].append(part)
        self._intact = functools.cache(self._intact_parts)

    @property
    def prefixes(self) -> list[Path]:
        return sorted(self._parts)

    def is_usable(self, prefix: Path) -> bool:
        return bool(self._intact(prefix))

    def _intact_parts(self, prefix: Path) -> list[FilePart]:
        return [part for part in self._parts[prefix] if self._is_intact(part)]

    def _is_intact(self, part: FilePart) -> bool:
        reason = why_lost(part)
        if reason and self._counts[part.key]:
            self.lost[reason] = None
        return reason is None

    def place(self, file: IndexedFile, document: int) -> Place:
        parts, start = self._intact(file.prefix), file.document_start(document)
        is_held_out = all(start >= part.tokens.stop for part in parts)
        return Place(self._corpora.get(parts[-1].key), parts[-1].content, is_held_out)

    def visits(self, file: IndexedFile, document: int) -> list[Visit]:
        tokens = range(file.document_start(document), file.document_start(document + 1))
        return [
            Visit(sample, self._exclusions.holds(part.content, document, sample))
            for part in self._intact(file.prefix)
            for sample in self._order.samples_with(part.key, tokens, self._counts)
        ]

    def documents_in(self, samples: range) -> Iterator[tuple[Path, Visits]]:
        offsets: dict[FilePart, list[tuple[int, int]]] = defaultdict(list)
        for sample in samples:
            located = self._order.locate(sample)
            offsets[located.part].append((sample, located.offset))
        for prefix in sorted({part.prefix for part in offsets}):
            found: Visits = defaultdict(list)
            for part in filter(self._is_intact, offsets.keys() & self._parts[prefix]):
                index = Index(prefix)
                for sample, start in offsets[part]:
                    stop = start + self._order.length_of(sample) + 1
                    first, starts = index.documents_from(start, stop)
                    for place in np.flatnonzero(np.diff([start, *starts, stop])).tolist():
                        document = first - 1 + place
                        is_excluded = self._exclusions.holds(part.content, document, sample)
                        found[document].append(Visit(sample, is_excluded))
            if found:
                yield prefix, found


class PastExamples:
    """Of fine-tuning. Each example is a document of its source's file in the cache."""

    def __init__(self, stream: PackedExamples, first_sample: int, consumed: int) -> None:
        self._stream, self._samples = stream, range(first_sample, consumed)
        self._sets = {each.tokens.prefix: each for each in stream.sets}
        self.first_sample = first_sample
        self.lost: dict[str, None] = {}

    @property
    def prefixes(self) -> list[Path]:
        return list(self._sets)

    def is_usable(self, prefix: Path) -> bool:
        return True

    def place(self, file: IndexedFile, document: int) -> Place:
        examples = self._sets[file.prefix]
        at = int(np.searchsorted(examples.chosen, document))
        is_held_out = document not in examples.chosen[at : at + 1]
        return Place(examples.name, None, is_held_out, examples.name)

    def visits(self, file: IndexedFile, document: int) -> list[Visit]:
        return self._all_visits.get(file.prefix, {}).get(document, [])

    @functools.cached_property
    def _all_visits(self) -> dict[Path, Visits]:
        return dict(self.documents_in(self._samples))

    def documents_in(self, samples: range) -> Iterator[tuple[Path, Visits]]:
        found: dict[Path, Visits] = defaultdict(lambda: defaultdict(list))
        for sample in samples:
            (examples, sequences), visit = self._stream.sequences_in(sample), Visit(sample)
            for document in sequences.tolist():
                found[examples.tokens.prefix][document].append(visit)
        yield from found.items()
