"""Text from many indexed files as one stream of samples."""

import functools
import logging
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from megatron_lite.data.batch import Batch
from megatron_lite.data.blend.changes import Changes
from megatron_lite.data.blend.exclusions import Exclusions
from megatron_lite.data.blend.order import SampleOrder
from megatron_lite.data.blend.parts import FilePart
from megatron_lite.data.blend.reader import SampleReader
from megatron_lite.data.blend.resume import (
    continue_order,
    log_mix_change,
    order_state,
    read_state,
    refuse_restarted_epochs,
)
from megatron_lite.runtime.errors import listed
from megatron_lite.runtime.table import cut_short, format_table

logger = logging.getLogger(__name__)
# Beyond about four epochs, repeated text is worth much less than fresh text.
_MOST_EPOCHS = 4


@dataclass(frozen=True)
class Blend:
    """A SampleStream."""

    order: SampleOrder
    reader: SampleReader
    samples_per_epoch: int
    held_out: tuple[FilePart, ...] = ()  # what the run scores: it must never have trained on these
    is_raw: bool = False  # whether its one file is --train-data, tokenized
    accepts_changes: bool = False
    unscored: frozenset[str] = frozenset()  # contents of files whose held-out part is not clean
    exclusions: Exclusions = field(default_factory=Exclusions)
    excludes_from: frozenset[str] | None = None  # contents of the files in --exclude-documents
    starts_stage: bool = False  # of a recipe, which may change the sequence length
    has_other_text: bool = False  # whether that stage's raw text is no version of the earlier

    def in_stage(self, block: int, *, starts: bool, has_other_text: bool) -> Self:
        """`block` is a multiple of every length to come. It comes before `resume`."""
        order = replace(self.order, phases=(replace(self.order.phases[0], block=block),))
        return replace(self, order=order, starts_stage=starts, has_other_text=has_other_text)

    @functools.cached_property
    def corpora(self) -> tuple[str, ...]:
        return tuple({corpus: None for phase in self.order.phases[::-1] for corpus in phase.mix})

    @functools.cached_property
    def _corpus_numbers(self) -> dict[str, int]:
        return {corpus: number for number, corpus in enumerate(self.corpora)}

    def batch(self, samples: range) -> Batch:
        located = [self.order.locate(number) for number in samples]
        corpora = np.array([self._corpus_numbers[sample.corpus] for sample in located], np.int64)
        rows = [
            self.reader.row(sample, number, self.order.seed, self.exclusions)
            for number, sample in zip(samples, located, strict=True)
        ]
        return self.reader.batch(rows, corpora)

    def token_count(self, samples: range) -> int:
        return len(samples) * self.order.seq_length

    def state(self, consumed: int) -> dict[str, Any]:
        return order_state(self.order) | {
            **self.exclusions.state,
            "raw": self.is_raw,
            "unscored": sorted(self.unscored),
            "own_sets": sorted({part.content for part in self._own_sets}),
        }

    @functools.cached_property
    def _own_sets(self) -> list[FilePart]:
        """The held-out parts that are files of their own, and not cut from training files."""
        return [part for part in self.held_out if len(part.tokens) == part.file_size[0]]

    def resume(self, state: dict[str, Any] | None, consumed: int) -> Self:
        exclusions = Exclusions.from_state(state).adding(self.exclusions.by_file, consumed)
        if state is None:
            order = replace(self.order, phases=(replace(self.order.phases[-1], start=consumed),))
            return replace(self, order=order, exclusions=exclusions)

        saved = read_state(state)
        order = continue_order(saved, self.order, consumed, starts_stage=self.starts_stage)
        is_raw = self.is_raw or state.get("raw", False)
        changes = Changes(saved, order, consumed, is_raw and not self.has_other_text)
        if not self.accepts_changes:
            changes.refuse_rewritten()
            if order.phases[-1].start == consumed:
                refuse_restarted_epochs(order)
        changes.refuse_lost_exclusions(exclusions.by_file, self.excludes_from)
        unscored = changes.suspects(self.reader.files).union(state.get("unscored", ()))
        changes.refuse_trained([part for part in self.held_out if part.content not in unscored])
        if is_raw:
            # Version 1 does not say which sets were checked: take today's, if the text is the same.
            unchanged = [] if changes.entering else [part.content for part in self._own_sets]
            checked = set(state.get("own_sets", unchanged))
            changes.refuse_trained_rows([p for p in self._own_sets if p.content not in checked])
        log_mix_change(saved, order, consumed)
        return replace(
            self,
            order=order,
            unscored=frozenset(unscored),
            exclusions=exclusions,
        )

    def summary(self, samples: range) -> str:
        """Epochs count from the start of the run, whatever the mix was before `samples`."""
        order, phase = self.order, self.order.phases[-1]
        before, after = order.counts(samples.start), order.counts(samples.stop)
        at_phase, rows, repeated = order.counts(phase.start), [], []
        for corpus, share in phase.shares.items():
            parts = [order.parts[key] for key in phase.mix[corpus]]
            sizes = {part.key: part.sample_count(order.seq_length) for part in parts}
            to_read = sum(after[key] - before[key] for key in sizes) * order.seq_length
            read = {key: order.windows(-1, key).first + after[key] - at_phase[key] for key in sizes}
            epochs = sum(read.values()) / sum(sizes.values())
            tokens = sum(len(part.tokens) for part in parts)
            rows.append((corpus, f"{share:.2%}", len(parts), tokens, to_read, f"{epochs:.2f}"))
            most, prefix = max((read[part.key] / sizes[part.key], part.prefix) for part in parts)
            if round(epochs, 1) > _MOST_EPOCHS:
                repeated.append(f"{corpus} ({epochs:.1f})")
            elif round(most, 1) > _MOST_EPOCHS:
                repeated.append(f"{prefix.name} in {corpus} ({most:.1f})")
        if repeated:
            logger.warning(
                f"The run makes more than {_MOST_EPOCHS} epochs over {listed(repeated)}. "
                "Text repeated so often adds little and gets memorized."
            )
        table = format_table(("corpus", "share", "files", "tokens", "to read", "epochs"), rows)
        return "\n".join([*cut_short(table.split("\n")), *self.exclusions.summary()])
