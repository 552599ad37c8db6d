"""Any transformers language model, with or without adapters, as a model that the engine trains."""

import inspect
import logging
from typing import Any, Self

import torch
from torch import Tensor, nn

from megatron_lite.backends.transformers.deferred import Deferred, stand_ins
from megatron_lite.backends.transformers.experts import (
    balance_coefficient,
    balance_losses,
    fused_experts,
    has_switch_losses,
    prepare_experts,
    switch_losses,
)
from megatron_lite.backends.transformers.loading import decoder_start_token, without_peft
from megatron_lite.data.batch import IGNORED
from megatron_lite.model.kernels.cross_entropy import ChunkedCrossEntropy, Losses
from megatron_lite.model.kernels.linear import Linear
from megatron_lite.model.micro_batch import MicroBatch
from megatron_lite.model.objective import NEXT_TOKEN, LossTerm, Output
from megatron_lite.model.spec import TensorSpec
from megatron_lite.model.trainable import TrainableModel
from megatron_lite.runtime.errors import UserError

logger = logging.getLogger(__name__)

BALANCE, ROUTER_Z = "load_balancing", "router_z"


class TransformersModel(TrainableModel):
    """The model runs its own forward pass. We step in at its output layer, which gets only the
    counted tokens, and where it is a plain matrix computes their loss without keeping the logits.
    """

    def __init__(self, network: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.network = network
        bare = without_peft(network)
        self._config = bare.config
        self._start_token = decoder_start_token(bare)
        if bare.config.is_encoder_decoder and self._start_token is None:
            raise UserError("The model names no decoder_start_token_id. Set it in config.json.")
        self._block_types = set(bare._no_split_modules or ())
        embedding, head = bare.get_input_embeddings(), bare.get_output_embeddings()
        tables = [head, *(m for m in bare.modules() if isinstance(m, nn.Embedding))]
        self._roles = {
            id(parameter): role
            for role, table in (("output", head), ("input", embedding))
            for parameter in (table.parameters() if table else ())
        }
        self._tables = {
            id(p) for table in [embedding, *tables] if table for p in table.parameters()
        }

        # In full precision, for the engine's master weights. Dropped at the first forward pass.
        self.starting_weights = {
            name: parameter.detach()
            for name, parameter in network.named_parameters()
            if parameter.requires_grad or isinstance(parameter, Deferred)
        }
        for parameter in network.parameters():
            if parameter.is_floating_point() and not isinstance(parameter, Deferred):
                parameter.data = parameter.data.to(dtype)
        for module in network.modules():
            if type(module) is nn.Linear:
                module.__class__ = Linear
        prepare_experts(network, dtype)
        experts = fused_experts(network)
        self.specs = {
            name: TensorSpec(tuple(weight.shape), matrices=experts.get(weight, 1))
            for name, weight in network.named_parameters()
            if name in self.starting_weights
        }

        self._batch: MicroBatch | None = None  # while the network runs, until its output layer has
        self._losses: Losses | None = None
        takes_positions = "position_ids" in inspect.signature(bare.forward).parameters
        self.eval()
        device = next(embedding.parameters()).device
        self._balance_weight = balance_coefficient(bare)
        with stand_ins(network, dtype):
            self.chunks_loss = self._has_plain_output(head, device)
            self.packs = takes_positions and self._keeps_documents_apart(embedding, device)
            self._top_k = self._plain_top_k(bare, device) if self._balance_weight else None
            self.train()  # transformers chooses kernels here, and has none for `meta`.
        if self._balance_weight:
            self.loss_terms = (NEXT_TOKEN, LossTerm(BALANCE, self._balance_weight))
        elif has_switch_losses(self._config):
            balance = LossTerm(BALANCE, self._config.router_aux_loss_coef)
            z_loss = LossTerm(ROUTER_Z, self._config.router_z_loss_coef)
            self.loss_terms = (NEXT_TOKEN, balance, z_loss)
        self._told_of_unpacking = False
        for block in self.blocks():
            block.register_forward_pre_hook(_with_input_gradient)
        if head is not None:
            head.register_forward_pre_hook(self._keep_counted)
            head.forward = lambda hidden, plain=head.forward: self._output(head, plain, hidden)

    def forward(self, batch: MicroBatch, hidden: Tensor | None = None) -> Output:
        self.starting_weights.clear()
        if batch.source_tokens is not None:
            inputs = self._pair_inputs(batch)
        elif batch.documents is None or self.packs:
            inputs = {"input_ids": batch.tokens}
            if batch.documents is not None:  # transformers takes a reset for a new document.
                inputs["position_ids"] = batch.positions
        else:
            batch = self._unpacked(batch)
            inputs = {"input_ids": batch.tokens}
        if self._balance_weight:  # Published configs turn this off, since inference needs none.
            inputs["output_router_logits"] = self.training

        self._batch, self._losses = batch, None
        output = self.network(**inputs, use_cache=False, return_dict=True)
        if self._losses is not None:
            total, losses = output.logits.sum(), self._losses[1]
        else:
            was_selected = self._batch is None
            logits = output.logits[0] if was_selected else batch.counted_rows(output.logits)
            total, losses = _cross_entropy(logits, batch)
        self._batch = self._losses = None
        return Output({NEXT_TOKEN.name: total, **self._router_sums(output, batch)}, losses)

    def train(self, mode: bool = True) -> Self:
        """On a CPU bitsandbytes would validate with other arithmetic than it trains with, and
        repack 4-bit weights into a form that has no backward pass. Its layers have no dropout.
        """
        super().train(mode)
        for module in self.modules():
            module.training |= type(module).__module__.startswith("bitsandbytes.")
        return self

    def blocks(self) -> list[nn.Module]:
        found: dict[str, nn.Module] = {}
        for name, module in self.network.named_modules():
            is_inside = any(name.startswith(f"{outer}.") for outer in found)
            if type(module).__name__ in self._block_types and not is_inside:
                found[name] = module
        if found:
            return list(found.values())
        stacks = [m for m in self.network.modules() if isinstance(m, nn.ModuleList)]
        return list(stacks[0]) if stacks else []

    def is_embedding(self, name: str) -> bool:
        return id(self.network.get_parameter(name)) in self._tables

    def vocabulary_role(self, name: str) -> str | None:
        return self._roles.get(id(self.network.get_parameter(name)))

    def trained_tensors(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.network.named_parameters() if p.requires_grad}

    def frozen_tensors(self) -> dict[str, nn.Parameter]:
        """Those that were deferred. The others hold their values already."""
        named = self.network.named_parameters()
        return {name: p for name, p in named if not p.requires_grad and name in self.specs}

    def _keep_counted(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor | None:
        return None if self._batch is None else self._batch.counted_rows(inputs[0])[None]

    def _output(self, head: Any, plain: Any, hidden: Tensor) -> Tensor:
        """The loss is computed inside the layer's call, since only then has ZeRO-3 gathered it."""
        batch, self._batch = self._batch, None
        if batch is None or not self.chunks_loss:
            return plain(hidden)
        loss, factor = ChunkedCrossEntropy(len(head.weight)), batch.factors.get(NEXT_TOKEN.name)
        self._losses = loss(hidden[0], head.weight, batch.labels, batch.draws, factor=factor)
        return self._losses[0].view(1, 1, 1)

    def _pair_inputs(self, batch: MicroBatch) -> dict[str, Any]:
        assert batch.source_tokens is not None and self._start_token is not None
        tokens = batch.tokens.clone()
        tokens[:, 0] = self._start_token
        inputs: dict[str, Any] = {
            "input_ids": batch.source_tokens.clamp(min=0),
            "attention_mask": (batch.source_tokens != IGNORED).long(),
            "decoder_input_ids": tokens,
        }
        if self.training and has_switch_losses(self._config):
            inputs["output_router_logits"] = True
        return inputs

    def _router_sums(self, output: Any, batch: MicroBatch) -> dict[str, Tensor]:
        """Each example's router losses, counted once for each of its counted tokens."""
        config = self._config
        if not self.training:
            return {}
        if batch.source_tokens is not None and has_switch_losses(config):
            counted = batch.tokens.new_zeros(batch.tokens.numel(), dtype=torch.bool)
            counted[slice(None) if batch.counted is None else batch.counted] = True
            counted = counted.view_as(batch.tokens)
            source = batch.source_tokens != IGNORED
            by_row = switch_losses(output.encoder_router_logits, source)
            by_row = by_row + switch_losses(output.decoder_router_logits, counted)
            return dict(
                zip((BALANCE, ROUTER_Z), (by_row * counted.sum(dim=1)).sum(dim=1), strict=True)
            )
        if not self._balance_weight or getattr(output, "aux_loss", None) is None:
            return {}
        if self._top_k:
            return {BALANCE: balance_losses(output.router_logits, self._top_k, batch)}
        return {BALANCE: output.aux_loss * len(batch.labels)}

    def _unpacked(self, batch: MicroBatch) -> MicroBatch:
        """Each document in a row of its own, padded on the right, where no causal model looks."""
        assert batch.documents is not None
        if not self._told_of_unpacking:
            self._told_of_unpacking = True
            logger.warning(
                "%s lets packed examples see each other, so each runs in a padded row of its own.",
                self._config.model_type,
            )
        lengths = batch.documents.lengths
        tokens = nn.utils.rnn.pad_sequence(batch.tokens.flatten().split(lengths), batch_first=True)
        width = tokens.shape[1]
        places = torch.cat([row * width + torch.arange(n) for row, n in enumerate(lengths)])
        places = places.to(tokens.device)
        counted = places if batch.counted is None else places[batch.counted]
        return MicroBatch(tokens, batch.labels, counted, draws=batch.draws)

    def _probe(self, tokens: Tensor, **inputs: Tensor) -> Tensor:
        if self._config.is_encoder_decoder:
            inputs["decoder_input_ids"] = tokens
        return self.network(input_ids=tokens, **inputs, use_cache=False, return_dict=True).logits

    @torch.no_grad()
    def _has_plain_output(self, head: Any, device: torch.device) -> bool:
        """Some models scale, cap or bias the logits after the layer. Large values show that."""
        if type(head) is not Linear or head.bias is not None:
            return False
        marks = torch.tensor([[[-1000.0]]], device=device, dtype=head.weight.dtype)
        with head.register_forward_hook(lambda _, inputs, out: marks.expand_as(out).clone()):
            logits = self._probe(torch.ones(1, 2, dtype=torch.long, device=device))
        is_biased = any(name.endswith("logits_bias") for name, _ in self.network.named_buffers())
        return bool((logits == marks).all()) and not is_biased

    @torch.no_grad()
    def _plain_top_k(self, bare: Any, device: torch.device) -> int | None:
        """The experts that a token takes, if the model's balance loss is the usual formula."""
        tokens = torch.arange(3, 19, device=device)[None]
        output = self.network(
            input_ids=tokens, output_router_logits=True, use_cache=False, return_dict=True
        )
        config = self._config.get_text_config()
        top_k = getattr(config, "num_experts_per_tok", getattr(bare, "num_experts_per_tok", None))
        own, layers = getattr(output, "aux_loss", None), getattr(output, "router_logits", None)
        if not (top_k and layers and isinstance(own, Tensor)):
            return None
        if any(logits.shape[:-1].numel() != tokens.numel() for logits in layers):
            return None
        ours = balance_losses(layers, top_k, MicroBatch(tokens, tokens[0])) / tokens.numel()
        return top_k if torch.allclose(ours, own.float(), rtol=0.02) else None

    def _keeps_documents_apart(self, embedding: nn.Module, device: torch.device) -> bool:
        """Tried on the model itself: no gradient may flow from a document to the one before it."""
        embedded: list[Tensor] = []

        def capture(_: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            # Not the model's own rows, which are zero for tokens that it never trained.
            waves = torch.arange(output.numel(), device=output.device).sin().view_as(output)
            embedded.append(waves.to(output.dtype).requires_grad_())
            return embedded[-1].clone()

        tokens = torch.arange(3, 9, device=device)[None]
        with embedding.register_forward_hook(capture), torch.enable_grad():
            logits = self._probe(tokens, position_ids=tokens % 3)
            if not embedded:
                return False
            [flow] = torch.autograd.grad(logits[0, 3:].float().square().mean(), embedded[0])
        return bool(flow[0, 3:].any()) and not flow[0, :3].any()


def _with_input_gradient(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """ZeRO-3 frees a block when its input's gradient is done, and too early if there is none, as
    after a frozen embedding.
    """
    if not inputs or inputs[0].requires_grad or not torch.is_grad_enabled():
        return inputs
    return (inputs[0].detach().requires_grad_(), *inputs[1:])


def _cross_entropy(logits: Tensor, batch: MicroBatch) -> tuple[Tensor, Tensor]:
    logits, labels = logits.float(), batch.labels
    if batch.draws is not None:
        cumulative = logits.detach().softmax(dim=1).cumsum(dim=1)
        labels = torch.searchsorted(cumulative, batch.draws[:, None], right=True)[:, 0]
        labels = labels.clamp(max=logits.shape[1] - 1)
    losses = nn.functional.cross_entropy(logits, labels, reduction="none")
    return losses.sum(), losses.detach()
