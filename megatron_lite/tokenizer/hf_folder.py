"""A Hugging Face folder or id: its tokenizer.json, or else its tokenizer.model, decides the ids.

AutoTokenizer does not: it rebuilds a tokenizer from its class, and ignores parts of those files.
It is asked only for what they leave open.
"""

import functools
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers

from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer.added_tokens import add_tokens
from megatron_lite.tokenizer.base import AWKWARD_TEXTS, JSON_FILE, SETTINGS_FILE, Tokenizer
from megatron_lite.tokenizer.hf_export import CLASS_MODULE
from megatron_lite.tokenizer.huggingface import JsonTokenizer, usual_end
from megatron_lite.tokenizer.python_code import PythonTokenizer, UntrustedTokenizer
from megatron_lite.tokenizer.sentencepiece_model import MODEL_FILE, SentencePieceModel, is_model
from megatron_lite.tokenizer.stored import is_saved_tokenizer, open_saved_tokenizer
from megatron_lite.tokenizer.transformers_classes import (
    NeedsTrust,
    find_file,
    is_remote_code,
    load_auto,
    load_generic,
)
from megatron_lite.tokenizer.without_torch import call_in_child

_OPTIONAL = (SETTINGS_FILE, "chat_template.jinja", "special_tokens_map.json", "added_tokens.json")


def load_folder(location: str, *, trust_remote_code: bool) -> Tokenizer:
    if trust_remote_code:  # Here, since the code may need torch.
        loaded = load_auto(location, trust_remote_code=True)
        if is_remote_code(loaded) and not type(loaded).__module__.endswith(CLASS_MODULE):
            return from_hf(loaded, location)
    tokenizer = _apart(_from_files, location)
    tokenizer.load_former = functools.partial(_apart, _as_rebuilt, location)
    return tokenizer


def _apart(read: Callable[[str], Tokenizer], location: str) -> Tokenizer:
    with tempfile.TemporaryDirectory() as folder:
        call_in_child(save_if_plain, read.__name__, location, folder)
        if is_saved_tokenizer(Path(folder)):
            return open_saved_tokenizer(Path(folder))
    return read(location)


def save_if_plain(reader: str, location: str, folder: str) -> None:
    """The child's work. If it leaves nothing in the folder, the parent has to read for itself."""
    tokenizer = globals()[reader](location)
    if not isinstance(tokenizer, PythonTokenizer | UntrustedTokenizer):
        tokenizer.save(Path(folder))


def _as_rebuilt(location: str) -> Tokenizer:
    return from_hf(load_auto(location), location)


def _from_files(location: str) -> Tokenizer:
    for name in _OPTIONAL:  # transformers would go without one that it cannot reach.
        find_file(location, name)
    try:
        if path := find_file(location, JSON_FILE):
            return _from_json(location, path)
        if (path := find_file(location, MODEL_FILE)) and is_model(model := path.read_bytes()):
            return _from_sentencepiece(location, model)
        return _as_rebuilt(location)  # Such as vocab.json, which says nothing without its class.
    except NeedsTrust:
        return UntrustedTokenizer(location, lambda: load_folder(location, trust_remote_code=True))


def _declared(location: str) -> Any:
    """The tokens and settings that the folder's other files declare."""
    declared = load_generic(location)
    if "auto_map" in declared.init_kwargs:
        load_auto(location)  # It refuses, unless transformers can do without the code.
    return declared


def _from_json(location: str, path: Path) -> Tokenizer:
    declared = _declared(location)
    backend = tokenizers.Tokenizer.from_file(str(path))
    own = {token.content for token in backend.get_added_tokens_decoder().values()}
    added = [token for _, token in sorted(declared.added_tokens_decoder.items())]
    backend.add_tokens([token for token in added if str(token) not in own])
    settings = _settings_of(declared)
    if not {"bos_token", "eos_token"} <= declared.init_kwargs.keys():  # GPT-2's names neither.
        implied = {
            role: token
            for role, token in _roles_of_class(location).items()
            if role not in settings and backend.token_to_id(token) is not None
        }
        backend.add_special_tokens([token for token in implied.values() if token not in own])
        settings |= implied
    if not settings.keys() & {"eos_token", "sep_token"}:
        settings["eos_token"] = usual_end(own)
    return JsonTokenizer(_definition_of(backend), settings, location)


def _roles_of_class(location: str) -> dict[str, str]:
    try:
        return _roles_of(load_auto(location))
    except UserError:  # No class fits a folder without a model's config.
        return {}


def _from_sentencepiece(location: str, model: bytes) -> Tokenizer:
    declared = _declared(location)
    stated = find_file(location, SETTINGS_FILE)
    adds_bos = json.loads(stated.read_bytes()).get("add_bos_token") if stated else None
    plain = SentencePieceModel(model, location, adds_bos=adds_bos is not False)
    pieces = plain.pieces()
    added = {
        id_: token
        for id_, token in sorted(declared.added_tokens_decoder.items())
        if token.special or pieces[id_ : id_ + 1] != [token.content]
    }
    names = {id_: token.content for id_, token in added.items()}
    tokenizer = plain.with_controls(names, _settings_of(declared))
    return add_tokens(tokenizer, [token.content for token in added.values() if not token.special])


def from_hf(loaded: Any, name: str | None = None) -> Tokenizer:
    """One of transformers' tokenizers as it stands, added tokens and chat template included."""
    name = name or loaded.name_or_path or type(loaded).__name__
    if not getattr(loaded, "is_fast", False):
        return PythonTokenizer(loaded, name)
    ours = JsonTokenizer(_definition_of(loaded.backend_tokenizer), _settings_of(loaded), name)
    if is_remote_code(loaded):  # Its methods may do more to a text than its tokenizer.json says.
        code = PythonTokenizer(loaded, name)
        if ours.encode_batch(AWKWARD_TEXTS) != code.encode_batch(AWKWARD_TEXTS):
            return code
    return ours


def _definition_of(backend: Any) -> str:
    # The backend keeps the truncation and padding of the last call, which are no part of it.
    definition = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
    return json.dumps(definition, ensure_ascii=False)


def _roles_of(loaded: Any) -> dict[str, Any]:
    """Such as eos_token."""
    named = loaded.special_tokens_map.items()
    return {role: token for role, token in named if isinstance(token, str)}


def _settings_of(loaded: Any) -> dict[str, Any]:
    """What we keep of tokenizer_config.json."""
    settings = _roles_of(loaded)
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
