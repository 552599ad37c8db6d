"""What every tokenizer offers."""

import hashlib
import json
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from megatron_lite.runtime.atomic import write_json, write_text

MANIFEST = "megatron_lite_tokenizer.json"
MANIFEST_VERSION = 1

# Part of every fingerprint: a change here would make all existing data look foreign.
PROBE = (
    "The Quick brown fox's 1234567 jumps, WE'LL say...  \"na\u00efve\" cafe\u0301\n\n"
    "\tdef f(x):\n        return x**2  # \u65e5\u672c\u8a9e \u041f\u0440\u0438\u0432\u0435\u0442 "
    "\ufb01 \U0001f642 end"
)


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
    probe = PROBE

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

    @abstractmethod
    def _save_files(self, folder: Path) -> dict[str, Any]:
        """Write what `_open` will read, and return the further arguments that it takes."""

    @classmethod
    @abstractmethod
    def _open(cls, folder: Path, saved: dict[str, Any]) -> "Tokenizer": ...

    @cached_property
    def fingerprint(self) -> str:
        """Of the vocabulary and the ids of a probe, so it does not depend on the file format."""
        return digest([self.pieces(), self.encode(self.probe)])

    @cached_property
    def identity(self) -> str:
        """Stricter than the fingerprint, for caches: any change of definition changes it."""
        return digest([self.kind, self.fingerprint, self.eod_id, self.bos_id, self._definition()])

    def _definition(self) -> str:
        return ""

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        """On the calling thread, and where the library allows without holding the GIL."""
        return [self.encode(text) for text in texts]

    def save(self, folder: Path) -> None:
        saved = self._save_files(folder)
        header = {"version": MANIFEST_VERSION, "kind": self.kind, "name": self.name}
        write_json(folder / MANIFEST, header | saved)

    def save_hf(self, folder: Path) -> None:
        definition, settings = self.hf_form()
        write_text(folder / "tokenizer.json", definition)
        # A model's own class, such as LlamaTokenizer, would replace parts of tokenizer.json.
        generic = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
        }
        write_json(folder / "tokenizer_config.json", generic | settings)

    def to_hf(self) -> Any:
        """A new transformers tokenizer, which the caller may change."""
        from transformers import AutoTokenizer

        with tempfile.TemporaryDirectory() as folder:
            self.save_hf(Path(folder))
            loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        loaded.name_or_path = self.name
        return loaded
