"""A stored model as another format holds it."""

import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.families.mup_folding import fold_mup
from megatron_lite.formats.source import HubDetails, ModelSource
from megatron_lite.formats.tensor_files.stored import dtype_name
from megatron_lite.model.decoder_spec import OUTPUT_MATRIX, WORD_EMBEDDING, tensor_specs
from megatron_lite.runtime.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from megatron_lite.tokenizer import Tokenizer

# Ours and Hugging Face's name. Rounded to 16 bits, the bias would send tokens to other experts.
_ROUTER_BIASES = (".expert_bias", ".e_score_correction_bias")


def cast(tensor: "Tensor", dtype: str | None, name: str) -> "Tensor":
    import torch

    if dtype in (None, dtype_name(tensor)) or name.endswith(_ROUTER_BIASES):
        return tensor
    rounded = tensor.to(getattr(torch, str(dtype)))
    if any(bound.isinf() for bound in rounded.aminmax()):
        raise UserError(f"{name} has values too large for {dtype}. Choose another --dtype.")
    return rounded


@dataclass
class Fitted(ModelSource):
    """`source` in `dtype`, made to fit `model_config`.

    That may take zero biases, repeated heads, fewer ids, or muP's multipliers in the weights.
    """

    source: ModelSource
    model_config: ModelConfig
    dtype: str | None

    def __post_init__(self) -> None:
        self.description = self.source.description
        self.progress, self.optimizer = self.source.progress, self.source.optimizer
        self._stored = tensor_specs(self.source.model_config)
        self._specs = tensor_specs(self.model_config)
        self.factors = {} if self.model_config.use_mup else fold_mup(self.source.model_config)[1]

    def weight(self, name: str) -> "Tensor":
        shape = self._specs[name].shape
        stored = WORD_EMBEDDING if name == OUTPUT_MATRIX and name not in self._stored else name
        if stored not in self._stored:
            return self.weight("head.norm.weight").new_zeros(shape)
        tensor = self.source.weight(stored)[: shape[0]]
        if self.factors:  # In fp32, so that nothing is rounded unless `dtype` asks for it.
            tensor = tensor.float() * self.factors.get(name, 1)
        tensor = cast(tensor, self.dtype, name)
        if self.source.model_config.rotary_interleaved and not self.model_config.rotary_interleaved:
            tensor = _with_rotary_halves(name, tensor, self.source.model_config)
        if len(tensor) == shape[0]:
            return tensor
        heads = tensor.unflatten(0, (self.source.model_config.kv_heads, -1))
        return heads.repeat_interleave(shape[0] // len(tensor), 0).flatten(0, 1)

    def optimizer_tensor(self, name: str, key: str) -> "Tensor":
        return self.source.optimizer_tensor(name, key)

    def tokenizer(self) -> "Tokenizer | None":
        return self.source.tokenizer()

    def hub_details(self) -> HubDetails:
        details = self.source.hub_details()
        return replace(details, dtype=self.dtype or details.dtype)


def _with_rotary_halves(name: str, tensor: "Tensor", config: ModelConfig) -> "Tensor":
    """Interleaved RoPE is the usual one, once each head's even channels precede its odd ones."""
    found = re.match(r"layers\.(\d+)\.attention\.(query|key)(_norm)?\.", name)
    if not found or config.has_linear_attention(min(int(found[1]), config.num_layers - 1)):
        return tensor
    turned, size = config.rotary_size, config.head_size
    order = [*range(0, turned, 2), *range(1, turned, 2), *range(turned, size)]
    return tensor.unflatten(0, (-1, size))[:, order].flatten(0, 1)
