"""What the engine asks of a model, be it our decoder or one from transformers."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from megatron_lite.model.micro_batch import MicroBatch
from megatron_lite.model.tensors import TensorSpec


class TrainableModel(nn.Module, ABC):
    """Parameters may be on the meta device: the engine gives them memory, a layer at a time."""

    is_compiled = False

    @abstractmethod
    def forward(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """The sum of the counted tokens' losses, and those losses [counted], detached."""

    @abstractmethod
    def blocks(self) -> list[nn.Module]:
        """The repeated layers. Each is compiled, recomputed and gathered by ZeRO-3 as a whole."""

    @abstractmethod
    def is_embedding(self, name: str) -> bool:
        """Whether that matrix is a table or the output layer, which Muon leaves to AdamW."""

    def trained_tensors(self) -> dict[str, nn.Parameter]:
        """This rank's trained parameters, by the names that they have in checkpoints."""
        return {name: tensor for name, tensor in self.named_parameters() if tensor.requires_grad}

    def tensor_spec(self, name: str, parameter: nn.Parameter) -> TensorSpec:
        return TensorSpec(tuple(getattr(parameter, "ds_shape", parameter.shape)))

    def compile_parts(self, backend: str) -> None:
        self.is_compiled = True
        # Compiling `forward`, not the module, keeps ZeRO-3's hooks out of the graph.
        for block in self.blocks():
            block.forward = torch.compile(block.forward, backend=backend)  # type: ignore[method-assign]
