"""A source's examples, tokenized once into the cache: an indexed file, and another of masks."""

import dataclasses
import hashlib
import json
import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from megatron_lite.chat.catalog import RowSource
from megatron_lite.chat.examples import ExampleMaker
from megatron_lite.chat.omissions import describe_notes
from megatron_lite.config.sections.data import DataConfig
from megatron_lite.corpus.records import with_separator
from megatron_lite.data.batch import Integers
from megatron_lite.data.indexed.file import IndexedFile, IndexedWriter, token_dtype
from megatron_lite.preprocess.cache import source_entry
from megatron_lite.runtime.atomic import write_json
from megatron_lite.runtime.errors import UserError, counted

logger = logging.getLogger(__name__)

# Part of the cache key. Raise it whenever a row would give other tokens or another mask.
FORMAT_VERSION = 2


@dataclass(frozen=True)
class ExampleSet:
    """Some examples of one source. Sequence i of `mask` is 1 where that of `tokens` is trained."""

    name: str
    tokens: IndexedFile
    mask: IndexedFile
    chosen: Integers  # [examples]: sequence numbers
    sizes: Integers  # [examples]: places that each takes in a row
    trained_tokens: int
    fingerprint: str
    tags: Mapping[str, str] = field(default_factory=dict)  # licence and source, for the model card
    special_ids: frozenset[int] = frozenset()


@dataclass(frozen=True)
class StoredExamples:
    """Those with too long a prompt are listed too, so that --seq-length leaves the split alone."""

    source: RowSource
    folder: Path
    digests: Integers  # [examples]: of each one's text, so the same for every tokenizer
    sizes: Integers  # the whole row for one that was dropped
    trained: Integers  # 0 for one that was dropped

    @property
    def fits(self) -> np.ndarray:
        return self.trained > 0

    def select(self, keep: np.ndarray) -> ExampleSet:
        keep = keep & self.fits
        content = self.digests[keep].tobytes() + self.sizes[keep].tobytes()
        special = self.folder / "special.npy"  # Version 1 has none, and only a new run needs it.
        return ExampleSet(
            name=self.source.name,
            tokens=IndexedFile(self.folder / "tokens"),
            mask=IndexedFile(self.folder / "mask"),
            chosen=np.flatnonzero(keep[self.fits]),
            sizes=self.sizes[keep],
            trained_tokens=int(self.trained[keep].sum()),
            fingerprint=hashlib.sha256(content).hexdigest(),
            tags=self.source.tags,
            special_ids=frozenset(np.load(special).tolist() if special.exists() else ()),
        )


def store_examples(
    source: RowSource, maker: ExampleMaker, data: DataConfig, seq_length: int, *, strict: bool
) -> StoredExamples:
    def build(folder: Path) -> None:
        notes: Counter[str] = Counter()
        table, lengths = [], []
        used = np.zeros(maker.tokenizer.vocab_size, bool)
        with (
            IndexedWriter(folder / "tokens", token_dtype(maker.tokenizer.vocab_size)) as tokens,
            IndexedWriter(folder / "mask", np.uint8) as mask,
        ):
            for whole in maker.read(source, data.reading, notes, strict=strict):
                lengths.append(maker.length(whole))
                if (example := maker.fit(whole, seq_length, notes)) is None:
                    table.append((whole.digest, seq_length, 0))
                    continue
                tokens.add_document(example.tokens)
                mask.add_document(example.mask)
                used[example.tokens] = True
                table.append((whole.digest, np.flatnonzero(example.mask)[-1], example.mask.sum()))
        if not table:
            raise UserError(
                f"{source.name} has nothing to learn{describe_notes(notes)}. {maker.advice}"
            )
        if strict or not used.any():
            _refuse_if_most_are_cut(source.name, np.array(lengths), seq_length)
        np.save(folder / "examples.npy", np.array(table, np.int64).T)
        np.save(folder / "special.npy", np.intersect1d(used.nonzero(), maker.encoder.added_ids))
        write_json(folder / "notes.json", notes)

    shaping = [dataclasses.asdict(source.description), source.fields, [maker.may_drop, strict]]
    reading = dataclasses.asdict(with_separator(data.reading, maker.tokenizer))
    key = ["examples", FORMAT_VERSION, reading, shaping, maker.settings, seq_length]
    folder = source_entry([source.location], data.data_cache_path, source.split, key, build)
    stored = StoredExamples(source, folder, *np.load(folder / "examples.npy"))
    notes = describe_notes(Counter(json.loads((folder / "notes.json").read_bytes())))
    level = logging.WARNING if notes else logging.INFO
    logger.log(level, "%s: %s%s.", source.name, counted(int(stored.fits.sum()), "example"), notes)
    return stored


def _refuse_if_most_are_cut(name: str, lengths: Integers, seq_length: int) -> None:
    cut = int((lengths > seq_length).sum())
    if 2 * cut <= len(lengths):
        return
    most, longest = int(np.quantile(lengths, 0.9, method="higher")), int(lengths.max())
    raise UserError(
        f"{name}: --seq-length {seq_length} cuts {cut:,} of {counted(len(lengths), 'example')} "
        "before the end token, so the model would not learn to stop. "
        f"Pass --seq-length {longest}, which fits all"
        f"{f', or {most}, which fits nine in ten' * (most < longest)}."
    )
