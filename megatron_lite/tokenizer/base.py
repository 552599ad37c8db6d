"""What every tokenizer offers."""

import hashlib
import json
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from megatron_lite.runtime.atomic import write_json, write_text
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer.long_texts import STRETCH, encode_long
from megatron_lite.tokenizer.word_cache import WordCache

MANIFEST = "megatron_lite_tokenizer.json"
MANIFEST_VERSION = 2
JSON_FILE, SETTINGS_FILE = "tokenizer.json", "tokenizer_config.json"

# Part of every fingerprint: a change here would make all existing data look foreign.
PROBE = (
    "The Quick brown fox's 1234567 jumps, WE'LL say...  \"na\u00efve\" cafe\u0301\n\n"
    "\tdef f(x):\n        return x**2  # \u65e5\u672c\u8a9e \u041f\u0440\u0438\u0432\u0435\u0442 "
    "\ufb01 \U0001f642 end"
)
# Where two definitions of one tokenizer tend to differ.
AWKWARD_TEXTS = [
    PROBE,
    " a leading space",
    "    return 1\n\n1. one\n  22. two",
    "  two,\ta tab\r\nand an end ",
    "\n\n" + "".join(f"{' ' * count}x{'.' * count}{'=' * count}" for count in range(1, 40)),
    "I'M he'S 12345678901 \u0663\u00b2 \u00a0\u2003\u200b\u2028\x85\x00\x1f\ufeff\ufffd",
    "A\u030a \u212b \uff21 \u0e2a\u0e27\u0e31\u0e2a \u0928\u092e\u0938\u094d \u200d\u2695",
]


def refuse_lfs_pointer(content: bytes, name: str | Path) -> None:
    if content.startswith(b"version https://git-lfs"):
        raise UserError(f"{name} is a Git LFS pointer. Run `git lfs pull` in its folder.")


def digest(value: Any) -> str:
    """A short, stable hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


class Tokenizer(ABC):
    kind: ClassVar[str]  # names the class in a saved folder
    name: str  # for messages
    vocab_size: int
    eod_id: int
    bos_id: int | None = None
    adds_bos = False  # whether documents start with BOS unless told otherwise
    adds_eod = False  # whether they end with EOD even unasked, as T5's do
    is_remote_code = False
    probe = PROBE
    load_former: Callable[[], "Tokenizer"] | None = None

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Ids without BOS or EOD. A control token typed in the text stays text."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """The text, leaving out control tokens and ids beyond the vocabulary."""

    @abstractmethod
    def pieces(self) -> list[str | None]:
        """Each id's token, spelled as Hugging Face spells it."""

    @abstractmethod
    def hf_form(self) -> tuple[str, dict[str, Any]]:
        """The text of an equivalent tokenizer.json, and the settings that go beside it."""

    def _save_files(self, folder: Path) -> dict[str, Any]:
        """Write what `_open` will read, and return the further arguments that it takes."""
        return {}

    @classmethod
    def _open(cls, folder: Path, saved: dict[str, Any]) -> "Tokenizer":
        return cls()

    @cached_property
    def fingerprint(self) -> str:
        """Of the vocabulary and the ids of a probe, so it does not depend on the file format."""
        return digest([self.pieces(), self.encode(self.probe)])

    @property
    def sample_texts(self) -> list[str]:
        """For comparing its rules with another definition's."""
        return AWKWARD_TEXTS if self.probe == PROBE else [self.probe]

    @cached_property
    def rules_fingerprint(self) -> str:
        """Tells apart two readings of one folder that share the fingerprint."""
        return digest(self.encode_batch(self.sample_texts))

    @cached_property
    def identity(self) -> str:
        """Stricter than the fingerprint, for caches: any change of definition changes it."""
        return digest([self.kind, self.fingerprint, self.eod_id, self.bos_id, self._definition()])

    @cached_property
    def former(self) -> "Tokenizer | None":
        """Its folder as AutoTokenizer rebuilds it, which gave the ids in version 0.1's files."""
        try:
            return self.load_former() if self.load_former else None
        except UserError:  # Then it made no files either.
            return None

    def trusting(self, trust_remote_code: bool) -> "Tokenizer":
        """Itself, with its own code loaded if it has any and that is allowed."""
        return self

    def as_json(self) -> "Tokenizer":
        """Itself, or the nearest tokenizer.json where none gives exactly its ids."""
        return self

    def _definition(self) -> str:
        return ""

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        """On the calling thread, and where the library allows without holding the GIL."""
        return [self.encode(text) for text in texts]

    def _can_cut_texts(self) -> bool:
        """Whether `encode_long` holds for it."""
        return False

    def encode_arrays(self, texts: list[str]) -> list[np.ndarray]:
        """The ids of `encode`, for a corpus: fast, in little memory, and from several threads."""
        longest = 2 * STRETCH
        if all(len(text) <= longest for text in texts) or not self._can_cut_texts():
            return self._arrays(texts)
        rows = iter(self._arrays([text for text in texts if len(text) <= longest]))
        return [
            next(rows) if len(text) <= longest else encode_long(self._arrays, text)
            for text in texts
        ]

    def _arrays(self, texts: list[str]) -> list[np.ndarray]:
        rows = self._words.encode(texts) if self._words else [None] * len(texts)
        left = [text for text, row in zip(texts, rows, strict=True) if row is None]
        uncached = iter(self.encode_batch(left))
        return [np.array(next(uncached), np.uint32) if row is None else row for row in rows]

    @cached_property
    def _words(self) -> WordCache | None:
        """None unless a text's ids are sure to be those of its words."""
        return None

    def save(self, folder: Path) -> None:
        saved = self._save_files(folder)
        header = {"version": MANIFEST_VERSION, "kind": self.kind, "name": self.name}
        write_json(folder / MANIFEST, header | saved)

    def save_hf(self, folder: Path) -> None:
        definition, settings = self.hf_form()
        write_text(folder / JSON_FILE, definition)
        # A model's own class, such as LlamaTokenizer, would replace parts of tokenizer.json.
        write_settings(folder, "PreTrainedTokenizerFast", settings)

    def to_hf(self) -> Any:
        """A new transformers tokenizer, which the caller may change."""
        from transformers import AutoTokenizer

        with tempfile.TemporaryDirectory() as folder:
            self.save_hf(Path(folder))
            loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        loaded.name_or_path = self.name
        return loaded


def write_settings(folder: Path, class_name: str, settings: dict[str, Any]) -> None:
    generic = {
        "tokenizer_class": class_name,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    write_json(folder / SETTINGS_FILE, generic | settings)
