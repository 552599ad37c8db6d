"""SentencePiece models, such as Llama 2's."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import sentencepiece

from megatron_lite.runtime.atomic import atomic_file
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer.base import Tokenizer, refuse_lfs_pointer, write_settings
from megatron_lite.tokenizer.huggingface import JsonTokenizer
from megatron_lite.tokenizer.sentencepiece_proto import SPACE, ModelProto, Piece
from megatron_lite.tokenizer.sentencepiece_to_hf import convert, obstacle, rare_obstacle
from megatron_lite.tokenizer.sentencepiece_words import word_cache
from megatron_lite.tokenizer.word_cache import WordCache

MODEL_FILE = "tokenizer.model"


def _load(model: bytes) -> Any:
    """None if it is no model."""
    processor = sentencepiece.SentencePieceProcessor()
    try:
        processor.LoadFromSerializedProto(model)
    except RuntimeError:
        return None
    return processor


def is_model(content: bytes) -> bool:
    return _load(content) is not None


class SentencePieceModel(Tokenizer):
    kind = "sentencepiece"

    def __init__(
        self,
        model: bytes,
        name: str,
        *,
        adds_bos: bool,
        eod_id: int | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        """`settings` are those of a tokenizer_config.json, such as a chat template."""
        self.model, self.name, self.settings = model, name, dict(settings or {})
        self._processor = _load(model)
        if self._processor is None:
            refuse_lfs_pointer(model, name)
            raise UserError(
                f"{name} is not a SentencePiece model, or is cut short. For a Hugging Face "
                "tokenizer, pass its folder or id with --tokenizer-type HFTokenizer."
            )
        self.vocab_size = self._processor.vocab_size()
        roles = self.settings.keys() & {"bos_token", "eos_token"}
        named = {role: self._processor.piece_to_id(self.settings[role]) for role in roles}
        bos_id = named.get("bos_token", self._processor.bos_id())
        self.bos_id = bos_id if bos_id >= 0 else None
        self.adds_bos = adds_bos and self.bos_id is not None
        self.eod_id = named.get("eos_token", self._processor.eos_id()) if eod_id is None else eod_id

    def _proto(self) -> Any:
        return ModelProto.FromString(self.model)

    def with_controls(self, names: Mapping[int, str], settings: Mapping[str, Any]) -> Self:
        """With a control token at each of these ids, which may follow the model's own."""
        proto = self._proto()
        for id_, name in sorted(names.items()):
            piece = proto.pieces[id_] if id_ < self.vocab_size else proto.pieces.add()
            piece.piece = name
            if piece.type != piece.UNKNOWN:
                piece.type = piece.CONTROL
        model = self.model if proto == self._proto() else proto.SerializeToString()
        return type(self)(model, self.name, adds_bos=self.adds_bos, settings=settings)

    def with_symbols(self, texts: Sequence[str], name: str) -> Self:
        """With each text as a user-defined symbol, which SentencePiece keeps whole."""
        proto = self._proto()
        present = {piece.piece: piece for piece in proto.pieces}
        for text in dict.fromkeys(text.replace(" ", SPACE) for text in texts):
            (present.get(text) or proto.pieces.add(piece=text)).type = Piece.USER_DEFINED
        if proto == self._proto():
            return self
        model = proto.SerializeToString()
        return type(self)(
            model, name, adds_bos=self.adds_bos, eod_id=self.eod_id, settings=self.settings
        )

    def with_megatron_tokens(self) -> Self:
        """The fork's SentencePieceTokenizer: these are appended where missing, and EOD is <EOD>."""
        proto = self._proto()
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
                proto.pieces.add(piece=piece, type=Piece.CONTROL)
        model = proto.SerializeToString()
        return type(self)(model, self.name, adds_bos=False, eod_id=pieces.index("<EOD>"))

    def encode(self, text: str) -> list[int]:
        return self._processor.encode(text)

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Each id's characters. SentencePiece gives none to a character's first bytes."""
        found = self._processor.encode(text, return_type="offset_mapping")
        return found["ids"], [(start, max(stop, start + 1)) for start, stop in found["offsets"]]

    @cached_property
    def _words(self) -> WordCache | None:
        return word_cache(self._proto(), self._processor)

    def _can_cut_texts(self) -> bool:
        # A unigram model sums its scores along the text, and how the sums round decides ties.
        spec = self._proto().trainer_spec
        return spec.model_type != spec.UNIGRAM

    def decode(self, ids: Sequence[int]) -> str:
        return self._processor.decode([int(id_) for id_ in ids if id_ < self.vocab_size])

    def pieces(self) -> list[str | None]:
        return list(self._processor.id_to_piece(list(range(self.vocab_size))))

    @cached_property
    def _json(self) -> str:
        return convert(self._proto(), self.bos_id if self.adds_bos else None)

    @cached_property
    def why_no_json(self) -> str | None:
        """None if a tokenizer.json gives this model's ids for every text."""
        proto = self._proto()
        return obstacle(proto) or rare_obstacle(proto, self._processor, self._json)

    def hf_form(self) -> tuple[str, dict[str, Any]]:
        if reason := obstacle(self._proto()):
            raise UserError(
                f"This needs a tokenizer.json, and none gives the ids of {self.name}: {reason}. "
                "Mend the model, or put the tokenizer.json that you mean to use in its folder."
            )
        return self._json, self._hf_settings()

    def as_json(self) -> Tokenizer:
        return (
            JsonTokenizer(self._json, self._hf_settings(), self.name) if self.why_no_json else self
        )

    def _hf_settings(self) -> dict[str, Any]:
        ids = {
            "bos_token": -1 if self.bos_id is None else self.bos_id,
            "eos_token": self.eod_id,
            "unk_token": self._processor.unk_id(),
            "pad_token": self._processor.pad_id(),
        }
        named = {role: self._processor.id_to_piece(id_) for role, id_ in ids.items() if id_ >= 0}
        return self.settings | named

    def _definition(self) -> str:
        return hashlib.sha256(self.model).hexdigest()

    def save_hf(self, folder: Path) -> None:
        self._save_files(folder)  # llama.cpp and others read the model file.
        if self.why_no_json is None:
            super().save_hf(folder)
            return
        settings = self._hf_settings()
        controls = [piece.piece for piece in self._proto().pieces if piece.type == piece.CONTROL]
        settings |= {
            "additional_special_tokens": [c for c in controls if c not in settings.values()],
            "add_bos_token": self.adds_bos,
            "special_tokens_pattern": "bos" if self.adds_bos else "none",
        }
        write_settings(folder, "SentencePieceBackend", settings)

    def _save_files(self, folder: Path) -> dict[str, Any]:
        with atomic_file(folder / MODEL_FILE) as file:
            file.write(self.model)
        return {"adds_bos": self.adds_bos, "eod_id": self.eod_id, "settings": self.settings}

    @classmethod
    def _open(cls, folder: Path, saved: dict[str, Any]) -> Tokenizer:
        kept = {key: saved[key] for key in ("adds_bos", "eod_id")}
        model = (folder / MODEL_FILE).read_bytes()
        return cls(model, saved["name"], settings=saved.get("settings"), **kept)
