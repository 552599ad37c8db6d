"""Text from many indexed files as one stream of samples."""

import functools
import logging
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from megatron_lite.data.batch import Batch
from megatron_lite.data.order import Phase, SampleOrder
from megatron_lite.data.parts import Part
from megatron_lite.data.reader import SampleReader
from megatron_lite.data.resume import continue_order, order_state, read_state
from megatron_lite.data.steps import BatchHistory, continue_history
from megatron_lite.data.table import format_table

logger = logging.getLogger(__name__)
# Beyond about four epochs, repeated text is worth much less than fresh text.
_MOST_EPOCHS = 4


@dataclass(frozen=True)
class Blend:
    """A SampleStream."""

    order: SampleOrder
    reader: SampleReader
    samples_per_epoch: int
    held_out: tuple[Part, ...] = ()  # a resumed run must not have trained on these
    batch_sizes: BatchHistory = ((0, 0),)  # only saved, so that `inspect` finds a step's samples

    @functools.cached_property
    def corpora(self) -> tuple[str, ...]:
        return tuple({corpus: None for phase in self.order.phases[::-1] for corpus in phase.mix})

    @functools.cached_property
    def _corpus_numbers(self) -> dict[str, int]:
        return {corpus: number for number, corpus in enumerate(self.corpora)}

    def batch(self, samples: range) -> Batch:
        located = [self.order.locate(number) for number in samples]
        corpora = np.array([self._corpus_numbers[sample.corpus] for sample in located], np.int64)
        return self.reader.batch(located, corpora)

    def state(self, consumed: int) -> dict[str, Any]:
        return order_state(self.order) | {"batch_sizes": [list(row) for row in self.batch_sizes]}

    def resume(self, state: dict[str, Any] | None, consumed: int) -> Self:
        if state is None:
            order = replace(self.order, phases=(Phase(consumed, self.order.phases[-1].mix),))
        else:
            order = continue_order(read_state(state), self.order, consumed, self.held_out)
        sizes = continue_history(state["batch_sizes"] if state else [], self.batch_sizes, consumed)
        return replace(self, order=order, batch_sizes=sizes)

    def summary(self, samples: range) -> str:
        """Epochs count from the start of the run, whatever the mix was before `samples`."""
        order, phase = self.order, self.order.phases[-1]
        before, after = order.counts(samples.start), order.counts(samples.stop)
        rows, repeated = [], []
        for corpus, share in phase.shares.items():
            parts = [order.parts[key] for key in phase.mix[corpus]]
            sizes = {part.key: part.sample_count(order.seq_length) for part in parts}
            to_read = sum(after[key] - before[key] for key in sizes) * order.seq_length
            epochs = sum(after[key] for key in sizes) / sum(sizes.values())
            tokens = sum(len(part.tokens) for part in parts)
            rows.append((corpus, f"{share:.2%}", len(parts), tokens, to_read, f"{epochs:.2f}"))
            most, prefix = max((after[part.key] / sizes[part.key], part.prefix) for part in parts)
            if epochs > _MOST_EPOCHS:
                repeated.append(f"{corpus} ({epochs:.1f})")
            elif most > _MOST_EPOCHS:
                repeated.append(f"{prefix.name} in {corpus} ({most:.1f})")
        if repeated:
            logger.warning(
                f"The run makes more than {_MOST_EPOCHS} epochs over {', '.join(repeated)}. "
                "Text repeated so often adds little and gets memorized."
            )
        return format_table(("corpus", "share", "files", "tokens", "to read", "epochs"), rows)
