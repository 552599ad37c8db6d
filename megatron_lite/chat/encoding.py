"""Tokenizing text in which the template's control tokens count, and typed ones are only text."""

import itertools
import re
import uuid
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken
from tokenizers import Tokenizer as Backend

from megatron_lite.tokenizer.huggingface import text_encoder
from megatron_lite.tokenizer.sentencepiece_model import SentencePieceModel

# Starts each stand-in that we put into text. Being random, it cannot be typed into the data; being
# letters and digits, it passes through JSON and normalizers. No result depends on its value.
NONCE = "z" + uuid.uuid4().hex[:12]
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


class Piece(NamedTuple):
    text: str
    trained: bool


def any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of these texts."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


class ControlledEncoder:
    """Encodes as a tokenizer.json does, but for what went through `escape` first."""

    def __init__(self, definition: str, also_control: Iterable[str] = ()) -> None:
        self._original = Backend.from_str(definition)
        added = self._original.get_added_tokens_decoder()
        self.added_ids = sorted(added)
        controls = {i: t for i, t in added.items() if t.special or t.content in also_control}
        self.control_ids = {token.content: index for index, token in controls.items()}
        self._spellings = {index: token.content for index, token in controls.items()}
        self._control = re.compile(any_of(self.control_ids))
        self._escaped = re.compile(rf"{NONCE}t(\d+)x")

        # In this copy a control token is matched only under an alias, so its spelling is text.
        self._backend = text_encoder(Backend.from_str(definition), definition)
        self._backend.post_processor = None  # it would trim spaces from the offsets
        self._backend.add_special_tokens([t.content for t in controls.values() if not t.special])
        self._backend.add_tokens([_alias(index, token) for index, token in controls.items()])
        self._real_ids = {self._backend.token_to_id(f"{NONCE}c{i}x"): i for i in controls}

    def spelling(self, index: int | None) -> str:
        return "" if index is None else str(self._original.id_to_token(index))

    def has_control(self, text: str) -> bool:
        return self._control.search(text) is not None

    def escape(self, value: Any) -> Any:
        """A copy of a JSON value, with a stand-in for each control token in its strings."""
        if isinstance(value, str):
            return self._control.sub(lambda m: f"{NONCE}t{self.control_ids[m[0]]}x", value)
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return value

    def encode(self, pieces: Sequence[Piece]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """The ids of the pieces as one text, and which of them overlap a trained piece."""
        texts = [self._with_aliases(piece.text) for piece in pieces]
        ids, offsets = self._tokenize("".join(texts))
        starts, stops = np.array(offsets, dtype=np.int64).reshape(-1, 2).T
        mask = np.zeros(len(starts), dtype=bool)
        bounds = np.cumsum([0, *map(len, texts)])
        for piece, start, stop in zip(pieces, bounds, bounds[1:], strict=False):
            if piece.trained:
                mask |= (stops > start) & (starts < stop)
        return np.array(ids, np.int64), mask

    def _tokenize(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        encoding = self._backend.encode(text, add_special_tokens=False)
        return [self._real_ids.get(i, i) for i in encoding.ids], encoding.offsets

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._original.decode(list(ids), skip_special_tokens=False))

    def _with_aliases(self, text: str) -> str:
        text = self._control.sub(lambda m: f"{NONCE}c{self.control_ids[m[0]]}x", text)
        text = self._escaped.sub(lambda m: self._spellings[int(m[1])], text)
        return _LONE_SURROGATE.sub("\ufffd", text)


class SentencePieceEncoder(ControlledEncoder):
    """For a model that no tokenizer.json matches: it encodes each text between control tokens."""

    def __init__(self, model: SentencePieceModel, definition: str, settings: dict[str, Any]):
        """`definition` is the nearest tokenizer.json, with the control tokens that it gained."""
        super().__init__(definition)
        self.model = model.with_controls(self._spellings, settings)

    def _tokenize(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        ids, offsets, at = [], [], 0
        for part in filter(None, re.split(rf"({NONCE}c\d+x)", text)):
            if control := re.fullmatch(rf"{NONCE}c(\d+)x", part):
                own, spans = [int(control[1])], [(0, len(part))]
            else:
                own, spans = self.model.encode_with_offsets(part)
            ids += own
            offsets += [(at + start, at + stop) for start, stop in spans]
            at += len(part)
        return ids, offsets

    def decode(self, ids: Sequence[int]) -> str:
        runs = itertools.groupby(ids, self._spellings.__contains__)
        return "".join(
            "".join(map(self.spelling, run)) if is_control else self.model.decode(list(run))
            for is_control, run in runs
        )


def _alias(index: int, token: AddedToken) -> AddedToken:
    return AddedToken(
        f"{NONCE}c{index}x",
        single_word=token.single_word,
        lstrip=token.lstrip,
        rstrip=token.rstrip,
        normalized=token.normalized,
    )
