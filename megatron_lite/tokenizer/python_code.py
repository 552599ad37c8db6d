"""Hugging Face tokenizers that exist only as Python code."""

import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from megatron_lite.runtime.atomic import atomic_file, write_json
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer.base import MANIFEST, SETTINGS_FILE, Tokenizer
from megatron_lite.tokenizer.huggingface import HuggingFaceTokenizer
from megatron_lite.tokenizer.transformers_classes import NeedsTrust, is_remote_code, load_auto

# What a checkpoint says of its tokenizer, so that it converts without running that one's code.
_FACTS = ("vocab_size", "eod_id", "bos_id", "adds_bos", "adds_eod", "fingerprint")


class PythonTokenizer(HuggingFaceTokenizer):
    """ByT5's, for one, or a repository's own."""

    kind = "transformers"

    def __init__(self, wrapped: Any, name: str) -> None:
        self._wrapped, self.name = wrapped, name
        self.is_remote_code = is_remote_code(wrapped)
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
        # transformers writes an auto_map that it cannot read for a class that is not named
        # ...Tokenizer, and keeps one whose code it did not use and so does not copy.
        settings = json.loads((folder / SETTINGS_FILE).read_bytes())
        named = settings.pop("auto_map", None)
        if self.is_remote_code and named:
            classes = named["AutoTokenizer"]
            classes = [classes, None] if isinstance(classes, str) else classes
            settings["auto_map"] = {"AutoTokenizer": classes}
        write_json(folder / SETTINGS_FILE, settings)

    def to_hf(self) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            self.save_hf(Path(folder))
            return type(self._wrapped).from_pretrained(folder)

    def _save_files(self, folder: Path) -> dict[str, Any]:
        self.save_hf(folder)
        return {"facts": {name: getattr(self, name) for name in _FACTS}}

    @classmethod
    def _open(cls, folder: Path, saved: dict[str, Any]) -> Tokenizer:
        def load(trust: bool) -> Tokenizer:
            return cls(load_auto(str(folder), trust_remote_code=trust), saved["name"])

        # Asked without trust, transformers may put a class of its own in the code's place.
        if "auto_map" in json.loads((folder / SETTINGS_FILE).read_bytes()):
            return UntrustedTokenizer(saved["name"], lambda: load(True), folder, saved.get("facts"))
        return load(False)


class UntrustedTokenizer(Tokenizer):
    """Stands for a repository's own code until `trusting` allows that to run.

    One that we saved can be measured and copied without it.
    """

    kind = PythonTokenizer.kind
    is_remote_code = True

    def __init__(
        self,
        name: str,
        load: Callable[[], Tokenizer],
        folder: Path | None = None,
        facts: dict[str, Any] | None = None,
    ) -> None:
        self.name, self._load, self._folder, self._facts = name, load, folder, facts
        vars(self).update({key: facts[key] for key in _FACTS} if facts else {})

    def trusting(self, trust_remote_code: bool) -> Tokenizer:
        return self._load() if trust_remote_code else self

    def __getattr__(self, name: str) -> Any:
        raise NeedsTrust(self.name) if name in _FACTS else AttributeError(name)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise NeedsTrust(self.name)

    encode = decode = pieces = hf_form = to_hf = _refuse

    def save_hf(self, folder: Path) -> None:
        home = self._folder or self._refuse()
        for path in home.rglob("*"):
            if path.is_file() and path.name != MANIFEST:
                with atomic_file(folder / path.relative_to(home)) as file:
                    file.write(path.read_bytes())

    def _save_files(self, folder: Path) -> dict[str, Any]:
        self.save_hf(folder)
        return {"facts": self._facts}
