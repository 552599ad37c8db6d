"""A source's examples, tokenized once into the cache: an indexed file, and another of masks."""

import dataclasses
import hashlib
import json
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from megatron_lite.config.data import DataConfig
from megatron_lite.config.preprocess import MAX_RECORD_MB
from megatron_lite.data.batch import Integers
from megatron_lite.data.indexed import IndexedFile, IndexedWriter, token_dtype
from megatron_lite.data.packing import ExampleSet
from megatron_lite.preprocess.cache import cache_entry, content_key
from megatron_lite.preprocess.finetune.catalog import RowSource
from megatron_lite.preprocess.finetune.examples import Example, ExampleMaker
from megatron_lite.preprocess.finetune.rows import FieldMismatch
from megatron_lite.preprocess.records import RecordReader
from megatron_lite.runtime.atomic import write_json
from megatron_lite.runtime.errors import UserError

logger = logging.getLogger(__name__)

# Part of the cache key. Raise it whenever a row would give other tokens or another mask.
FORMAT_VERSION = 1


@dataclass(frozen=True)
class StoredExamples:
    source: RowSource
    folder: Path
    digests: Integers  # [examples]: of each one's text, so the same for every tokenizer
    sizes: Integers
    trained: Integers

    def select(self, keep: np.ndarray) -> ExampleSet:
        chosen = np.flatnonzero(keep)
        content = self.digests[chosen].tobytes() + self.sizes[chosen].tobytes()
        return ExampleSet(
            name=self.source.name,
            tokens=IndexedFile(self.folder / "tokens"),
            mask=IndexedFile(self.folder / "mask"),
            chosen=chosen,
            sizes=self.sizes[chosen],
            trained_tokens=int(self.trained[chosen].sum()),
            fingerprint=hashlib.sha256(content).hexdigest(),
            tags=self.source.tags,
        )


def read_examples(
    source: RowSource,
    maker: ExampleMaker,
    on_bad_line: str,
    notes: Counter[str],
    max_record_mb: float = MAX_RECORD_MB,
) -> Iterator[Example]:
    reader = RecordReader(on_bad_line, max_record_mb)
    for number, record in enumerate(source.records(reader)):
        try:
            example = maker.make(source.shape(record), notes)
        except UserError as error:
            if isinstance(error, FieldMismatch) and number == 0 and not reader.skips:
                # Skipping is no advice here: it would most likely skip every row.
                raise UserError(f"{record.where}: {error}") from None
            reader.bad_line(record.where, str(error).removesuffix("."))
        else:
            if example is not None:
                yield example
    notes["skipped as bad lines"] += reader.counts["bad lines"]


def store_examples(
    source: RowSource, maker: ExampleMaker, data: DataConfig, seq_length: int
) -> StoredExamples:
    def build(folder: Path) -> None:
        notes: Counter[str] = Counter()
        table = []
        with (
            IndexedWriter(folder / "tokens", token_dtype(maker.tokenizer.vocab_size)) as tokens,
            IndexedWriter(folder / "mask", np.uint8) as mask,
        ):
            for whole in read_examples(source, maker, data.on_bad_line, notes, data.max_record_mb):
                example = maker.fit(whole, seq_length, notes)
                tokens.add_document(example.tokens)
                mask.add_document(example.mask)
                table.append((whole.digest, np.flatnonzero(example.mask)[-1], example.mask.sum()))
        if not table:
            raise UserError(
                f"{source.name} has nothing to learn{describe_notes(notes)}. {maker.advice}"
            )
        np.save(folder / "examples.npy", np.array(table, np.int64).T)
        write_json(folder / "notes.json", notes)

    cache = Path(data.data_cache_path).expanduser() if data.data_cache_path else None
    content = content_key([source.location], cache, source.split)
    reading = [data.on_bad_line, data.max_record_mb]
    shaping = [dataclasses.asdict(source.description), source.fields, reading]
    key = ["examples", FORMAT_VERSION, content, shaping, maker.settings, seq_length]
    folder = cache_entry(cache, key, build)
    stored = StoredExamples(source, folder, *np.load(folder / "examples.npy"))
    notes = describe_notes(Counter(json.loads((folder / "notes.json").read_bytes())))
    level = logging.WARNING if notes else logging.INFO
    logger.log(level, "%s: %s examples%s.", source.name, f"{len(stored.sizes):,}", notes)
    return stored


def describe_notes(notes: Counter[str]) -> str:
    return "".join(f"; {count:,} {note}" for note, count in notes.items() if count)
