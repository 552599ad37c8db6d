"""Megatron's tensors: their names, and how they are fused and cut among tensor ranks."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.families.names import fused_tensors, layer_of, locate
from megatron_lite.model.decoder_spec import VOCABULARY_TENSORS
from megatron_lite.parallel.axes import TENSOR

if TYPE_CHECKING:
    from torch import Tensor

# The legacy model's names without their containers; `plain_name` brings every layout to these.
_MODULES = {
    "embedding.words": "word_embeddings",
    "embedding.positions": "position_embeddings",
    "layers.{}.attention_norm": "layers.{}.input_layernorm",
    "layers.{}.attention.query": "layers.{}.self_attention.query_key_value",
    "layers.{}.attention.key": "layers.{}.self_attention.query_key_value",
    "layers.{}.attention.value": "layers.{}.self_attention.query_key_value",
    "layers.{}.attention.output": "layers.{}.self_attention.dense",
    "layers.{}.attention.query_norm": "layers.{}.self_attention.q_layernorm",
    "layers.{}.attention.key_norm": "layers.{}.self_attention.k_layernorm",
    "layers.{}.mlp_norm": "layers.{}.post_attention_layernorm",
    "layers.{}.mlp.gate": "layers.{}.mlp.dense_h_to_4h",
    "layers.{}.mlp.up": "layers.{}.mlp.dense_h_to_4h",
    "layers.{}.mlp.down": "layers.{}.mlp.dense_4h_to_h",
    "head.norm": "final_layernorm",
    "head.output": "output_layer",
    "layers.{}.mlp.router": "layers.{}.mlp.router",
    "layers.{}.mlp.experts.{}.gate": "layers.{}.mlp.experts.{}.dense_h_to_4h",
    "layers.{}.mlp.experts.{}.up": "layers.{}.mlp.experts.{}.dense_h_to_4h",
    "layers.{}.mlp.experts.{}.down": "layers.{}.mlp.experts.{}.dense_4h_to_h",
    "layers.{}.mlp.shared.gate": "layers.{}.mlp.shared_experts.dense_h_to_4h",
    "layers.{}.mlp.shared.up": "layers.{}.mlp.shared_experts.dense_h_to_4h",
    "layers.{}.mlp.shared.down": "layers.{}.mlp.shared_experts.dense_4h_to_h",
    "layers.{}.mlp.shared_gate.weight": "layers.{}.mlp.shared_experts.gate_weight",
    "layers.{}.embedding_norm": "layers.{}.enorm",
    "layers.{}.hidden_norm": "layers.{}.hnorm",
    "layers.{}.projection": "layers.{}.eh_proj",
    "layers.{}.final_norm": "layers.{}.final_layernorm",
}
_LATENT = _MODULES | {
    "layers.{}.attention.query": "layers.{}.self_attention.linear_q_proj",
    "layers.{}.attention.query_down": "layers.{}.self_attention.linear_q_down_proj",
    "layers.{}.attention.query_up": "layers.{}.self_attention.linear_q_up_proj",
    "layers.{}.attention.key_value_down": "layers.{}.self_attention.linear_kv_down_proj",
    "layers.{}.attention.key_value_norm": "layers.{}.self_attention.kv_layernorm",
    "layers.{}.attention.key_value_up": "layers.{}.self_attention.linear_kv_up_proj",
}
_RENAMES = {
    r"^((module|language_model|embedding|encoder|transformer|decoder)\.)+": "",
    r"\.attention\.": ".self_attention.",
    r"self_attention\.linear_qkv\.layer_norm_|input_norm\.": "input_layernorm.",
    r"mlp\.linear_fc1\.layer_norm_|(pre_mlp_layer|post_attention_)norm\.": (
        "post_attention_layernorm."
    ),
    r"linear_(q|kv)_up_proj\.layer_norm_": r"\1_layernorm.",
    r"\.(transformer|mtp_model)_layer\.": ".",
    r"experts\.local_experts\.": "experts.",
    r"experts\.(linear_fc[12]\.weight)(\d+)$": r"experts.\2.\1",
    r"^final_norm\.": "final_layernorm.",
    r"^(lm_head|word_embeddings_for_head)\.": "output_layer.",
    "linear_qkv": "query_key_value",
    "linear_proj": "dense",
    "linear_fc1": "dense_h_to_4h",
    "linear_fc2": "dense_4h_to_h",
}


def plain_name(name: str) -> str:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


@dataclass(frozen=True)
class MegatronTensor:
    rows: dict[str, int]  # the tensors of ours that it fuses, and the rows of each
    shape: tuple[int, ...]  # unsharded, with the vocabulary's padding
    split_axis: int | None
    # Rows come in groups, each with its share of every fused tensor. Query, key and value have a
    # group for each key/value head. Gate and up have one for each tensor rank (None).
    groups: int | None

    def rank_shape(self, ranks: int) -> tuple[int, ...]:
        return tuple(n // ranks if i == self.split_axis else n for i, n in enumerate(self.shape))

    def extract(self, name: str, pieces: "list[Tensor]") -> "Tensor":
        """One tensor of ours, from the pieces that the tensor ranks hold."""
        import torch

        if self.split_axis is None:
            return pieces[0]
        if len(self.rows) == 1:
            joined = pieces[0] if len(pieces) == 1 else torch.cat(pieces, self.split_axis)
            return joined[: self.rows[name]]
        groups = self.groups or len(pieces)
        if groups % len(pieces):  # NVIDIA can have more tensor ranks than key/value heads.
            pieces = [torch.cat(pieces)]
        sizes, which = [n // groups for n in self.rows.values()], list(self.rows).index(name)
        shares = [piece.unflatten(0, (-1, sum(sizes))).split(sizes, 1)[which] for piece in pieces]
        return torch.cat(shares).flatten(0, 1)

    def cut(self, ours: "list[Tensor]", ranks: int) -> "list[Tensor]":
        """The inverse: each tensor rank's piece, from our tensors in the order of `rows`."""
        import torch

        joined = ours[0]
        if self.split_axis is None:
            return [joined] * ranks
        if len(ours) > 1:
            groups = self.groups or ranks
            joined = torch.cat([part.unflatten(0, (groups, -1)) for part in ours], 1).flatten(0, 1)
        elif padding := self.shape[0] - len(joined):
            joined = torch.cat([joined, joined.new_zeros(padding, self.shape[1])])
        return list(joined.chunk(ranks, self.split_axis))


def _locate(name: str, config: ModelConfig) -> tuple[str, int]:
    theirs, order = locate(_LATENT if config.multi_latent_attention else _MODULES, name)
    if (further := layer_of(name) - config.num_layers) >= 0:
        theirs = f"mtp.layers.{further}.{theirs.split('.', 2)[2]}"
    return theirs, order


def megatron_tensors(config: ModelConfig, padded_vocab_size: int) -> dict[str, MegatronTensor]:
    tensors = {}
    for name, (rows, spec) in fused_tensors(_locate, config).items():
        height = padded_vocab_size if min(rows) in VOCABULARY_TENSORS else spec.shape[0]
        groups = config.kv_heads if "query_key_value" in name else None
        tensors[name] = MegatronTensor(
            rows, (height, *spec.shape[1:]), spec.split.get(TENSOR), groups
        )
    return tensors
