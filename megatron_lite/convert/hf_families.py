"""config.json of each Hugging Face family, to and from our ModelConfig. Needs no transformers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from megatron_lite.config.model import ModelConfig
from megatron_lite.config.options import build, flatten
from megatron_lite.convert.fitting import ROPE_OPTIONS, obstacles
from megatron_lite.convert.hf_names import GPT2, LLAMA, NameTable
from megatron_lite.runtime.errors import UserError


class NoNativeForm(UserError):
    """The model has an architecture or a setting that our decoder does not cover."""


@dataclass(frozen=True)
class Family:
    architecture: str
    names: NameTable
    keys: dict[str, tuple[str, Any]]  # their key: our option, and transformers' default
    always: dict[str, Any] = field(default_factory=dict)  # our options that the family fixes


def _llama_like(architecture: str, always: dict[str, Any], **keys: tuple[str, Any]) -> Family:
    shared = {
        "vocab_size": ("vocab_size", 32000),
        "hidden_size": ("hidden_size", 4096),
        "intermediate_size": ("ffn_hidden_size", 11008),
        "num_hidden_layers": ("num_layers", 32),
        "num_attention_heads": ("num_attention_heads", 32),
        "num_key_value_heads": ("num_key_value_heads", None),
        "head_dim": ("kv_channels", None),
        "max_position_embeddings": ("max_position_embeddings", 2048),
        "rms_norm_eps": ("layernorm_epsilon", 1e-6),
        "attention_dropout": ("attention_dropout", 0.0),
        "initializer_range": ("init_method_std", 0.02),
    }
    fixed = {
        "swiglu": True,
        "normalization": "rmsnorm",
        "disable_bias_linear": True,
        "use_rotary_position_embeddings": True,
        "hidden_dropout": 0.0,
    }
    return Family(architecture, LLAMA, shared | keys, fixed | always)


_QWEN = {
    "vocab_size": ("vocab_size", 151936),
    "intermediate_size": ("ffn_hidden_size", 22016),
    "num_key_value_heads": ("num_key_value_heads", 32),
    "max_position_embeddings": ("max_position_embeddings", 32768),
    "sliding_window": ("sliding_window", 4096),
}
_ATTENTION_BIAS = ("add_attention_output_bias", False)  # It gives query, key and value one too.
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
            "attn_pdrop": ("attention_dropout", 0.1),
            "initializer_range": ("init_method_std", 0.02),
        },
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
    "hidden_act": ("silu", "swish"),
    "activation_function": ("gelu", "gelu_python", "gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
}
_ROPE_KEYS = {
    "rope_scaling_factor": "factor",
    "rope_original_max_position_embeddings": "original_max_position_embeddings",
    "rope_low_freq_factor": "low_freq_factor",
    "rope_high_freq_factor": "high_freq_factor",
    "rope_beta_fast": "beta_fast",
    "rope_beta_slow": "beta_slow",
    "rope_attention_factor": "attention_factor",
}
# Keys that an export writes anew, beside the family's own.
_REWRITTEN = {
    *("architectures", "model_type", "transformers_version", "_name_or_path"),
    *("dtype", "torch_dtype", "tie_word_embeddings", "embd_pdrop", "n_ctx"),
    *("rope_theta", "rope_scaling", "rope_parameters", "original_max_position_embeddings"),
    *("hidden_act", "activation_function"),
    *("use_sliding_window", "max_window_layers", "layer_types"),
}


def read_config(stated: Mapping[str, Any], where: str) -> ModelConfig:
    kind = stated.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise NoNativeForm(
            f"{where} has an unknown architecture: its model_type is {kind!r}, and the families "
            f"that convert are {', '.join(FAMILIES)}."
        )
    family = FAMILIES[kind]
    values = {ours: stated.get(theirs, default) for theirs, (ours, default) in family.keys.items()}
    values |= family.always
    values["untie_embeddings_and_output_weights"] = not stated.get(
        "tie_word_embeddings", kind == "gpt2"
    )
    if values.get("add_attention_output_bias"):
        values["add_qkv_bias"] = True

    refused = {
        key: stated[key]
        for key, neutral in _NEUTRAL.items()
        if stated.get(key) not in (None, *neutral)
    }
    if stated.get("architectures") not in (None, [family.architecture], [_base_class(family)]):
        refused["architectures"] = stated["architectures"]
    if any(key != "AutoTokenizer" for key in stated.get("auto_map") or ()):
        refused["auto_map"] = stated["auto_map"]
    try:
        if kind == "gpt2":
            values["openai_gelu"] = stated.get("activation_function") not in ("gelu", "gelu_python")
            if stated.get("embd_pdrop", 0.1) != values["hidden_dropout"]:
                refused["embd_pdrop (unlike resid_pdrop)"] = stated.get("embd_pdrop", 0.1)
        else:
            values |= _read_rope(stated, values["max_position_embeddings"], refused)
            values |= _read_windows(stated, kind, values, refused)
        config = build(ModelConfig, {k: v for k, v in values.items() if v is not None})
    except (UserError, TypeError, AttributeError) as error:
        raise UserError(f"config.json of {where} has a value of the wrong kind: {error}") from None
    if refused:
        settings = ", ".join(f"{key} = {value!r}" for key, value in refused.items())
        raise NoNativeForm(f"{where} has settings that our decoder cannot represent: {settings}.")
    if not (config.num_layers and config.num_attention_heads and config.vocab_size):
        raise UserError(f"config.json of {where} gives no layers, no heads or no vocabulary.")
    return config


def _base_class(family: Family) -> str:
    return family.architecture.replace("ForCausalLM", "Model").replace("LMHead", "")


def _read_rope(stated: Mapping[str, Any], length: int, refused: dict[str, Any]) -> dict[str, Any]:
    """Takes transformers 4's form and 5's, with 5's precedence."""
    rope = dict(stated.get("rope_scaling") or stated.get("rope_parameters") or {})
    old_kind = rope.pop("type", "default")
    kind = rope.pop("rope_type", old_kind)
    theta = rope.pop("rope_theta", stated.get("rope_theta", 10000))
    share = rope.pop("partial_rotary_factor", stated.get("partial_rotary_factor"))
    if share not in (None, 1):
        refused["partial_rotary_factor"] = share
    if kind not in ("default", "linear", "llama3", "yarn"):
        refused["rope_type"] = kind
        return {}
    kind = "none" if kind == "default" else kind

    original = rope.pop("original_max_position_embeddings", length)
    original = stated.get("original_max_position_embeddings", original)
    values = {ours: rope.pop(_ROPE_KEYS[ours], None) for ours in ROPE_OPTIONS[kind]}
    if "rope_original_max_position_embeddings" in values:
        values["rope_original_max_position_embeddings"] = original
    if kind == "yarn":
        factor = values["rope_scaling_factor"] = values["rope_scaling_factor"] or length / original
        over, under = rope.pop("mscale", None), rope.pop("mscale_all_dim", None)
        if over and under and values["rope_attention_factor"] is None:
            step = 0.1 * math.log(factor)
            values["rope_attention_factor"] = (step * over + 1) / (step * under + 1)
        rope.pop("finetuned", None)  # a note that early YaRN models carry
        if rope.get("truncate") is True:
            del rope["truncate"]
    elif None in values.values():
        refused["rope_scaling (incomplete)"] = kind
    refused |= {f"rope_scaling.{key}": value for key, value in rope.items() if value is not None}
    return values | {"rope_scaling_type": kind, "rotary_position_embeddings_theta": theta}


