"""Whether another format can hold a model exactly, and the model as that format holds it.

An exporter writes its format's settings, reads them back, and asks here what got lost. So a
setting that a writer forgets is refused, and cannot be dropped.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from megatron_lite.config.options import flag, flatten
from megatron_lite.config.sections.model import OWN_ROPE_OPTIONS, ModelConfig
from megatron_lite.formats.source import ModelSource
from megatron_lite.formats.tensor_files.stored import dtype_name
from megatron_lite.model.decoder_spec import tensor_specs
from megatron_lite.runtime.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from megatron_lite.tokenizer import Tokenizer

ROPE_OPTIONS: dict[str, tuple[str, ...]] = {
    "none": (),
    "linear": ("rope_scaling_factor",),
} | {
    kind: ("rope_scaling_factor", "rope_original_max_position_embeddings", *own)
    for kind, own in OWN_ROPE_OPTIONS.items()
}


def behaviour(config: ModelConfig) -> dict[str, Any]:
    """By option, all that decides the logits, apart from the biases and the key/value heads."""
    names = [
        *("num_layers", "hidden_size", "num_attention_heads", "vocab_size", "swiglu"),
        *("normalization", "layernorm_epsilon", "qk_layernorm", "max_position_embeddings"),
        *("untie_embeddings_and_output_weights", "use_rotary_position_embeddings"),
    ]
    if not config.swiglu:
        names.append("openai_gelu")
    if config.use_rotary_position_embeddings:
        names += ["rotary_position_embeddings_theta", "rotary_percent", "rope_scaling_type"]
        names += ROPE_OPTIONS[config.rope_scaling_type]
    values = flatten(config)
    values["rope_original_max_position_embeddings"] = (
        config.rope_original_max_position_embeddings or config.max_position_embeddings
    )
    windowed = [layer for layer in range(config.num_layers) if config.window_of(layer)]
    full = [layer for layer in range(config.num_layers) if layer not in windowed]
    return {name: values[name] for name in names} | {
        "kv_channels": config.head_size,
        "ffn_hidden_size": config.ffn_size,
        "sliding_window": config.sliding_window if windowed else None,
        "full_attention_layers": full if windowed and full else None,
    }


def obstacles(wanted: ModelConfig, held: ModelConfig) -> list[str]:
    """The settings of `wanted` that `held` cannot reproduce, even with zeros for extra biases."""
    ours, theirs = behaviour(wanted), behaviour(held)
    found = [
        _setting(name, value) for name, value in ours.items() if theirs.get(name, value) != value
    ]
    if held.kv_heads % wanted.kv_heads:
        found.append(_setting("num_key_value_heads", wanted.kv_heads))
    for name in ("qkv_bias", "attention_output_bias", "mlp_bias"):
        if getattr(wanted, name) and not getattr(held, name):
            biased = wanted.disable_bias_linear
            found.append(flag(f"add_{name}") if biased else "no --disable-bias-linear")
    return list(dict.fromkeys(found))


def _setting(name: str, value: Any) -> str:
    if isinstance(value, bool) or value is None:
        return flag(name) if value else f"no {flag(name)}"
    return f"{flag(name)} {' '.join(map(str, value)) if isinstance(value, list) else value}"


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

    def hub_details(self) -> dict[str, Any]:
        return self.source.hub_details() | ({"dtype": self.dtype} if self.dtype else {})
