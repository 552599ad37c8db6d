"""One of our tokenizers from one of transformers'."""

import json
from typing import Any

from megatron_lite.tokenizer.base import AWKWARD_TEXTS, Tokenizer
from megatron_lite.tokenizer.huggingface import JsonTokenizer
from megatron_lite.tokenizer.python_code import PythonTokenizer
from megatron_lite.tokenizer.transformers_classes import is_remote_code


def from_hf(loaded: Any, name: str | None = None) -> Tokenizer:
    """As it stands, added tokens and chat template included."""
    name = name or loaded.name_or_path or type(loaded).__name__
    if not getattr(loaded, "is_fast", False):
        return PythonTokenizer(loaded, name)
    ours = JsonTokenizer(definition_of(loaded.backend_tokenizer), settings_of(loaded), name)
    if is_remote_code(loaded):  # Its methods may do more to a text than its tokenizer.json says.
        code = PythonTokenizer(loaded, name)
        return (
            ours if ours.encode_batch(AWKWARD_TEXTS) == code.encode_batch(AWKWARD_TEXTS) else code
        )
    return ours


def definition_of(backend: Any) -> str:
    # The backend keeps the truncation and padding of the last call, which are no part of it.
    definition = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
    return json.dumps(definition, ensure_ascii=False)


def roles_of(loaded: Any) -> dict[str, Any]:
    """Such as eos_token."""
    named = loaded.special_tokens_map.items()
    return {role: token for role, token in named if isinstance(token, str)}


def settings_of(loaded: Any) -> dict[str, Any]:
    """What we keep of tokenizer_config.json."""
    settings = roles_of(loaded)
    if others := [token for token in loaded.all_special_tokens if token not in settings.values()]:
        settings["additional_special_tokens"] = others
    if loaded.model_max_length < 1e20:  # transformers writes 1e30 for "no limit".
        settings["model_max_length"] = loaded.model_max_length
    settings["padding_side"] = loaded.padding_side
    if isinstance(loaded.chat_template, dict):
        named = loaded.chat_template.items()
        settings["chat_template"] = [{"name": key, "template": text} for key, text in named]
    elif loaded.chat_template:
        settings["chat_template"] = loaded.chat_template
    return settings
