"""What a Hugging Face family states about itself, and its config.json in both directions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from megatron_lite.config.options import flatten, options_of
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.families.names import NameTable
from megatron_lite.runtime.errors import UserError

# Keys that change the model, and the values with which they do not.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "quantization_config": (),
    "per_layer_config": ({},),
    "dual_chunk_attention_config": (),
    "attention_chunk_size": (),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "add_cross_attention": (False,),
    "rope_interleaved": (False,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "use_parallel_residual": (False,),
    "qk_layernorm": (False,),
    "hidden_dropout": (0,),
}
_EXACT_GELU = ("gelu", "gelu_python")
_TANH_GELU = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")


@dataclass(frozen=True)
class Family:
    """For what its tables cannot say, a family's file extends the methods in a subclass."""

    architecture: str
    names: NameTable
    # Their key: the options of ours that it sets, between spaces, and transformers' default.
    keys: dict[str, tuple[str, Any]]
    fixed: dict[str, Any]  # the options that have one value in all of its models
    export_order: int = 100  # An export takes the first family that holds the model.
    neutral: dict[str, tuple[Any, ...]] = field(default_factory=NEUTRAL.copy)
    forces_tokenizer_class: bool = False  # AutoTokenizer then ignores parts of tokenizer.json.
    aliases: dict[str, str] = field(default_factory=dict)  # other names for some of `keys`
    derived: tuple[str, ...] = ()  # keys that transformers saves, and works out again
    own_code: tuple[str, ...] = ()  # beginnings of the auto_map entries that change nothing

    def suits(self, config: ModelConfig) -> bool:
        """Whether an export tries the family at all."""
        return config.num_experts == 1

    def read(self, stated: Mapping[str, Any], refused: dict[str, Any]) -> dict[str, Any]:
        """Our options, from config.json. Adds the keys that it cannot take to `refused`."""
        activations = ("silu", "swish") if "swiglu" in self.fixed else _EXACT_GELU + _TANH_GELU
        values: dict[str, Any] = {}
        for key, (options, default) in self.keys.items():
            value = _typed(key, stated.get(key, default), options.split()[0])
            for name in options.split():
                # Two dropouts that are one option of ours have to agree.
                if values.setdefault(name, value) != value:
                    refused[f"{key} (unlike the residual dropout)"] = value
            if options == "activation" and value not in activations:
                refused[key] = value
        values["openai_gelu"] = values.pop("activation") in _TANH_GELU
        values["untie_embeddings_and_output_weights"] = not values.pop("tied")
        return self.fixed | values

    def write(self, config: ModelConfig, activation: str | None) -> dict[str, Any]:
        """The family's keys of config.json, as near to `config` as they reach."""
        gelus = _TANH_GELU if config.openai_gelu else _EXACT_GELU
        gelu = activation if activation in gelus else gelus[0]
        values: dict[str, Any] = flatten(config) | {
            "ffn_hidden_size": config.ffn_size,
            "num_key_value_heads": config.kv_heads,
            "kv_channels": config.head_size,
            "add_qkv_bias": config.qkv_bias,
            "add_attention_output_bias": config.attention_output_bias,
            "add_mlp_bias": config.mlp_bias,
            "activation": "silu" if "swiglu" in self.fixed else gelu,
            "tied": config.tied,
            "moe_ffn_hidden_size": config.expert_ffn_size,
            "renormalized": not config.moe_router_pre_softmax,
        }
        return {
            key: max(values[name] for name in options.split())
            for key, (options, _) in self.keys.items()
        }

    def rejects(self, config: ModelConfig) -> list[str]:
        """The settings that the keys can state, but for which transformers builds no model."""
        return []

    @property
    def mtp_key(self) -> str | None:
        return next((key for key, (ours, _) in self.keys.items() if ours == "mtp_num_layers"), None)

    def activation(self, stated: Mapping[str, Any]) -> str | None:
        return next(stated.get(key) for key, (ours, _) in self.keys.items() if ours == "activation")


def _typed(key: str, value: Any, name: str) -> Any:
    """A null must not fall through to our own default, which is Megatron's."""
    option = options_of(ModelConfig).get(name)
    if option is None:
        return value
    if value is None and (option.kind is bool or name.endswith("dropout")):
        return option.kind()
    try:
        return option.convert(value)
    except UserError:
        raise UserError(f"{key} = {value!r}.") from None
