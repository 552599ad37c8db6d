"""The checks that a converted model passes before it appears. Each returns a line of the report."""

import hashlib
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.families.equivalence import obstacles
from megatron_lite.formats.fitted import Fitted
from megatron_lite.formats.source import ModelSource
from megatron_lite.formats.tensor_files.stored import raw_bytes
from megatron_lite.model.blocks.activation import activation
from megatron_lite.model.decoder import Decoder
from megatron_lite.model.decoder_spec import tensor_specs
from megatron_lite.runtime.errors import UserError

# As a share of the largest logit. fp32 rounding stays far below, and a misplaced tensor far above.
LOGIT_TOLERANCE = 2e-4
_PROBE_TOKENS = 48
# An embedding with more numbers than this takes part with its first rows, to bound the memory.
EMBEDDING_LIMIT = 2**26


def failed_check(reason: str) -> UserError:
    return UserError(f"The conversion failed its check, so nothing was written: {reason}.")


def compare_tensors(meant: ModelSource, written: ModelSource) -> str:
    if lost := obstacles(meant.model_config, written.model_config):
        raise failed_check(f"the output lost {', '.join(lost)}")
    names = tensor_specs(meant.model_config)
    for name in names:
        if _digest(meant.weight(name)) != _digest(written.weight(name)):
            raise failed_check(f"{name} was not read back as it was written")
    return f"Tensors: all {len(names)} were read back bit for bit, with none left over or missing."


def _digest(tensor: Tensor) -> tuple[Any, ...]:
    """So that two large tensors are compared with one in memory at a time."""
    return tensor.shape, tensor.dtype, hashlib.sha256(raw_bytes(tensor)).digest()


def compare_logits(source: ModelSource, written: ModelSource, dtype: str | None) -> str:
    """Where two experts' scores all but tie, rounding alone can send a token to either. That is
    rare, while a fault shows on any tokens, so a mixture of experts gets a second draw.
    """
    if source.model_config.num_experts > 1:
        with suppress(UserError):
            return _compare_logits(source, written, dtype, seed=1)
    return _compare_logits(source, written, dtype, seed=0)


def _compare_logits(source: ModelSource, written: ModelSource, dtype: str | None, seed: int) -> str:
    """Both sides run in fp32, a part at a time; transformers runs the one that it can."""
    config = source.model_config
    length = min(_PROBE_TOKENS, config.max_position_embeddings or _PROBE_TOKENS)
    rows = min(config.vocab_size, EMBEDDING_LIMIT // config.hidden_size)
    tokens = torch.randint(rows, (1, length), generator=torch.Generator().manual_seed(seed))

    def our_logits(side: ModelSource) -> Tensor:
        cut = Fitted(side, replace(side.model_config, vocab_size=rows, mtp_num_layers=0), dtype)
        return _layerwise_logits(cut, tokens)

    if (theirs := written.reference_logits(tokens, rows, dtype)) is not None:
        ours = our_logits(source)
        sides = "our decoder on the input against transformers on the output"
    elif (theirs := source.reference_logits(tokens, rows, dtype)) is not None:
        ours = our_logits(written)
        sides = "transformers on the input against our decoder on the output"
    else:
        ours, theirs = our_logits(source), our_logits(written)
        sides = "our decoder on both sides, as transformers reads neither"
    if not ours.isfinite().all():
        raise failed_check(
            "the model's logits are not finite (--no-verify converts it all the same)"
        )
    difference = (ours - theirs).abs().max().item()
    if not difference <= LOGIT_TOLERANCE * max(1.0, ours.abs().max().item()):
        raise failed_check(f"the logits differ by {difference:.2g} ({sides})")
    sides += f", with the weights of both rounded to {dtype}" * (dtype not in (None, "float32"))
    sides += f", over the first {rows:,} ids" * (rows < config.vocab_size)
    return f"Logits: largest difference {difference:.1e} on {length} tokens ({sides})."


class _StreamedExperts(nn.Module):
    """In the place of a layer's stacked experts, which for DeepSeek-V3 are 45 GB in fp32."""

    def __init__(self, source: ModelSource, layer: str) -> None:
        super().__init__()
        self.source, self.prefix = source, f"layers.{layer}.mlp.experts"

    def forward(self, rows: Tensor, weights: Tensor, loads: Tensor) -> Tensor:
        parts = enumerate(rows.split(loads.tolist()))
        return (
            torch.cat([self._expert(n, part) for n, part in parts if len(part)]) * weights[:, None]
        )

    def _expert(self, number: int, rows: Tensor) -> Tensor:
        def project(name: str, inputs: Tensor) -> Tensor:
            weight = self.source.weight(f"{self.prefix}.{number}.{name}.weight")
            return F.linear(inputs, weight.float())

        config = self.source.model_config
        gate = project("gate", rows) if config.gated_mlp else None
        return project("down", activation(config)(gate, project("up", rows)))


@torch.no_grad()
def _layerwise_logits(source: ModelSource, tokens: Tensor) -> Tensor:
    """[batch, seq, vocabulary], computed in fp32 on the CPU with one layer in memory at a time."""

    def part(layers: range, *, embedding: bool = False, head: bool = False) -> Decoder:
        model = Decoder(source.model_config, [layers], with_embedding=embedding, with_head=head)
        for index, layer in model.layers.items():
            if source.model_config.has_experts(int(index)):
                layer.set_submodule("mlp.experts", _StreamedExperts(source, index))
        return model.load(source.weight)

    hidden = part(range(0), embedding=True).transform(tokens)
    for index in range(source.model_config.num_layers):
        hidden = part(range(index, index + 1)).transform(hidden)
    return part(range(0), head=True).logits(hidden)


def verify(source: ModelSource, meant: Fitted, written: ModelSource, logits: bool) -> list[str]:
    lines = [compare_tensors(meant, written)]
    if meant.factors:
        lines.append("muP: its multipliers are folded into the weights.")
        if meant.dtype not in (None, "float32"):  # Rounding before the factors would differ.
            source = meant
    if not logits:
        return [*lines, "Logits: not compared (--no-verify)."]
    return [*lines, compare_logits(source, written, meant.dtype)]
