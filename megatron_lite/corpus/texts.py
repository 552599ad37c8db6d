"""From a row's value to a document's text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any

from megatron_lite.corpus.records import RawRecord, RecordReader
from megatron_lite.runtime.errors import listed

BLANK, MENDED = "empty texts", "texts with broken surrogates"
_ID_KEYS = ("input_ids", "token_ids")
_WRITTEN_IDS = re.compile(r"[\[\], ]*\d[\[\]\d,\s]*")


def mend_surrogates(text: str) -> str:
    """Half of a UTF-16 pair becomes U+FFFD. Whole text comes back as the same object."""
    if text.isascii():
        return text
    try:
        text.encode()  # several times quicker than a search
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def text_of(value: Any) -> str | None:
    """None if the value cannot stand for text."""
    if isinstance(value, str):
        return value
    if is_null(value):
        return ""
    if _is_number(value):
        return str(value)
    if isinstance(value, list):
        parts = [text_of(item) for item in value if not is_null(item)]
        return None if None in parts else " ".join(map(str, parts))
    if isinstance(value, bytes):  # Some Parquet writers store text as binary.
        try:
            return value.decode()
        except UnicodeDecodeError:
            return None
    return None


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | Decimal) and not isinstance(value, bool)


def _holds_ids(key: str, value: Any) -> bool:
    """A list of numbers alone, or under a telling key such a list written out, as CSV has it."""
    if isinstance(value, str):
        return key in _ID_KEYS and _WRITTEN_IDS.fullmatch(value) is not None
    if not isinstance(value, list):
        return False
    items = [item for item in value if not is_null(item) and item != []]
    return bool(items) and all(_is_number(item) or _holds_ids(key, item) for item in items)


def is_null(value: Any) -> bool:
    return value is None or value != value  # pandas writes NaN for a missing value.


def documents(
    records: Iterable[RawRecord],
    keys: Sequence[str],
    reader: RecordReader,
    *,
    takes_ids: bool = False,
) -> Iterator[tuple[int, str]]:
    """Each text with the number of its key. A plain text file counts as the first key."""
    for record in records:
        row, wanted = record.row, ("text",) if record.kind == "text" else keys
        texts = [text_of(row[key]) if key in row else None for key in wanted]
        if None in texts:
            reader.bad_line(record.where, _explain(row, wanted[texts.index(None)]))
            continue
        if not takes_ids and (ids := [key for key in wanted if _holds_ids(key, row[key])]):
            reader.bad_line(
                record.where,
                f"{ids[0]!r} holds token ids: the data is already tokenized. Name the text with "
                "--json-keys, or store the ids with --tokenizer-type NullTokenizer --vocab-size N",
            )
            continue
        for number, text in enumerate(texts):
            if not text or text.isspace():
                reader.counts[BLANK] += 1
            elif record.kind == "table" and len(text) > reader.limit:
                reader.bad_line(record.where, reader.too_large)
            else:
                mended = mend_surrogates(text)
                if mended is not text:
                    reader.counts[MENDED] += 1
                yield number, mended


def _explain(row: dict[str, Any], key: str) -> str:
    if key in row:
        return f"{key!r} holds {row[key]!r:.60}, which is not text. Choose another with --json-keys"
    found = listed(map(repr, row), 20) or "none"
    return f"there is no key {key!r}; the keys found are {found}. Name yours with --json-keys"
