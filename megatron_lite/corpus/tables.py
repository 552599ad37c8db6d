"""Rows of Parquet and Arrow files."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from megatron_lite.corpus import json_stream
from megatron_lite.runtime.errors import UserError, require

Row = dict[str, Any]
_BATCH_ROWS = 256


def rows(
    file: Any, name: str, kind: str, columns: Sequence[str], on_read: Callable[[int], None]
) -> Iterator[Row | ValueError]:
    """`kind` is Parquet or Arrow. A row with broken JSON in a Json column is given as its error."""
    require("pyarrow", extra="datasets", needed_for=f"Reading {name}")
    import pyarrow

    read = _parquet_batches if kind == "Parquet" else _arrow_batches
    try:
        for batch in read(file, columns, on_read):
            types = {field.name: field.type for field in batch.schema if _holds_json(field.type)}
            for row in batch.to_pylist():
                try:
                    yield row | {key: _decoded(row[key], type_) for key, type_ in types.items()}
                except ValueError as error:
                    yield error
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{name} is not a complete {kind} file ({error}). Copy it again.") from None
    except Exception as error:  # The hub's client has its own types.
        raise UserError(f"Cannot read {name}: {error}") from error


def _wanted(schema: Any, columns: Sequence[str]) -> list[str]:
    """If one is missing then all are read, so that the message can list them."""
    return list(columns if columns and set(columns) <= set(schema.names) else schema.names)


def _parquet_batches(
    file: Any, columns: Sequence[str], on_read: Callable[[int], None]
) -> Iterator[Any]:
    import pyarrow.parquet

    size = file.seek(0, os.SEEK_END)
    parquet = pyarrow.parquet.ParquetFile(
        file,
        buffer_size=1 << 20,
        pre_buffer=False,
        page_checksum_verification=True,
        arrow_extensions_enabled=True,
    )
    wanted = _wanted(parquet.schema_arrow, columns)
    for batch in parquet.iter_batches(_BATCH_ROWS, columns=wanted, use_threads=False):
        on_read(size * len(batch) // parquet.metadata.num_rows)
        yield batch


def _arrow_batches(
    file: Any, columns: Sequence[str], on_read: Callable[[int], None]
) -> Iterator[Any]:
    import pyarrow.ipc

    if file.peek(6).startswith(b"ARROW1"):
        reader = pyarrow.ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        reader = batches = pyarrow.ipc.open_stream(file)
    for batch in batches:
        on_read(batch.nbytes)
        batch.validate(full=True)  # Arrow has no checksums, and trusts the offsets that it reads.
        batch = batch.select(_wanted(reader.schema, columns))
        yield from (batch.slice(start, _BATCH_ROWS) for start in range(0, len(batch), _BATCH_ROWS))


def _is_json(type_: Any) -> bool:
    return getattr(type_, "extension_name", None) == "arrow.json"


def _holds_json(type_: Any) -> bool:
    inner = (type_.field(number).type for number in range(type_.num_fields))
    return _is_json(type_) or any(map(_holds_json, inner))


def _decoded(value: Any, type_: Any) -> Any:
    """The value, with the JSON text at any depth of it parsed."""
    if isinstance(value, str) and _is_json(type_):
        return json_stream.parse(value)
    if isinstance(value, list):
        return [_decoded(item, type_.field(0).type) for item in value]
    if isinstance(value, dict):
        return {key: _decoded(item, type_.field(key).type) for key, item in value.items()}
    if isinstance(value, tuple):  # a map's key and value
        return tuple(_decoded(item, type_.field(n).type) for n, item in enumerate(value))
    return value
