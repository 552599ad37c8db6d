"""--exclude-documents: from the records that `seen --json` prints to documents of a run's files."""

import functools
import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from megatron_lite.data.blend.parts import FilePart
from megatron_lite.data.indexed.file import IndexedFile, as_prefix
from megatron_lite.runtime.errors import Problems, UserError
from megatron_lite.runtime.text_file import read_text

logger = logging.getLogger(__name__)
_FLAG = "--exclude-documents"
_FORM = 'Pass the output of `seen --json`, or lines such as {"file": "PREFIX", "document": 7}.'
_VISIBLE = re.compile(r"\S")
Named = tuple[str, str | None]  # a file's path, and its fingerprint if the record has one


def read_excluded(
    path: Path, today: Sequence[FilePart], saved: Sequence[FilePart]
) -> dict[str, set[int]]:
    """By content. `today` are this launch's training files, and `saved` the checkpoint's."""
    by_name: dict[Named, set[int]] = {}
    lines: dict[Named, int] = {}
    for line, named, document in _records(path):
        by_name.setdefault(named, set()).add(document)
        lines.setdefault(named, line)
    if not by_name:
        logger.warning(f"{_FLAG} {path} is empty, so it excludes nothing.")
    files, problems = _RunFiles(today, saved), Problems()
    found: dict[str, set[int]] = {}
    for named, documents in by_name.items():
        where = f"{_FLAG} {path}"
        with problems.collect():
            content = files.content_of(*named, f"{where}, line {lines[named]}")
            files.check_number(content, max(documents), where)
            found.setdefault(content, set()).update(documents)
    problems.raise_if_any()
    return found


def _records(path: Path) -> Iterator[tuple[int, Named, int]]:
    """Objects one after another or in an array, however `jq` has laid them out."""
    text, decoder = read_text(path, _FLAG), json.JSONDecoder()
    line, start, end = 1, 0, 0
    while visible := _VISIBLE.search(text, end):
        line, start = line + text.count("\n", start, visible.start()), visible.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            raise UserError(f"{_FLAG} {path}, line {line}: this is not JSON. {_FORM}") from None
        for record in value if isinstance(value, list) else [value]:
            fields = record if isinstance(record, dict) else {}
            file, document = fields.get("file"), fields.get("document")
            fingerprint = fields.get("fingerprint")
            is_path = isinstance(file, str) and file and "\0" not in file
            is_number = type(document) is int and document >= 0
            if not (is_path and is_number and isinstance(fingerprint, str | None)):
                raise UserError(
                    f"{_FLAG} {path}, line {line}: a record needs a path as `file`, and a whole "
                    f"number from 0 as `document`. {_FORM}"
                )
            yield line, (fields["file"], fingerprint), fields["document"]


class _RunFiles:
    def __init__(self, today: Sequence[FilePart], saved: Sequence[FilePart]) -> None:
        self._today = {part.content: part.prefix for part in today}
        self._saved = {part.content for part in saved}
        real = functools.cache(os.path.realpath)
        self._today_at = {real(part.prefix): part.content for part in today}
        self._versions_at: dict[str, set[str]] = {}
        for part in (*today, *saved):
            self._versions_at.setdefault(real(part.prefix), set()).add(part.content)

    def content_of(self, file: str, fingerprint: str | None, where: str) -> str:
        path = os.path.realpath(as_prefix(os.path.expanduser(file)))
        versions = self._versions_at.get(path, set())
        if fingerprint is None:
            if len(versions) == 1:
                return min(versions)
        elif fingerprint in self._today or (
            fingerprint in self._saved and path not in self._today_at
        ):
            return fingerprint
        if not versions:
            raise UserError(
                f"{where}: {file} is none of this run's training files. Remove its records, or "
                "run `seen --json` on this run."
            )
        since = "the record was written" if fingerprint else "the run first read it"
        now = self._today_at.get(path)
        by_hand = f', or give records of today\'s file "fingerprint": "{now}"' if now else ""
        raise UserError(
            f"{where}: {file} has changed since {since}, so the numbers may name other "
            f"documents. Restore the file, or find the documents again with `seen --json`{by_hand}."
        )

    def check_number(self, content: str, document: int, where: str) -> None:
        if prefix := self._today.get(content):  # A file that only an earlier mix has may be gone.
            with IndexedFile(prefix) as file:
                count = file.document_count
            if document >= count:
                raise UserError(
                    f"{where} names document {document:,} of {prefix}, whose documents are "
                    f"numbered 0 to {count - 1:,}. Find the documents again with `seen --json`."
                )
