"""What a step asks of ZeRO, at any stage."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatron_lite.engine.loss_scaling import LossScaler
from megatron_lite.model.micro_batch import MicroBatch
from megatron_lite.model.objective import Output
from megatron_lite.model.trainable import TrainableModel


class Place(NamedTuple):
    """Elements `start` to `start + length` of a parameter lie in `partition`, from `offset` on.
    That run may reach past either end of the parameter, or miss it."""

    partition: Tensor
    offset: int
    start: int
    length: int


class Zero(ABC):
    """A step is `begin_step`, the passes of its micro-batches, `finish_backward` and `step`."""

    partitions: list[tuple[dict[str, Any], Tensor]]  # (parameter group, flat master weights)

    def __init__(
        self, model: TrainableModel, optimizer: torch.optim.Optimizer, scaler: LossScaler
    ) -> None:
        self.model, self.optimizer, self.scaler = model, optimizer, scaler

    @abstractmethod
    def begin_step(self, micro_batches: int) -> float:
        """The factor for each loss that makes the step's gradient that of the sum of all losses."""

    def forward(self, batch: MicroBatch) -> Output:
        return self.model(batch)

    @abstractmethod
    def backward(self, loss: Any) -> None:
        """Under ZeRO-1, any other way of running the backward pass serves as well."""

    @abstractmethod
    def finish_backward(self) -> None:
        """Wait until the gradients are reduced."""

    @abstractmethod
    def gradient_of(self, parameter: nn.Parameter, in_partition: slice) -> Tensor:
        """Until `step`: a run of the parameter's reduced gradient, times the loss scale."""

    @abstractmethod
    def step(self, clip: float, norm_limit: float) -> float:
        """The gradient norm before clipping, which is infinite if a gradient is not finite. The
        optimizer steps only if the norm is finite and within the limit."""

    @abstractmethod
    def place_of(self, parameter: nn.Parameter) -> Place: ...

    @abstractmethod
    def refresh_model(self) -> None:
        """Copy the master weights into the parameters that the forward pass reads."""

    def finish_gathering(self) -> None:  # noqa: B027  (not every stage leaves any)
        """Wait for the weights that the last step left travelling in the background."""

    @abstractmethod
    def close(self) -> None: ...


def outside_blocks(model: TrainableModel) -> list[nn.Parameter]:
    """The parameters of the other modules, such as embeddings, even if a block shares them."""
    inside = {module for block in model.blocks() for module in block.modules()}
    others = (module for module in model.modules() if module not in inside)
    return [parameter for module in others for parameter in module.parameters(recurse=False)]


def names_of_parameters(model: TrainableModel) -> dict[nn.Parameter, str]:
    """The tensors that share a parameter are of one kind, so any of their names speaks for it."""
    return {piece.parameter: name for name, piece in model.pieces().items()}
