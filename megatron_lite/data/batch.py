"""What the training loop asks of data, whether it is a blend of text or packed examples."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

IGNORED = -100
Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Batch:
    """Consecutive samples, one to a row. `seq` may be below --seq-length where rows are short."""

    tokens: Integers  # [rows, seq]
    labels: Integers  # [rows, seq]: the token to predict at each place, or IGNORED
    corpora: Integers  # [rows]: places in SampleStream.corpora
    positions: Integers | None = None  # [rows, seq]; None counts from 0
    # [rows, seq], never falling along a row. A token attends only to those with its own number.
    documents: Integers | None = None
    # [rows, source seq], for an encoder-decoder: the encoder's input, IGNORED where it is padding.
    source_tokens: Integers | None = None
    examples: int | None = None  # how many fine-tuning examples the rows hold
    lengths: Integers | None = None  # [rows]: in text, the tokens before the padding; None is all


class SampleStream(Protocol):
    """An endless sequence of samples that depends on the seed and the data, never on the layout."""

    @property
    def corpora(self) -> tuple[str, ...]: ...

    @property
    def samples_per_epoch(self) -> int: ...

    def batch(self, samples: range) -> Batch:
        """These samples, by their number since the start of the run."""

    def token_count(self, samples: range) -> int:
        """Their tokens, without padding. Any rank can count those of all ranks."""

    def state(self, consumed: int) -> dict[str, Any]:
        """JSON from which `resume` goes on after `consumed` samples."""

    def resume(self, state: dict[str, Any] | None, consumed: int) -> "SampleStream":
        """The stream that follows `state` with today's files, logging what changed.

        Without a state the samples so far came from another trainer, in an order of its own.
        """

    def summary(self, samples: range) -> str:
        """A table of what reading these samples amounts to. Logs a warning where that is unwise."""
