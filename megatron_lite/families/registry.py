"""config.json of each Hugging Face family, to and from our ModelConfig. Needs no transformers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from megatron_lite.config.options import build, flatten, options_of
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.families.attention import (
    ATTENTION_KEYS,
    read_rope,
    read_windows,
    write_attention,
)
from megatron_lite.families.names import GPT2, LLAMA, STARCODER2, NameTable
from megatron_lite.formats.fitting import obstacles
from megatron_lite.runtime.errors import UserError


class NoNativeForm(UserError):
    """The model has an architecture or a setting that our decoder does not cover."""


@dataclass(frozen=True)
class Family:
    architecture: str
    names: NameTable
    # Their key: the options of ours that it sets, between spaces, and transformers' default.
    keys: dict[str, tuple[str, Any]]
    always: dict[str, Any]  # the options that the family fixes


def _rotary(architecture: str, names: NameTable, always: dict[str, Any], **keys: Any) -> Family:
    shared = {
        "vocab_size": ("vocab_size", 32000),
        "hidden_size": ("hidden_size", 4096),
        "intermediate_size": ("ffn_hidden_size", 11008),
        "num_hidden_layers": ("num_layers", 32),
        "num_attention_heads": ("num_attention_heads", 32),
        "num_key_value_heads": ("num_key_value_heads", None),
        "max_position_embeddings": ("max_position_embeddings", 2048),
        "hidden_act": ("activation", "silu"),
        "tie_word_embeddings": ("tied", False),
        "attention_dropout": ("attention_dropout", 0.0),
        "initializer_range": ("init_method_std", 0.02),
    }
    fixed = {"use_rotary_position_embeddings": True, "disable_bias_linear": True}
    return Family(architecture, names, shared | keys, fixed | {"hidden_dropout": 0.0} | always)


def _llama_like(architecture: str, always: dict[str, Any], **keys: Any) -> Family:
    shared = {"head_dim": ("kv_channels", None), "rms_norm_eps": ("layernorm_epsilon", 1e-6)}
    fixed = {"swiglu": True, "normalization": "rmsnorm"}
    return _rotary(architecture, LLAMA, fixed | always, **shared | keys)


_QWEN = {
    "vocab_size": ("vocab_size", 151936),
    "intermediate_size": ("ffn_hidden_size", 22016),
    "num_key_value_heads": ("num_key_value_heads", 32),
    "max_position_embeddings": ("max_position_embeddings", 32768),
    "sliding_window": ("sliding_window", 4096),
}
_ATTENTION_BIAS = ("add_qkv_bias add_attention_output_bias", False)
# An export takes the first that fits. The last two hold Megatron's models with RoPE and LayerNorm.
FAMILIES = {
    "llama": _llama_like(
        "LlamaForCausalLM", {}, attention_bias=_ATTENTION_BIAS, mlp_bias=("add_mlp_bias", False)
    ),
    "mistral": _llama_like(
        "MistralForCausalLM",
        {},
        intermediate_size=("ffn_hidden_size", 14336),
        num_key_value_heads=("num_key_value_heads", 8),
        max_position_embeddings=("max_position_embeddings", 131072),
        sliding_window=("sliding_window", 4096),
    ),
    "qwen2": _llama_like("Qwen2ForCausalLM", {"add_qkv_bias": True}, **_QWEN),
    "qwen3": _llama_like(
        "Qwen3ForCausalLM",
        {"qk_layernorm": True},
        **_QWEN,
        head_dim=("kv_channels", 128),
        attention_bias=_ATTENTION_BIAS,
    ),
    "gpt2": Family(
        "GPT2LMHeadModel",
        GPT2,
        {
            "vocab_size": ("vocab_size", 50257),
            "n_embd": ("hidden_size", 768),
            "n_inner": ("ffn_hidden_size", None),
            "n_layer": ("num_layers", 12),
            "n_head": ("num_attention_heads", 12),
            "n_positions": ("max_position_embeddings", 1024),
            "layer_norm_epsilon": ("layernorm_epsilon", 1e-5),
            "resid_pdrop": ("hidden_dropout", 0.1),
            "embd_pdrop": ("hidden_dropout", 0.1),
            "attn_pdrop": ("attention_dropout", 0.1),
            "initializer_range": ("init_method_std", 0.02),
            "activation_function": ("activation", "gelu_new"),
            "tie_word_embeddings": ("tied", True),
        },
        {},
    ),
    "starcoder2": _rotary(
        "Starcoder2ForCausalLM",
        STARCODER2,
        {},
        vocab_size=("vocab_size", 49152),
        hidden_size=("hidden_size", 3072),
        intermediate_size=("ffn_hidden_size", 12288),
        num_hidden_layers=("num_layers", 30),
        num_attention_heads=("num_attention_heads", 24),
        num_key_value_heads=("num_key_value_heads", 2),
        head_dim=("kv_channels", None),
        max_position_embeddings=("max_position_embeddings", 4096),
        hidden_act=("activation", "gelu_pytorch_tanh"),
        tie_word_embeddings=("tied", True),
        initializer_range=("init_method_std", 0.018042),
        norm_epsilon=("layernorm_epsilon", 1e-5),
        sliding_window=("sliding_window", None),
        use_bias=("add_qkv_bias add_attention_output_bias add_mlp_bias", True),
        residual_dropout=("hidden_dropout", 0.0),
        embedding_dropout=("hidden_dropout", 0.0),
    ),
    "stablelm": _rotary(
        "StableLmForCausalLM",
        LLAMA,
        {"swiglu": True},
        vocab_size=("vocab_size", 50304),
        hidden_size=("hidden_size", 2560),
        intermediate_size=("ffn_hidden_size", 6912),
        num_key_value_heads=("num_key_value_heads", 32),
        max_position_embeddings=("max_position_embeddings", 4096),
        layer_norm_eps=("layernorm_epsilon", 1e-5),
        use_qkv_bias=("add_qkv_bias", False),
    ),
}

# Keys that change the model, and the values with which they do not.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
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
# Keys that an export writes anew, beside the family's own.
_REWRITTEN = {
    *("architectures", "model_type", "transformers_version", "_name_or_path"),
    *("dtype", "torch_dtype", "n_ctx", *ATTENTION_KEYS),
}


def read_config(stated: Mapping[str, Any], where: str) -> ModelConfig:
    kind = stated.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise NoNativeForm(
            f"{where} has an unknown architecture: its model_type is {kind!r}, and the families "
            f"that convert are {', '.join(FAMILIES)}."
        )
    family = FAMILIES[kind]
    refused = {
        key: stated[key]
        for key, neutral in _NEUTRAL.items()
        if stated.get(key) not in (None, *neutral)
    }
    without_head = family.architecture.replace("ForCausalLM", "Model").replace("LMHead", "")
    if stated.get("architectures") not in (None, [family.architecture], [without_head]):
        refused["architectures"] = stated["architectures"]
    try:
        if any(key != "AutoTokenizer" for key in stated.get("auto_map") or ()):
            refused["auto_map"] = stated["auto_map"]
        values = family.always | _read_keys(stated, family, refused)
        if "use_rotary_position_embeddings" in values:
            values |= read_rope(stated, values["max_position_embeddings"], refused)
            values |= read_windows(stated, kind, values, refused)
        config = build(ModelConfig, {k: v for k, v in values.items() if v is not None})
    except (UserError, TypeError, ValueError, ArithmeticError) as error:
        raise UserError(f"config.json of {where} has a value of the wrong kind: {error}") from None
    if refused:
        settings = ", ".join(f"{key} = {value!r}" for key, value in refused.items())
        raise NoNativeForm(f"{where} has settings that our decoder cannot represent: {settings}.")
    sizes = (config.num_layers, config.num_attention_heads, config.vocab_size)
    if not all(sizes) or not config.max_position_embeddings:
        raise UserError(f"config.json of {where} gives no layers, heads, vocabulary or length.")
    return config


def _read_keys(
    stated: Mapping[str, Any], family: Family, refused: dict[str, Any]
) -> dict[str, Any]:
    activations = ("silu", "swish") if "swiglu" in family.always else _EXACT_GELU + _TANH_GELU
    values: dict[str, Any] = {}
    for key, (options, default) in family.keys.items():
        value = _typed(key, stated.get(key, default), options.split()[0])
        for name in options.split():
            # Two dropouts that are one option of ours have to agree.
            if values.setdefault(name, value) != value:
                refused[f"{key} (unlike the residual dropout)"] = value
        if options == "activation" and value not in activations:
            refused[key] = value
    values["openai_gelu"] = values.pop("activation") in _TANH_GELU
    values["untie_embeddings_and_output_weights"] = not values.pop("tied")
    return values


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


def other_keys(stated: Mapping[str, Any]) -> dict[str, Any]:
    """What config.json says that is no part of the architecture, such as the token ids."""
    ours = _REWRITTEN | set(FAMILIES[stated["model_type"]].keys)
    return {key: value for key, value in stated.items() if key not in ours}


def write_config(
    config: ModelConfig, preferred: str | None = None, activation: str | None = None
) -> dict[str, Any]:
    """config.json in the first family that holds the model exactly.

    `activation` is the base model's name for it: tanh GELU has several, which round differently.
    """
    misfits = []
    for kind in sorted(FAMILIES, key=lambda kind: kind != preferred):
        stated = _write_as(kind, config, activation)
        lost = obstacles(config, read_config(stated, kind))
        if kind == "llama" and config.hidden_size % config.num_attention_heads:
            lost.append("a --hidden-size that is no multiple of --num-attention-heads")
        if not lost:
            return stated
        misfits.append((len(lost), f"{kind} cannot hold {', '.join(lost)}"))
    reasons = "".join(f"\n  {text}" for _, text in sorted(misfits))
    raise UserError(f"No Hugging Face family holds this model exactly:{reasons}")


def _write_as(kind: str, config: ModelConfig, activation: str | None) -> dict[str, Any]:
    family = FAMILIES[kind]
    gelus = _TANH_GELU if config.openai_gelu else _EXACT_GELU
    gelu = activation if activation in gelus else gelus[0]
    values: dict[str, Any] = flatten(config) | {
        "ffn_hidden_size": config.ffn_size,
        "num_key_value_heads": config.kv_heads,
        "kv_channels": config.head_size,
        "add_qkv_bias": config.qkv_bias,
        "add_attention_output_bias": config.attention_output_bias,
        "add_mlp_bias": config.mlp_bias,
        "activation": "silu" if "swiglu" in family.always else gelu,
        "tied": config.tied,
    }
    written = {"architectures": [family.architecture], "model_type": kind} | {
        key: max(values[name] for name in options.split())
        for key, (options, _) in family.keys.items()
    }
    rotary = "use_rotary_position_embeddings" in family.always
    return written | write_attention(kind, config) if rotary else written
