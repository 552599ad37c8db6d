"""What training minimises: named loss terms, each a sum that is divided once by its count."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from megatron_lite.data.batch import IGNORED, Batch


def counted_tokens(batch: Batch) -> int:
    return int(np.sum(batch.labels != IGNORED))


@dataclass(frozen=True)
class LossTerm:
    """Its value is the total of the sums that micro-batches and stages give under its name, divided
    by the global batch's count. So it does not depend on the layout.
    """

    name: str
    weight: float = 1.0
    count: Callable[[Batch], int] = counted_tokens  # from the data, as backward passes need it


NEXT_TOKEN = LossTerm("next_token")


class Output(NamedTuple):
    """Of one micro-batch's forward pass through a model, or through a pipeline stage of it."""

    sums: dict[str, Tensor]  # by loss term; the same on all tensor-parallel ranks
    token_losses: Tensor | None = None  # [counted], detached; from the last stage
    hidden: Tensor | None = None  # [batch, seq, width]; from any other stage

    def weighted_sum(self, factors: Mapping[str, float]) -> Tensor | None:
        """Of the terms that `factors` names; None if this stage has none of them."""
        parts = [self.sums[name] * factor for name, factor in factors.items() if name in self.sums]
        return sum(parts[1:], parts[0]) if parts else None
