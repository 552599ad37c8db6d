"""The two tokenizers that need no file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer.base import Tokenizer

END_OF_TEXT = "<|endoftext|>"


def byte_level_form(vocabulary: dict[str, int], merges: list[Any], *, split_words: bool) -> str:
    """The tokenizer.json of a GPT-2 style tokenizer."""
    built = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    built.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(
        add_prefix_space=False, use_regex=split_words
    )
    built.decoder = tokenizers.decoders.ByteLevel()
    built.add_special_tokens([END_OF_TEXT])
    return str(built.to_str())


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are the bytes of UTF-8, and 256 is EOD."""

    kind = "bytes"
    name = "ByteTokenizer"
    vocab_size = 257
    eod_id = 256

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def _arrays(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(int(id_) for id_ in ids if id_ < self.eod_id).decode(errors="replace")

    def pieces(self) -> list[str | None]:
        # GPT-2's spelling: a visible Latin-1 byte is itself, and the others count up from U+0100.
        hidden = [*range(33), *range(127, 161), 173]
        spelled = [256 + hidden.index(byte) if byte in hidden else byte for byte in range(256)]
        return [*map(chr, spelled), END_OF_TEXT]

    def hf_form(self) -> tuple[str, dict[str, Any]]:
        vocabulary = {str(piece): id_ for id_, piece in enumerate(self.pieces())}
        return byte_level_form(vocabulary, [], split_words=False), {"eos_token": END_OF_TEXT}


class NullTokenizer(Tokenizer):
    """The text is ids already, with spaces between. As in the fork, EOD is one id more."""

    kind = "null"
    name = "NullTokenizer"
    probe = "0"

    def __init__(self, eod_id: int) -> None:
        self.eod_id, self.vocab_size = eod_id, eod_id + 1

    def encode(self, text: str) -> list[int]:
        words = text.split()
        for word in words:
            if not word.isdecimal() or len(word) > 10 or int(word) > self.eod_id:
                raise UserError(
                    f"NullTokenizer reads ids from 0 to --vocab-size ({self.eod_id}) with spaces "
                    f"between them, not {word[:40]!r}."
                )
        return [int(word) for word in words]

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(str(id_) for id_ in ids if id_ < self.eod_id)

    def pieces(self) -> list[str | None]:
        return [*map(str, range(self.eod_id)), END_OF_TEXT]

    def hf_form(self) -> tuple[str, dict[str, Any]]:
        vocabulary = {str(piece): id_ for id_, piece in enumerate(self.pieces())}
        built = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, END_OF_TEXT))
        built.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        built.add_special_tokens([END_OF_TEXT])
        return built.to_str(), {"eos_token": END_OF_TEXT}

    def _save_files(self, folder: Path) -> dict[str, Any]:
        return {"eod_id": self.eod_id}

    @classmethod
    def _open(cls, folder: Path, saved: dict[str, Any]) -> Tokenizer:
        return cls(saved["eod_id"])
