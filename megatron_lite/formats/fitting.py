"""A model as another format holds it."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.formats.source import HubDetails, ModelSource
from megatron_lite.formats.tensor_files.stored import dtype_name
from megatron_lite.model.decoder_spec import tensor_specs
from megatron_lite.runtime.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from megatron_lite.tokenizer import Tokenizer


def cast(tensor: "Tensor", dtype: str | None, name: str) -> "Tensor":
    import torch

    if dtype in (None, dtype_name(tensor)):
        return tensor
    rounded = tensor.to(getattr(torch, str(dtype)))
    if any(bound.isinf() for bound in rounded.aminmax()):
        raise UserError(f"{name} has values too large for {dtype}. Choose another --dtype.")
    return rounded


@dataclass
class Fitted(ModelSource):
    """`source` in `dtype`, with zero biases, repeated heads or fewer ids to fit `model_config`."""

    source: ModelSource
    model_config: ModelConfig
    dtype: str | None

    def __post_init__(self) -> None:
        self.description = self.source.description
        self.progress, self.optimizer = self.source.progress, self.source.optimizer
        self._stored = tensor_specs(self.source.model_config)
        self._specs = tensor_specs(self.model_config)

    def weight(self, name: str) -> "Tensor":
        shape = self._specs[name].shape
        if name not in self._stored:
            return self.weight("head.norm.weight").new_zeros(shape)
        tensor = cast(self.source.weight(name)[: shape[0]], self.dtype, name)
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