def _read_windows(
    stated: Mapping[str, Any], kind: str, values: dict[str, Any], refused: dict[str, Any]
) -> dict[str, Any]:
    kinds, layers = stated.get("layer_types"), range(values["num_layers"])
    if not kind.startswith("qwen"):
        unread = ("layer_types", "sliding_window") if kind == "llama" else ("layer_types",)
        refused |= {key: stated[key] for key in unread if stated.get(key)}
        return {}
    window = values["sliding_window"] if stated.get("use_sliding_window") else None
    if kinds is None:
        full = [i for i in layers if not window or i < stated.get("max_window_layers", 28)]
    else:
        full = [i for i, name in enumerate(kinds) if name == "full_attention"]
        known = {"full_attention", "sliding_attention"} if window else {"full_attention"}
        if len(kinds) != len(layers) or set(kinds) - known:
            refused["layer_types"] = kinds
    if len(full) == len(layers):
        return {"sliding_window": None}
    return {"sliding_window": window, "full_attention_layers": full}


def other_keys(stated: Mapping[str, Any]) -> dict[str, Any]:
    """What config.json says that is no part of the architecture, such as the token ids."""
    ours = _REWRITTEN | set(FAMILIES[stated["model_type"]].keys)
    return {key: value for key, value in stated.items() if key not in ours}


def write_config(config: ModelConfig, preferred: str | None = None) -> dict[str, Any]:
    """config.json in the first family that holds the model exactly."""
    misfits = []
    for kind in sorted(FAMILIES, key=lambda kind: kind != preferred):
        stated = _write_as(kind, config)
        lost = obstacles(config, read_config(stated, kind))
        if kind == "llama" and config.hidden_size % config.num_attention_heads:
            lost.append("a --hidden-size that is no multiple of --num-attention-heads")
        if not lost:
            return stated
        misfits.append((len(lost), f"{kind} cannot hold {', '.join(lost)}"))
    reasons = "".join(f"\n  {text}" for _, text in sorted(misfits))
    raise UserError(f"No Hugging Face family holds this model exactly:{reasons}")


def _write_as(kind: str, config: ModelConfig) -> dict[str, Any]:
    family = FAMILIES[kind]
    values = flatten(config) | {
        "ffn_hidden_size": config.ffn_size,
        "num_key_value_heads": config.kv_heads,
        "kv_channels": config.head_size,
        "add_attention_output_bias": config.qkv_bias or config.attention_output_bias,
        "add_mlp_bias": config.mlp_bias,
    }
    stated = {"architectures": [family.architecture], "model_type": kind}
    stated |= {theirs: values[ours] for theirs, (ours, _) in family.keys.items()}
    written: dict[str, Any] = stated | {"tie_word_embeddings": config.tied}
    if kind == "gpt2":
        activation = "gelu_new" if config.openai_gelu else "gelu"
        return written | {"activation_function": activation, "embd_pdrop": config.hidden_dropout}

    # transformers 5 reads this older form, while 4 would pass over the newer without a word.
    scaling = {
        _ROPE_KEYS[ours]: values[ours]
        for ours in ROPE_OPTIONS[config.rope_scaling_type]
        if values[ours] is not None
    }
    written |= {
        "hidden_act": "silu",
        "rope_theta": config.rotary_position_embeddings_theta,
        "rope_scaling": {"rope_type": config.rope_scaling_type} | scaling if scaling else None,
    }
    if kind.startswith("qwen"):
        sliding = [config.window_of(layer) is not None for layer in range(config.num_layers)]
        written |= {
            "use_sliding_window": any(sliding),
            "max_window_layers": [*sliding, True].index(True),
            "layer_types": ["sliding_attention" if yes else "full_attention" for yes in sliding],
        }
    return written
