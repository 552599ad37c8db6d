"""What one forward pass is given."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatron_lite.data.batch import IGNORED, Batch, Integers


@dataclass  # Not frozen: torch 2.11 would guard on its values, and compile each batch anew.
class Documents:
    """The stretches that attention stays within, with the rows laid end to end."""

    bounds: Tensor  # [documents + 1], int32
    host_bounds: Tensor  # the same on the host, so that reading them never waits for the device

    @property
    def lengths(self) -> list[int]:
        return self.host_bounds.diff().tolist()

    def numbers(self, batch: int, length: int) -> Tensor:
        """[batch, seq]: each token's document."""
        starts = self.bounds.new_zeros(batch * length + 1).index_fill(0, self.bounds.long(), 1)
        return starts[:-1].cumsum(dim=0).view(batch, length)


@dataclass(frozen=True)
class MicroBatch:
    tokens: Tensor  # [batch, seq]
    labels: Tensor  # [counted], of this context rank's run of each row
    counted: Tensor | None = None  # [counted]: places in the flattened rows; None is all of them
    positions: Tensor | None = None  # [batch, seq]
    documents: Documents | None = None
    source_tokens: Tensor | None = None  # see Batch
    # [counted], uniform in [0, 1). Where given, each label is drawn from the model's own
    # prediction with this number, as Sophia's Hessian estimate needs.
    draws: Tensor | None = None
    is_first: bool = True  # of this rank's step
    example_numbers: Tensor | None = None  # [batch, seq]: see `example_numbers`
    example_count: int = 0
    ahead: tuple["MicroBatch", ...] = ()  # as each depth of multi-token prediction sees it
    # By loss term, what the backward pass will multiply its sum by.
    factors: Mapping[str, float] = field(default_factory=dict)

    def counted_rows(self, values: Tensor) -> Tensor:
        """[batch, seq, width] -> [counted, width]."""
        values = values.flatten(0, 1)
        return values if self.counted is None else values.index_select(0, self.counted)


def padded(batch: Batch, multiple: int) -> Batch:
    """With short rows lengthened, so that so many ranks can split them. Nothing counts there."""
    missing = -batch.tokens.shape[1] % multiple
    if not missing:
        return batch
    ends = ((0, 0), (0, missing))
    return replace(
        batch,
        tokens=np.pad(batch.tokens, ends),
        labels=np.pad(batch.labels, ends, constant_values=IGNORED),
        positions=None if batch.positions is None else np.pad(batch.positions, ends),
        documents=None if batch.documents is None else np.pad(batch.documents, ends, "edge"),
    )


def example_numbers(batch: Batch, rows: slice = slice(None)) -> Integers | None:
    """Each token's example, or in text its row, counted from 1 through the rows. Padding has 0.

    None is for text without padding.
    """
    if batch.lengths is not None:
        lengths = batch.lengths[rows, None]
        return np.arange(1, len(lengths) + 1)[:, None] * (
            np.arange(batch.tokens.shape[1]) < lengths
        )
    if batch.examples is None:
        return None
    # Only padding follows a row's last label.
    is_real = np.logical_or.accumulate(batch.labels[rows, ::-1] != IGNORED, axis=1)[:, ::-1]
    documents = np.zeros(is_real.shape) if batch.documents is None else batch.documents[rows]
    starts = np.diff(documents, axis=1, prepend=-(2**62)) != 0
    return starts.cumsum().reshape(starts.shape) * is_real


def micro_batch(
    batch: Batch,
    rows: slice,
    device: torch.device,
    draws: NDArray[np.float32] | None = None,
    scored: slice = slice(None),  # the places of each row that this context rank has
) -> MicroBatch:
    """Everything whose size depends on the data is worked out here, on the host."""

    def send(values: NDArray[np.generic]) -> Tensor:
        tensor = torch.from_numpy(np.array(values))
        if device.type in ("cpu", "meta"):
            return tensor.to(device)
        return tensor.pin_memory().to(device, non_blocking=True)

    labels = batch.labels[rows, scored].reshape(-1)
    counted = np.flatnonzero(labels != IGNORED)
    documents = None
    if batch.documents is not None:
        starts = np.diff(batch.documents[rows], axis=1, prepend=-(2**62)) != 0
        bounds = np.append(np.flatnonzero(starts), starts.size).astype(np.int32)
        documents = Documents(send(bounds), torch.from_numpy(bounds))
        for tensor in (documents.bounds, documents.host_bounds):  # One graph for any count.
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
    numbers = example_numbers(batch, rows)
    return MicroBatch(
        is_first=not rows.start,
        example_numbers=None if numbers is None else send(numbers),
        example_count=0 if numbers is None else int(numbers.max(initial=1)),
        tokens=send(batch.tokens[rows]),
        labels=send(labels[counted]),
        counted=None if len(counted) == len(labels) else send(counted),
        positions=None if batch.positions is None else send(batch.positions[rows]),
        documents=documents,
        source_tokens=None if batch.source_tokens is None else send(batch.source_tokens[rows]),
        draws=None if draws is None else send(draws[rows, scored].reshape(-1)[counted]),
    )
