"""One decoder for every native family."""

import functools
from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.balancing import Balancing
from megatron_lite.model.blocks.layer import ROUTING, TransformerLayer
from megatron_lite.model.blocks.multi_token import (
    MultiTokenLayer,
    multi_token_name,
    multi_token_terms,
)
from megatron_lite.model.blocks.vocabulary import Head, InputEmbedding, OutputLayer
from megatron_lite.model.decoder_spec import (
    OUTPUT_MATRIX,
    POSITION_EMBEDDING,
    WORD_EMBEDDING,
    multi_token_layers,
    tensor_specs,
)
from megatron_lite.model.kernels.rope import rotation_at
from megatron_lite.model.kv_cache import KeyValueCache
from megatron_lite.model.micro_batch import Documents, MicroBatch
from megatron_lite.model.objective import NEXT_TOKEN, LossTerm, Output
from megatron_lite.model.token_loss import ChosenLoss
from megatron_lite.model.trainable import TrainableModel
from megatron_lite.parallel.split import SplitModule

OUTPUT_Z = "output_z"


class Decoder(TrainableModel, SplitModule):
    """The whole model, or a pipeline rank's part of it. Built without memory, on `meta`.

    Each chunk is a run of layers. The embedding precedes the first, and the head follows the last.
    """

    def __init__(
        self,
        config: ModelConfig,
        chunks: Sequence[range] | None = None,
        *,
        with_embedding: bool = True,
        with_head: bool = True,
        with_multi_token: bool | None = None,  # and the final norm; by default, with the head
        own_losses: Sequence[ChosenLoss] = (),
    ) -> None:
        super().__init__()
        self.config = config
        self.specs = tensor_specs(config)
        self.own_losses = own_losses
        self.loss_terms = (*self.loss_terms, *(loss.term for loss in own_losses))
        if config.z_loss:
            self.loss_terms = (*self.loss_terms, LossTerm(OUTPUT_Z, config.z_loss))
        self.chunks = chunks or [range(config.num_layers)]
        indices = [index for chunk in self.chunks for index in chunk]
        self.is_final = with_head if with_multi_token is None else with_multi_token
        further = multi_token_layers(config) if self.is_final else ()
        # For each use of the word embedding, whether it is on this rank.
        uses = [
            with_embedding,
            *[with_head] * config.tied,
            *[self.is_final] * config.mtp_num_layers,
        ]
        embeds = any(uses) if config.mtp_num_layers else with_embedding
        with torch.device("meta"):
            self.embedding = InputEmbedding(config) if embeds else None
            self.layers = nn.ModuleDict(
                {str(index): TransformerLayer(config, index) for index in indices}
            )
            self.layers.update({str(index): MultiTokenLayer(config) for index in further})
            self.head = Head(config) if with_head or self.is_final else None
        for part, is_here in (("norm", self.is_final), ("output", with_head)):
            if self.head is not None and not is_here:
                delattr(self.head, part)
        self.balancing = Balancing(config, self.layers)
        self.loss_terms = (*self.loss_terms, *self.balancing.loss_terms, *multi_token_terms(config))
        if config.tied and self.embedding is not None and self.output_layer is not None:
            self.output_layer.weight = self.embedding.words.weight
        if any(uses) and not all(uses):
            self.tied_across_stages = (WORD_EMBEDDING,)
            if config.mtp_num_layers and POSITION_EMBEDDING in self.specs:
                self.tied_across_stages = (WORD_EMBEDDING, POSITION_EMBEDDING)

    @property
    def output_layer(self) -> OutputLayer | None:
        return getattr(self.head, "output", None)

    def load(
        self,
        read: Callable[[str], Tensor],
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
    ) -> Self:
        """This model with the weights that `read` gives by name, ready for inference."""
        allocated = set()
        for name, piece in self.pieces().items():
            weight, parameter = read(name), piece.parameter
            if weight.shape != piece.shape:
                raise ValueError(f"{name} is {tuple(weight.shape)}, not {tuple(piece.shape)}")
            if piece.shape == parameter.shape:  # A tensor that is already right is not copied.
                torch.utils.swap_tensors(parameter, nn.Parameter(weight.to(device, dtype)))
                continue
            if parameter not in allocated:
                allocated.add(parameter)
                empty = torch.empty_like(parameter, dtype=dtype, device=device)
                torch.utils.swap_tensors(parameter, nn.Parameter(empty))
            piece.of(parameter.detach()).copy_(weight.detach())
        saved = self.buffers_to_save()
        for name, buffer in self.named_buffers():
            values = read(name) if name in saved else torch.zeros(buffer.shape)
            if buffer.is_meta or name in saved:
                torch.utils.swap_tensors(buffer, values.to(device, buffer.dtype, copy=True))
        return self.eval()

    def forward(self, batch: MicroBatch, hidden: Tensor | None = None, chunk: int = 0) -> Output:
        inputs = batch.tokens if hidden is None else hidden
        sums: dict[str, Tensor] = {}
        hidden = self.transform(
            inputs, batch.positions, batch.documents, None, sums, self.chunks[chunk], batch
        )
        if self.head is None or chunk < len(self.chunks) - 1:
            return Output(self._of_all_tokens(sums), hidden=hidden)
        if self.is_final:
            hidden = self.head.norm(hidden)
            further = self._look_ahead(hidden, batch, sums)
        else:  # An earlier stage has done that, and sends all depths' states side by side.
            hidden, *further = hidden.chunk(1 + len(batch.ahead), dim=-1)
        sums = self._of_all_tokens(sums)
        if self.output_layer is None:
            return Output(sums, hidden=torch.cat([hidden, *further], dim=-1))
        for depth, (states, seen) in enumerate(zip(further, batch.ahead, strict=True), 1):
            name = multi_token_name(depth)
            sums[name] = self.head.output(states, seen, factor=batch.factors.get(name)).total
        z_weight = self.config.z_loss if batch.draws is None else 0.0

        def add_own_losses(rows: Tensor, weight: Tensor) -> None:
            for loss in (loss for loss in self._own_losses_of(batch) if not loss.layers):
                sums[loss.name] = loss.of_logits(rows, weight, batch.labels, self.split)

        factor = batch.factors.get(NEXT_TOKEN.name)
        losses = self.head.output(hidden, batch, z_weight, factor, add_own_losses)
        sums[NEXT_TOKEN.name] = losses.total
        if z_weight:  # Only to be logged: both terms have one count, so `total` trains both.
            sums[OUTPUT_Z] = losses.z_total
        return Output(sums, losses.each)

    def _look_ahead(
        self, hidden: Tensor, batch: MicroBatch, sums: dict[str, Tensor]
    ) -> list[Tensor]:
        """The final states of each depth of multi-token prediction that the batch asks for."""
        states = [hidden]
        for index, seen in enumerate(batch.ahead, self.config.num_layers):
            assert self.embedding is not None
            joined = torch.cat([self.embedding(seen.tokens, seen.positions), states[-1]], dim=-1)
            states.append(
                self.transform(joined, batch.positions, batch.documents, None, sums, [index], seen)
            )
        return states[1:]

    def _own_losses_of(self, batch: MicroBatch | None) -> Sequence[ChosenLoss]:
        return self.own_losses if self.training and batch and batch.draws is None else ()

    def _of_all_tokens(self, sums: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: self.split.sum_of_loss_term(total) for name, total in sums.items()}

    def transform(
        self,
        inputs: Tensor,  # tokens [batch, seq], or an earlier stage's [batch, own seq, width]
        positions: Tensor | None = None,
        documents: Documents | None = None,
        cache: KeyValueCache | None = None,
        sums: dict[str, Tensor] | None = None,  # to which layers add their loss terms
        layers: Sequence[int] | None = None,  # by default, the first chunk's
        batch: MicroBatch | None = None,  # in training, for the routers' statistics
    ) -> Tensor:
        if positions is None:
            length = inputs.shape[1] * (self.split.parts if inputs.is_floating_point() else 1)
            positions = torch.arange(length, device=inputs.device)[None]
        hidden = inputs
        if not inputs.is_floating_point():
            assert self.embedding is not None
            hidden = self.embedding(inputs, positions)
        rotations = functools.cache(functools.partial(rotation_at, self.config, positions))
        last = self.config.num_layers - 1  # Multi-token prediction's layers are of its kind.
        drops_attention = self.training and self.config.attention_dropout > 0
        for index in self.chunks[0] if layers is None else layers:
            layer, rotation = self.layers[str(index)], None
            if self.config.has_rope(min(index, last)):
                rotation = rotations(windowed=self.config.window_of(min(index, last)) is not None)
            seed = torch.randint(2**62, (1,), device="cpu") if drops_attention else None
            hidden, added = layer(hidden, rotation, documents, cache, seed)
            if (routing := added.pop(ROUTING, None)) and batch and self.training:
                added |= self.balancing.losses(index, routing, batch, self.split)
            for loss in self._own_losses_of(batch):
                if batch and index in loss.layers:
                    added[loss.name] = loss.of_hidden(hidden, batch, self.split)
            if sums is not None:
                sums |= {name: sums.get(name, 0.0) + total for name, total in added.items()}
        return hidden

    @torch.no_grad()
    def logits(
        self, tokens: Tensor, cache: KeyValueCache | None = None, *, last_only: bool = False
    ) -> Tensor:
        """[batch, seq or 1, vocabulary] in fp32. With a cache, pass only the new tokens."""
        assert self.head is not None
        positions = None if cache is None else cache.advance(tokens.shape[1])
        hidden = self.transform(tokens, positions, cache=cache)
        return self.head.logits(hidden[:, -1:] if last_only else hidden)

    def finish_step(self) -> dict[int, list[int]]:
        return self.balancing.finish_step(self.split) if self.balancing.layers else {}

    def blocks(self) -> list[nn.Module]:
        return list(self.layers.values())

    def is_embedding(self, name: str) -> bool:
        if ".block." in name:  # Of a user's tensors, only linear layers' are known to be matrices.
            return not isinstance(self.get_submodule(name.rpartition(".")[0]), nn.Linear)
        return not name.startswith("layers.") or ".convolution." in name

    def vocabulary_role(self, name: str) -> str | None:
        return {WORD_EMBEDDING: "input", OUTPUT_MATRIX: "output"}.get(name)

    def named_tensors(self) -> dict[str, nn.Parameter]:
        tensors = super().named_tensors()
        if self.config.tied and OUTPUT_MATRIX in tensors:  # A last stage has a copy of its own.
            tensors[WORD_EMBEDDING] = tensors.pop(OUTPUT_MATRIX)
        return tensors

    def compile_parts(self, backend: str) -> None:
        super().compile_parts(backend)
        if self.output_layer is not None:
            self.output_layer.cross_entropy.compile(backend)
