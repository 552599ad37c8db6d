"""Models that hold a vision tower beside the language model of one of our families."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

VISION_TENSOR = re.compile(r"(model\.)?(visual|vision_tower|multi_modal_projector)\.")
# What the outer config.json says for the language model too.
_SHARED_KEYS = (
    *("dtype", "torch_dtype", "quantization_config", "auto_map", "tie_word_embeddings"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
)


@dataclass(frozen=True)
class Wrapper:
    architecture: str
    family: str
    prefixes: dict[str, str]  # of the language model's tensors: on its own, and in here

    def tensor_name(self, name: str) -> str:
        first, _, rest = name.partition(".")
        return f"{self.prefixes.get(first, first)}.{rest}"

    def config(self, outer: Mapping[str, Any], text: Mapping[str, Any]) -> dict[str, Any]:
        """The inverse of `text_config`."""
        kept = {key: value for key, value in outer.items() if key not in _SHARED_KEYS}
        shared = {key: text[key] for key in _SHARED_KEYS if key in text}
        inner = {key: value for key, value in text.items() if key != "architectures"}
        return kept | shared | {"text_config": inner}


_QWEN = {"model": "model.language_model"}
WRAPPERS = {
    "gemma3": Wrapper(
        "Gemma3ForConditionalGeneration",
        "gemma3_text",
        {"model": "language_model.model", "lm_head": "language_model.lm_head"},
    ),
    "qwen3_5": Wrapper("Qwen3_5ForConditionalGeneration", "qwen3_5_text", _QWEN),
    "qwen3_5_moe": Wrapper("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text", _QWEN),
}


def text_config(stated: Mapping[str, Any]) -> dict[str, Any]:
    """The language model's own config.json. What is not plainly a wrapper is returned as it is."""
    wrapper, text = WRAPPERS.get(str(stated.get("model_type"))), stated.get("text_config")
    if wrapper is None or not isinstance(text, dict):
        return dict(stated)
    shared = {key: stated[key] for key in _SHARED_KEYS if stated.get(key) is not None}
    merged = text | shared | {"model_type": wrapper.family, "architectures": None}
    # transformers' classes for the whole and for the language model would disagree on these.
    is_torn = text.get("final_logit_softcapping") or (
        "tie_word_embeddings" in text
        and text["tie_word_embeddings"] != merged["tie_word_embeddings"]
    )
    is_plain = stated.get("architectures") in (None, [wrapper.architecture]) and not is_torn
    return merged if is_plain else dict(stated)


def text_name(name: str) -> str:
    """Versions of transformers differ in where they put the language model's tensors."""
    name = re.sub(r"^(model\.)?(language_model\.)+(model\.)?", "model.", name)
    return name.replace("model.lm_head.", "lm_head.")
