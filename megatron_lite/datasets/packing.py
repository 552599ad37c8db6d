"""Fine-tuning examples, packed whole into rows, as a stream that ignores the layout."""

import bisect
import copy
import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from megatron_lite.data.batch import IGNORED, Batch, Integers
from megatron_lite.preprocess.example_store import ExampleSet
from megatron_lite.runtime.errors import UserError, counted
from megatron_lite.runtime.table import cut_short

logger = logging.getLogger(__name__)

STATE_VERSION = 2


@dataclass(frozen=True)
class ExampleFacts:
    """What the rest of a run needs to know of the examples that it trains on."""

    special_ids: frozenset[int]  # the added and control tokens in them
    # For FLOPs: the length of the average token's example, and the share that is trained.
    token_work: tuple[float, float]
    datasets: tuple[str, ...]  # This and the next two are for the model card.
    licenses: tuple[str, ...]
    sources: tuple[str, ...]


@dataclass(frozen=True)
class ResumeRules:
    """What decides whether a training stream may go on from a saved state."""

    held_out: str = ""  # the fingerprint of the examples that are scored, if there are any
    accept_changes: bool = False
    version_1_tokenizer: str = ""  # for a run that began then, the identity in its cache keys


def began_at_version_1(state: Mapping[str, Any] | None) -> bool:
    """Such a run recorded no validation set, and chose its flags under laxer rules for rows."""
    if not state or state.get("kind") != "examples":
        return False
    return state["version"] == 1 or bool(state.get("version_1_tokenizer"))


def pack(sizes: Integers, capacity: int) -> Integers:
    """The row of each example: longest first, each into the fullest row that has room for it."""
    rows = np.empty(len(sizes), np.int64)
    rows_by_room: dict[int, list[int]] = {}
    rooms: list[int] = []  # the keys of rows_by_room, sorted
    count = 0
    for example in np.argsort(-sizes, kind="stable").tolist():
        size = int(sizes[example])
        place = bisect.bisect_left(rooms, size)
        if place == len(rooms):
            row, room, count = count, capacity, count + 1
        else:
            room = rooms[place]
            row = rows_by_room[room].pop()
            if not rows_by_room[room]:
                del rows_by_room[room], rooms[place]
        rows[example] = row
        if room - size not in rows_by_room:
            bisect.insort(rooms, room - size)
        rows_by_room.setdefault(room - size, []).append(row)
    return rows


