"""Hugging Face tokenizers, run by the `tokenizers` library wherever they have that form."""

import json
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer.base import JSON_FILE, SETTINGS_FILE, Tokenizer
from megatron_lite.tokenizer.byte_level_words import word_cache
from megatron_lite.tokenizer.word_cache import WordCache

_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


def usual_end(added_tokens: Collection[str]) -> str | None:
    """A tokenizer.json does not say which token ends a document, so a usual name has to."""
    return next((token for token in _USUAL_ENDS if token in added_tokens), None)


def _wrapping(bare: list[int], wrapped: list[int]) -> tuple[list[int], list[int]]:
    """The ids that a tokenizer puts before and after a text of its own accord."""
    start = next(at for at in range(len(wrapped) + 1) if wrapped[at : at + len(bare)] == bare)
    return wrapped[:start], wrapped[start + len(bare) :]


class HuggingFaceTokenizer(Tokenizer):
    def _find_ends(self, wrapped_probe: list[int], bos_id: int | None, eod_id: int | None) -> None:
        if eod_id is None:
            raise UserError(
                f"The tokenizer {self.name} has no eos_token to end documents with. "
                f"Name one in its {SETTINGS_FILE}."
            )
        before, after = _wrapping(self.encode(self.probe), wrapped_probe)
        self.bos_id, self.adds_bos = before[0] if before else bos_id, bool(before)
        self.eod_id, self.adds_eod = eod_id, after == [eod_id]


class JsonTokenizer(HuggingFaceTokenizer):
    """A tokenizer.json with its settings. Needs neither transformers nor torch."""

    kind = "huggingface"

    def __init__(self, definition: str, settings: dict[str, Any], name: str) -> None:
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

    @cached_property
    def _words(self) -> WordCache | None:
        return word_cache(self.definition, self._encoder)

    def _can_cut_texts(self) -> bool:
        # A unigram model sums its scores along a word, and how the sums round decides ties.
        splitter = self._backend.pre_tokenizer
        has_words = splitter is not None and len(splitter.pre_tokenize_str("a b")) > 1
        return has_words or isinstance(self._backend.model, tokenizers.models.BPE)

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
        definition = (folder / JSON_FILE).read_text(encoding="utf-8")
        return cls(definition, saved["settings"], saved["name"])


def text_encoder(backend: Any, definition: str) -> Any:
    """`backend`, changed, or its replacement: it encodes all of a text, the same way each time,
    and leaves a typed control token as text.
    """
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
