"""SentencePiece models, such as Llama 2's."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from megatron_lite.runtime.atomic import atomic_file
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer.base import Tokenizer

MODEL_FILE = "tokenizer.model"


class SentencePieceModel(Tokenizer):
    kind = "sentencepiece"

    def __init__(self, model: bytes, name: str, *, adds_bos: bool, eod_id: int | None = None):
        import sentencepiece

        self.model, self.name = model, name
        self._processor = sentencepiece.SentencePieceProcessor()
        try:
            self._processor.LoadFromSerializedProto(model)
        except RuntimeError:
            is_pointer = model.startswith(b"version https://git-lfs")
            raise UserError(
                f"{name} is a Git LFS pointer, not the model. Run `git lfs pull` in its folder."
                if is_pointer
                else f"{name} is not a SentencePiece model, or is cut short. For a Hugging Face "
                "tokenizer, pass its folder or id with --tokenizer-type HFTokenizer."
            ) from None
        self.vocab_size = self._processor.vocab_size()
        self.bos_id = self._processor.bos_id() if self._processor.bos_id() >= 0 else None
        self.adds_bos = adds_bos and self.bos_id is not None
        self.eod_id = self._processor.eos_id() if eod_id is None else eod_id

    def with_megatron_tokens(self) -> Self:
        """The fork's SentencePieceTokenizer: these are appended where missing, and EOD is <EOD>."""
        from megatron_lite.tokenizer.sentencepiece_proto import ModelProto

        proto = ModelProto.FromString(self.model)
        roles = {
            "<PAD>": self._processor.pad_id(),
            "<BOS>": self._processor.bos_id(),
            "<EOS>": self._processor.eos_id(),
        }
        wanted = ["<CLS>", "<SEP>", "<EOD>", "<MASK>", *(k for k, v in roles.items() if v < 0)]
        pieces = self.pieces()
        for piece in wanted:
            if piece not in pieces:
                pieces.append(piece)
                proto.pieces.add(piece=piece, type=proto.SentencePiece.CONTROL)
        model = proto.SerializeToString()
        return type(self)(model, self.name, adds_bos=False, eod_id=pieces.index("<EOD>"))

    def encode(self, text: str) -> list[int]:
        return self._processor.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self._processor.decode([int(id_) for id_ in ids if id_ < self.vocab_size])

    def pieces(self) -> list[str | None]:
        return list(self._processor.id_to_piece(list(range(self.vocab_size))))

    def hf_form(self) -> tuple[str, dict[str, Any]]:
        from megatron_lite.tokenizer.sentencepiece_to_hf import convert

        ids = {
            "bos_token": self._processor.bos_id(),
            "eos_token": self.eod_id,
            "unk_token": self._processor.unk_id(),
            "pad_token": self._processor.pad_id(),
        }
        named = {role: self._processor.id_to_piece(id_) for role, id_ in ids.items() if id_ >= 0}
        return convert(self.model, self.name, self.bos_id if self.adds_bos else None), named

    def _definition(self) -> str:
        return hashlib.sha256(self.model).hexdigest()

    def save_hf(self, folder: Path) -> None:
        super().save_hf(folder)
        self._save_files(folder)  # llama.cpp and others read the model file.

    def _save_files(self, folder: Path) -> dict[str, Any]:
        with atomic_file(folder / MODEL_FILE) as file:
            file.write(self.model)
        return {"adds_bos": self.adds_bos, "eod_id": self.eod_id}

    @classmethod
    def _open(cls, folder: Path, saved: dict[str, Any]) -> Tokenizer:
        model = (folder / MODEL_FILE).read_bytes()
        return cls(model, saved["name"], adds_bos=saved["adds_bos"], eod_id=saved["eod_id"])