class PackedExamples:
    """A SampleStream that holds each example once an epoch.

    The shapes of the rows are fixed, so that every epoch has as many. Each epoch shuffles the rows
    and deals the examples of equal size out anew. A row holds one source, which gets its loss.
    """

    def __init__(
        self,
        sets: Sequence[ExampleSet],
        seq_length: int,
        seed: int,
        *,
        packing: bool = True,
        encoder_decoder: bool = False,
    ) -> None:
        self._sets, self._seq_length, self._seed = sets, seq_length, seed
        self._encoder_decoder = encoder_decoder
        self._packing = packing and not encoder_decoder
        self._first_sample = 0
        self.rules = ResumeRules()
        self._dealt: tuple[int, Integers, Integers] | None = None

        rows, count = [], 0
        for each in sets:
            own = pack(each.sizes, seq_length) if self._packing else np.arange(len(each.sizes))
            rows.append(own + count)
            count += int(own.max()) + 1
        row_of = np.concatenate(rows)
        self._by_row = np.argsort(row_of, kind="stable")
        self._row_starts = np.searchsorted(row_of[self._by_row], np.arange(count + 1))
        self._set_of = np.concatenate([np.full(len(s.chosen), i) for i, s in enumerate(sets)])
        self._sequences = np.concatenate([each.chosen for each in sets])
        self._sizes = np.concatenate([each.sizes for each in sets])
        self._lengths = self._sizes + encoder_decoder  # Its two halves take every token.
        identity = [[each.fingerprint for each in sets], seq_length, seed, self._packing]
        self._fingerprint = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]

    @property
    def sets(self) -> Sequence[ExampleSet]:
        return self._sets

    @property
    def corpora(self) -> tuple[str, ...]:
        return tuple(each.name for each in self._sets)

    @property
    def samples_per_epoch(self) -> int:
        return len(self._row_starts) - 1

    def facts(self) -> ExampleFacts:
        def tagged(key: str) -> tuple[str, ...]:
            return tuple(sorted({each.tags[key] for each in self._sets if key in each.tags}))

        special_ids = frozenset().union(*(each.special_ids for each in self._sets))
        total, trained = self._sizes.sum(), sum(each.trained_tokens for each in self._sets)
        work = float(np.square(self._sizes).sum() / total), float(trained / total)
        return ExampleFacts(special_ids, work, tagged("id"), tagged("license"), tagged("source"))

    def token_count(self, samples: range) -> int:
        return sum(int(self._lengths[self._examples_of(sample)].sum()) for sample in samples)

    def batch(self, samples: range) -> Batch:
        rows = [self._examples_of(sample) for sample in samples]
        corpora = np.array([self._set_of[row[0]] for row in rows], np.int64)
        examples = [[self._read(example) for example in row] for row in rows]
        if self._encoder_decoder:
            return _pair_batch([row[0] for row in examples], corpora)

        width = max((int(self._sizes[row].sum()) for row in rows), default=0)
        tokens, positions, documents = np.zeros((3, len(rows), width), np.int64)
        labels = np.full_like(tokens, IGNORED)
        for row, row_examples in enumerate(examples):
            start = 0
            for number, (ids, mask) in enumerate(row_examples):
                stop = start + int(np.flatnonzero(mask)[-1])  # What follows it teaches nothing.
                tokens[row, start:stop] = ids[: stop - start]
                labels[row, start:stop] = np.where(mask, ids, IGNORED)[1 : stop - start + 1]
                # These run to the row's end, where the next example or the padding takes over.
                documents[row, start:] = number
                positions[row, start:] = np.arange(width - start)
                start = stop
        count = sum(map(len, rows))
        if not self._packing:
            return Batch(tokens, labels, corpora, examples=count)
        return Batch(tokens, labels, corpora, positions, documents, examples=count)

    def state(self, consumed: int) -> dict[str, Any]:
        return {
            "kind": "examples",
            "version": STATE_VERSION,
            "fingerprint": self._fingerprint,
            "first_sample": self._first_sample,
            "held_out": self.rules.held_out,
            "version_1_tokenizer": self.rules.version_1_tokenizer,
        }

    def is_stream_of(self, state: Mapping[str, Any]) -> bool:
        return bool(state["fingerprint"] == self._fingerprint)

    def never_trained_on(self, held_out: str, state: Mapping[str, Any]) -> bool:
        """Validation is disjoint from today's examples, but not from those of before a change."""
        is_same = self.is_stream_of(state) and not state["first_sample"]
        return is_same or held_out == state.get("held_out")

    def resume(self, state: dict[str, Any] | None, consumed: int) -> "PackedExamples":
        if state and state.get("kind") != "examples":
            raise UserError(
                "The checkpoint was trained on plain text, and --train-data now holds fine-tuning "
                "examples. Pass --finetune and a new --save, to start from its weights."
            )
        resumed, rules = copy.copy(self), self.rules
        if not state:
            resumed._first_sample = consumed
            return resumed
        if state["version"] > STATE_VERSION:
            raise UserError("A newer megatron_lite saved this run's place in its data. Upgrade.")
        if rules.held_out and not self.never_trained_on(rules.held_out, state):
            raise UserError(
                "The validation examples are not those that the run has held out, so it may have "
                "trained on them. Use the earlier --train-data, --valid-data and --split, or pass "
                "--eval-iters 0. To start a new run from these weights, pass --finetune and "
                "another --save."
            )
        if self.is_stream_of(state):
            resumed._first_sample = state["first_sample"]
            resumed.rules = replace(rules, held_out=rules.held_out or state.get("held_out", ""))
            return resumed
        if not rules.accept_changes:
            cache = (
                " An earlier release began the run, and may have read the same rows otherwise: "
                "its entries in the cache (--data-cache-path) give the same examples."
            )
            raise UserError(
                "The examples, their packing or the seed have changed since the checkpoint, so the "
                "epoch would restart and repeat examples. Restore them, or pass "
                f"--accept-changed-data.{cache * began_at_version_1(state)}"
            )
        logger.warning("The examples are not those of the checkpoint, so a new epoch starts.")
        resumed._first_sample = consumed
        return resumed

    def summary(self, samples: range) -> str:
        rows, examples = self.samples_per_epoch, len(self._sizes)
        line = f"{counted(examples, 'example')} in {counted(rows, 'row')} "
        line += f"({examples / rows:.1f} a row"
        if self._packing:
            line += f", {self._sizes.sum() / (rows * self._seq_length):.0%} full"
        lines = [f"{line}); {counted(len(samples), 'row')} in {len(samples) / rows:.2f} epochs"]
        lines += [
            f"  {each.name}: {counted(len(each.sizes), 'example')}, "
            f"{counted(int(each.sizes.sum()), 'token')}, {each.trained_tokens:,} trained"
            for each in self._sets
        ]
        return "\n".join(cut_short(lines))

    def sequences_in(self, sample: int) -> tuple[ExampleSet, Integers]:
        """The source of a row, and the numbers of its examples in that source's file."""
        examples = self._examples_of(sample)
        return self._sets[self._set_of[examples[0]]], self._sequences[examples]

    def _examples_of(self, sample: int) -> Integers:
        epoch, place = divmod(sample - self._first_sample, self.samples_per_epoch)
        dealt = self._dealt  # Read once: the prefetching thread may replace it.
        if dealt is None or dealt[0] != epoch:
            dealt = self._dealt = (epoch, *self._deal(epoch))
        row = dealt[1][place]
        return dealt[2][self._by_row[self._row_starts[row] : self._row_starts[row + 1]]]

    def _deal(self, epoch: int) -> tuple[Integers, Integers]:
        """The order of the rows, and for each example the one that takes its place."""
        # NumPy keeps a bit generator's raw stream fixed across versions, but not its shuffles.
        draw = np.random.PCG64([self._seed, epoch]).random_raw
        order = np.argsort(draw(self.samples_per_epoch), kind="stable")
        kind = (self._sizes, self._set_of)
        stand_ins = np.empty(len(self._sizes), np.int64)
        stand_ins[np.lexsort(kind)] = np.lexsort((draw(len(self._sizes)), *kind))
        return order, stand_ins

    def _read(self, example: int) -> tuple[Integers, np.ndarray]:
        source, sequence = self._sets[self._set_of[example]], self._sequences[example]
        return source.tokens.sequence(sequence).astype(np.int64), source.mask.sequence(sequence) > 0


def _pair_batch(examples: list[tuple[Integers, np.ndarray]], corpora: Integers) -> Batch:
    """The decoder reads its labels one place later. The model fills in its own start token."""
    labels = _padded([ids[mask] for ids, mask in examples])
    tokens = np.pad(labels[:, :-1].clip(min=0), ((0, 0), (1, 0)))
    source = _padded([ids[~mask] for ids, mask in examples])
    return Batch(tokens, labels, corpora, source_tokens=source, examples=len(examples))


def _padded(rows: list[Integers]) -> Integers:
    padded = np.full((len(rows), max(map(len, rows), default=1)), IGNORED, np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded
