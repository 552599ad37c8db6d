"""Hugging Face tokenizers, run by the `tokenizers` library wherever they have that form."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer.base import Tokenizer

_NO_END = "The tokenizer {} has no eos_token to end documents with. Name one in its {}."


def _wrapping(bare: list[int], wrapped: list[int]) -> tuple[list[int], list[int]]:
    """The ids that a tokenizer puts before and after a text of its own accord."""
    start = next(at for at in range(len(wrapped) + 1) if wrapped[at : at + len(bare)] == bare)
    return wrapped[:start], wrapped[start + len(bare) :]


class _HuggingFace(Tokenizer):
    def _find_ends(self, wrapped_probe: list[int], bos_id: int | None, eod_id: int | None) -> None:
        if eod_id is None:
            raise UserError(_NO_END.format(self.name, "tokenizer_config.json"))
        before, after = _wrapping(self.encode(self.probe), wrapped_probe)
        self.bos_id, self.adds_bos = before[0] if before else bos_id, bool(before)
        self.eod_id, self.adds_eod = eod_id, after == [eod_id]


class JsonTokenizer(_HuggingFace):
    """A tokenizer.json with its settings. Needs neither transformers nor torch."""

    kind = "huggingface"

    def __init__(self, definition: str, settings: dict[str, Any], name: str) -> None:
        import tokenizers

        self.definition, self.settings, self.name = definition, settings, name
        try:
            self._backend = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # The library raises no narrower type.
            raise UserError(f"{name} does not hold a valid tokenizer.json: {error}") from None
        self._encoder = text_encoder(self._backend, definition)
        self.vocab_size = max(self._backend.get_vocab().values()) + 1
        ids = {
            role: self._backend.token_to_id(settings[role]) if settings.get(role) else None
            for role in ("bos_token", "eos_token", "sep_token")
        }
        eod_id = ids["sep_token"] if ids["eos_token"] is None else ids["eos_token"]
        self._find_ends(self._encoder.encode(self.probe).ids, ids["bos_token"], eod_id)

    def encode(self, text: str) -> list[int]:
        return self._encoder.encode(text, add_special_tokens=False).ids

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return [row.ids for row in self._encoder.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode([int(id_) for id_ in ids])

    def pieces(self) -> list[str | None]:
        return [self._backend.id_to_token(id_) for id_ in range(self.vocab_size)]

    def hf_form(self) -> tuple[str, dict[str, Any]]:
        return self.definition, self.settings

    def _definition(self) -> str:
        return self.definition

    def _save_files(self, folder: Path) -> dict[str, Any]:
        self.save_hf(folder)
        return {"settings": self.settings}

    @classmethod
    def _open(cls, folder: Path, saved: dict[str, Any]) -> Tokenizer:
        definition = (folder / "tokenizer.json").read_text(encoding="utf-8")
        return cls(definition, saved["settings"], saved["name"])


def text_encoder(backend: Any, definition: str) -> Any:
    """`backend`, changed, or its replacement: it encodes all of a text, the same way each time,
    and leaves a typed control token as text.
    """
    import tokenizers

    if isinstance(backend.model, tokenizers.models.Unigram):
        backend = tokenizers.Tokenizer.from_str(_without_controls(definition))
    elif isinstance(backend.model, tokenizers.models.BPE):
        backend.model.dropout = None
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = True
    return backend


def _without_controls(definition: str) -> str:
    """T5's unigram model lists </s> as a piece like any other, so typed text would become it."""
    parsed = json.loads(definition)
    pieces = parsed["model"]["vocab"]
    for token in parsed["added_tokens"]:
        if token["special"] and token["id"] < len(pieces):
            token["content"] = pieces[token["id"]][0] = "\U0010ffff" + token["content"]
    return json.dumps(parsed)


class PythonTokenizer(_HuggingFace):
    """One of the few that exist only as Python code, such as ByT5's."""

    kind = "transformers"

    def __init__(self, wrapped: Any, name: str) -> None:
        self._wrapped, self.name = wrapped, name
        self.vocab_size = max(wrapped.get_vocab().values()) + 1
        self._find_ends(wrapped.encode(self.probe), wrapped.bos_token_id, wrapped.eos_token_id)

    def encode(self, text: str) -> list[int]:
        return self._wrapped.encode(
            text, add_special_tokens=False, split_special_tokens=True, verbose=False
        )

    def decode(self, ids: Sequence[int]) -> str:
        known = [int(id_) for id_ in ids if id_ < self.vocab_size]
        return self._wrapped.decode(known, skip_special_tokens=True)

    def pieces(self) -> list[str | None]:
        by_id = {id_: piece for piece, id_ in self._wrapped.get_vocab().items()}
        return [by_id.get(id_) for id_ in range(self.vocab_size)]

    def hf_form(self) -> tuple[str, dict[str, Any]]:
        raise UserError(f"The tokenizer {self.name} is Python code, with no tokenizer.json.")

    def save_hf(self, folder: Path) -> None:
        self._wrapped.save_pretrained(folder)

    def to_hf(self) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            self.save_hf(Path(folder))
            return type(self._wrapped).from_pretrained(folder)

    def _save_files(self, folder: Path) -> dict[str, Any]:
        self.save_hf(folder)
        return {}

    @classmethod
    def _open(cls, folder: Path, saved: dict[str, Any]) -> Tokenizer:
        from megatron_lite.tokenizer.auto import load_here

        return cls(load_here(str(folder), trust_remote_code=False), saved["name"])


def from_hf(loaded: Any, name: str | None = None) -> Tokenizer:
    """Ours from a transformers tokenizer as it stands, added tokens and chat template included."""
    name = name or loaded.name_or_path or type(loaded).__name__
    if not getattr(loaded, "is_fast", False):
        return PythonTokenizer(loaded, name)
    settings: dict[str, Any] = {
        role: token for role, token in loaded.special_tokens_map.items() if isinstance(token, str)
    }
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
    # The backend keeps the truncation and padding of the last call, which are no part of it.
    definition = json.loads(loaded.backend_tokenizer.to_str())
    definition |= {"truncation": None, "padding": None}
    return JsonTokenizer(json.dumps(definition, ensure_ascii=False), settings, name)


def add_tokens(tokenizer: Tokenizer, tokens: Sequence[str]) -> Tokenizer:
    """A tokenizer in which each string is one token. New ones follow the old ids, in order."""
    import tokenizers

    if not tokens:
        return tokenizer
    if not all(token.strip() for token in tokens):
        raise UserError("--add-tokens was given a blank token. Remove it.")
    definition, settings = tokenizer.hf_form()
    grown = tokenizers.Tokenizer.from_str(definition)
    present = {token.content for token in grown.get_added_tokens_decoder().values()}
    new = [token for token in tokens if token not in present]
    if not new:
        return tokenizer
    grown.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in new])
    return JsonTokenizer(grown.to_str(), settings, f"{tokenizer.name} with --add-tokens")
