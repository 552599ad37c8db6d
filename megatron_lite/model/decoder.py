"""One decoder for GPT-2 and the Llama family."""

from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor, nn

from megatron_lite.config.model import ModelConfig
from megatron_lite.model.cache import KeyValueCache
from megatron_lite.model.layers import Embedding, Head, Layer
from megatron_lite.model.micro_batch import Documents, MicroBatch
from megatron_lite.model.rope import rotation_at
from megatron_lite.model.tensors import OUTPUT_MATRIX, WORD_EMBEDDING, TensorSpec, tensor_specs
from megatron_lite.model.trainable import TrainableModel

if TYPE_CHECKING:
    from megatron_lite.checkpoint.source import ModelSource

__all__ = ["Decoder", "KeyValueCache"]


class Decoder(TrainableModel):
    """The whole model, or a pipeline stage's run of layers. Built without memory, on `meta`."""

    def __init__(
        self,
        config: ModelConfig,
        layers: range | None = None,
        *,
        with_embedding: bool = True,
        with_head: bool = True,
    ) -> None:
        super().__init__()
        self.config = config
        self.specs = tensor_specs(config)
        indices = range(config.num_layers) if layers is None else layers
        with torch.device("meta"):
            self.embedding = Embedding(config) if with_embedding else None
            self.layers = nn.ModuleDict({str(index): Layer(config, index) for index in indices})
            self.head = Head(config) if with_head else None
        if config.tied and self.embedding is not None and self.head is not None:
            self.head.output.weight = self.embedding.words.weight

    @classmethod
    def from_source(
        cls,
        source: "ModelSource",
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
    ) -> Self:
        return cls(source.model_config).filled_from(source, dtype, device)

    def filled_from(
        self, source: "ModelSource", dtype: torch.dtype, device: torch.device | str
    ) -> Self:
        """This model with the source's weights, ready for inference."""
        for name, parameter in self.trained_tensors().items():
            weight = source.weight(name).to(device, dtype)
            if weight.shape != parameter.shape:
                raise ValueError(f"{name} is {tuple(weight.shape)}, not {tuple(parameter.shape)}")
            torch.utils.swap_tensors(parameter, nn.Parameter(weight))
        return self.eval()

    def forward(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        return self.loss(self.transform(batch.tokens, batch.positions, batch.documents), batch)

    def transform(
        self,
        inputs: Tensor,  # tokens [batch, seq], or the previous stage's [batch, seq, width]
        positions: Tensor | None = None,
        documents: Documents | None = None,
        cache: KeyValueCache | None = None,
    ) -> Tensor:
        if positions is None:
            positions = torch.arange(inputs.shape[1], device=inputs.device)[None]
        hidden = inputs if self.embedding is None else self.embedding(inputs, positions)
        rotation = None
        if self.config.use_rotary_position_embeddings:
            rotation = rotation_at(self.config, positions)
        drops_attention = self.training and self.config.attention_dropout > 0
        for layer in self.layers.values():
            seed = torch.randint(2**62, (1,), device="cpu") if drops_attention else None
            hidden = layer(hidden, rotation, documents, cache, seed)
        return hidden

    def loss(self, hidden: Tensor, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        assert self.head is not None
        counted = self.head.norm(batch.counted_rows(hidden))
        return self.head.output(counted, batch.labels, batch.draws)

    @torch.no_grad()
    def logits(
        self, tokens: Tensor, cache: KeyValueCache | None = None, *, last_only: bool = False
    ) -> Tensor:
        """[batch, seq or 1, vocabulary] in fp32. With a cache, pass only the new tokens."""
        assert self.head is not None
        positions = None if cache is None else cache.advance(tokens.shape[1])
        hidden = self.transform(tokens, positions, cache=cache)
        return self.head.logits(hidden[:, -1:] if last_only else hidden)

    def blocks(self) -> list[nn.Module]:
        return list(self.layers.values())

    def is_embedding(self, name: str) -> bool:
        return not name.startswith("layers.")

    def trained_tensors(self) -> dict[str, nn.Parameter]:
        tensors = super().trained_tensors()
        if self.config.tied and OUTPUT_MATRIX in tensors:  # A last stage has a copy of its own.
            tensors[WORD_EMBEDDING] = tensors.pop(OUTPUT_MATRIX)
        return tensors

    def tensor_spec(self, name: str, parameter: nn.Parameter) -> TensorSpec:
        return self.specs[name]

    def compile_parts(self, backend: str) -> None:
        super().compile_parts(backend)
        if self.head is not None:
            self.head.output.cross_entropy.compile(backend)
