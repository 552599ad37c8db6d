"""What the engine asks of a model, be it our decoder or one from transformers."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch
import torch._functorch.config
from torch import Tensor, nn

from megatron_lite.model.micro_batch import MicroBatch
from megatron_lite.model.objective import NEXT_TOKEN, LossTerm, Output
from megatron_lite.model.pieces import Piece, find_pieces
from megatron_lite.model.spec import TensorSpec

# A compiled layer keeps the results of its products, and redoes norms and activation functions in
# kernels that its backward pass runs anyway. By default torch would keep a half more.
_keeping_little = functools.partial(
    torch._functorch.config.patch,
    ban_recompute_materialized_backward=False,
    ban_recompute_used_far_apart=False,
    ban_recompute_long_fusible_chains=False,
)


class TrainableModel(nn.Module, ABC):
    """Parameters may be on the meta device: the engine gives them memory, a layer at a time."""

    specs: dict[str, TensorSpec]  # of at least the trained tensors
    loss_terms: Sequence[LossTerm] = (NEXT_TOKEN,)  # of the model, not only of this stage
    tied_across_stages: Sequence[str] = ()  # this rank's tensors that all of `mesh.ends` hold
    is_compiled = False

    @abstractmethod
    def forward(self, batch: MicroBatch, hidden: Tensor | None = None) -> Output:
        """`hidden` comes from the pipeline stage before this one."""

    @abstractmethod
    def blocks(self) -> list[nn.Module]:
        """The repeated layers. Each is compiled, recomputed and gathered by ZeRO-3 as a whole."""

    @abstractmethod
    def is_embedding(self, name: str) -> bool:
        """Whether Muon leaves it to AdamW: an embedding, the output layer or a convolution."""

    @abstractmethod
    def vocabulary_role(self, name: str) -> str | None:
        """`input` for the word embedding, tied or not, and `output` for the output matrix."""

    def named_tensors(self) -> dict[str, nn.Parameter]:
        """This rank's parameters. One that holds a single tensor has that tensor's name."""
        return dict(self.named_parameters())

    def trained_tensors(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.named_tensors().items() if p.requires_grad}

    def frozen_tensors(self) -> dict[str, nn.Parameter]:
        """Parameters that are loaded, as this rank's slice, but neither trained nor saved."""
        return {name: p for name, p in self.named_tensors().items() if not p.requires_grad}

    def buffers_to_save(self) -> dict[str, Tensor]:
        """The buffers that have a spec, such as a router's bias. They are saved with the weights.

        Each is in fp32, and equal on all ranks of a stage.
        """
        return {name: buffer for name, buffer in self.named_buffers() if name in self.specs}

    def pieces(self, parameters: Mapping[str, nn.Parameter] | None = None) -> dict[str, Piece]:
        """The tensors in those parameters, or in the trained ones, by their checkpoint names."""
        held = self.trained_tensors() if parameters is None else parameters
        return find_pieces(self, held, self.specs)

    def finish_step(self) -> dict[int, list[int]]:
        """On all ranks, after each update that was applied. Returns experts' loads, by layer."""
        return {}

    def compile_parts(self, backend: str) -> None:
        self.is_compiled = True
        # Compiling `forward`, not the module, keeps ZeRO-3's hooks out of the graph.
        for block in self.blocks():
            compiled = torch.compile(block.forward, backend=backend)
            block.forward = _keeping_little()(compiled)  # type: ignore[method-assign]
