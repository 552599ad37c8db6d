"""The documents that a run cuts out of its samples, each from some sample on."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from megatron_lite.runtime.errors import counted

Documents = Mapping[str, Iterable[int]]  # by a file's content: documents' numbers


@dataclass(frozen=True)
class Exclusions:
    """Files are known by their content, so an exclusion follows a move and covers every copy."""

    by_file: dict[str, dict[int, int]] = field(default_factory=dict)  # each one's first sample

    @classmethod
    def from_state(cls, state: Mapping[str, Any] | None) -> Self:
        """Of a run's data state."""
        found = cls()
        for entry in (state or {}).get("excluded", ()):
            files = {content: map(int, text.split()) for content, text in entry["files"].items()}
            found = found.adding(files, entry["first_sample"])
        return found

    @functools.cached_property
    def state(self) -> dict[str, Any]:
        """Its part of the data state. A string for each file keeps indented JSON short."""
        entries = [
            {
                "first_sample": first,
                "files": {name: " ".join(map(str, numbers)) for name, numbers in files.items()},
            }
            for first, files in self.by_first_sample.items()
        ]
        return {"excluded": entries} if entries else {}

    @functools.cached_property
    def by_first_sample(self) -> dict[int, dict[str, list[int]]]:
        found: dict[int, dict[str, list[int]]] = {}
        for content, documents in sorted(self.by_file.items()):
            for document, first in sorted(documents.items()):
                found.setdefault(first, {}).setdefault(content, []).append(document)
        return dict(sorted(found.items()))

    def adding(self, documents: Documents, first_sample: int) -> Self:
        """A document that is excluded already keeps its first sample."""
        added = {
            content: dict.fromkeys(numbers, first_sample) | self.by_file.get(content, {})
            for content, numbers in documents.items()
        }
        return type(self)(self.by_file | added)

    def first_sample(self, content: str, document: int) -> int | None:
        return self.by_file.get(content, {}).get(document)

    def holds(self, content: str, document: int, sample: int) -> bool:
        first = self.first_sample(content, document)
        return first is not None and first <= sample

    def summary(self) -> list[str]:
        return [
            f"Excluded from sample {first:,} on: "
            f"{counted(sum(map(len, files.values())), 'document')} of "
            f"{counted(len(files), 'file')}."
            for first, files in self.by_first_sample.items()
        ]
