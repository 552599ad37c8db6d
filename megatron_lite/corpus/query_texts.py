"""The texts that a user searches for: one a line, or the values of rows."""

from collections.abc import Sequence
from pathlib import Path

from megatron_lite.config.sections.data import ReadingConfig
from megatron_lite.corpus.file_names import JSON_SUFFIXES, format_suffix
from megatron_lite.corpus.records import RecordReader
from megatron_lite.corpus.texts import documents
from megatron_lite.runtime.errors import UserError
from megatron_lite.runtime.text_file import read_text


def read_queries(path: Path, keys: Sequence[str]) -> list[tuple[int, str]]:
    """Each text, with the number of its line or row from 1."""
    if keys or format_suffix(path) in (*JSON_SUFFIXES, ".parquet", ".arrow", ".csv", ".tsv"):
        texts = _from_rows(path, keys or ReadingConfig.json_keys)
    else:
        lines = enumerate(read_text(path, "--text").split("\n"), start=1)
        texts = [(number, line.strip()) for number, line in lines if line.strip()]
        if texts and all(text.startswith('{"') and text.endswith("}") for _, text in texts):
            raise UserError(f"--text {path} holds rows of JSON. Name their texts with --json-keys.")
    if not texts:
        raise UserError(f"--text {path} has no text. Write one on each line.")
    return texts


def _from_rows(path: Path, keys: Sequence[str]) -> list[tuple[int, str]]:
    if not path.is_file():
        raise UserError(f"--text {path} is not a file. Check the name.")
    reader, texts = RecordReader(ReadingConfig()), []
    try:
        for number, record in enumerate(reader.read_shard(path), start=1):
            if record.kind == "text" and not record.is_empty_file:
                raise UserError(f"--text {path} is plain text, not rows. Leave --json-keys out.")
            rows = documents(iter([record]), keys, reader, takes_ids=True)
            texts += [(number, text) for _, text in rows]
    except UserError as error:  # A report that left out a bad row would look complete.
        raise UserError(str(error).replace(", or pass --on-bad-line skip", "")) from None
    return texts
