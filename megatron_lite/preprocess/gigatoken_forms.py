"""A tokenizer as the tokenizer.json that gigatoken understands."""

from typing import Any

import orjson

from megatron_lite.tokenizer import ByteTokenizer
from megatron_lite.tokenizer.huggingface import JsonTokenizer
from megatron_lite.tokenizer.sentencepiece_model import SentencePieceModel

_PREFIX = {"type": "Prepend", "prepend": "\u2581"}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}


def load_gigatoken(tokenizer: SentencePieceModel | JsonTokenizer) -> tuple[Any, list[int]]:
    """gigatoken's tokenizer, and the ids that show it cannot be trusted with a text."""
    import gigatoken

    if isinstance(tokenizer, SentencePieceModel):
        definition = _from_sentencepiece(tokenizer.model)
        suspect = []
    else:
        definition = orjson.loads(tokenizer.definition)
        _restate_our_export(definition)
        suspect = _add_missing_bytes(definition["model"], tokenizer.vocab_size)
    suspect += [token["id"] for token in definition["added_tokens"]]
    return gigatoken.Tokenizer.from_json(orjson.dumps(definition)), suspect


def _from_sentencepiece(model: bytes) -> dict[str, Any]:
    """gigatoken's own conversion takes twice as long, and every run would wait for it."""
    from megatron_lite.tokenizer.sentencepiece_proto import ModelProto, Piece, bpe_merges

    proto = ModelProto.FromString(model)
    trainer, spec = proto.trainer_spec, proto.normalizer_spec
    if trainer.model_type != trainer.BPE or not trainer.byte_fallback:
        raise ValueError("it takes only BPE models with byte fallback")
    if spec.precompiled_charsmap or spec.remove_extra_whitespaces:
        raise ValueError("the two normalize text differently, too rarely for a sample to show")
    plain = (Piece.NORMAL, Piece.BYTE)
    matching = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    steps = [_PREFIX, _MARK_SPACES] if spec.add_dummy_prefix else [_MARK_SPACES]
    return {
        "added_tokens": [
            {"id": id_, "content": piece.piece, **matching}
            for id_, piece in enumerate(proto.pieces)
            if piece.type not in plain
        ],
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {piece.piece: id_ for id_, piece in enumerate(proto.pieces)},
            "merges": bpe_merges(proto),
        },
    }


def _restate_our_export(definition: dict[str, Any]) -> None:
    """The two are the same for any text that holds no added token."""
    steps = (definition.get("pre_tokenizer") or {}).get("pretokenizers", [])
    if [step.get("replacement") for step in steps] == [" ", "\u2581"]:
        definition["normalizer"]["normalizers"].insert(0, _PREFIX)
        definition["pre_tokenizer"] = None


def _add_missing_bytes(model: dict[str, Any], first_free_id: int) -> list[int]:
    """gigatoken insists on all 256 bytes, and SmolLM2 lacks a few."""
    if model["type"] != "BPE" or model.get("byte_fallback"):
        return []
    missing = [byte for byte in ByteTokenizer().pieces()[:256] if byte not in model["vocab"]]
    ids = list(range(first_free_id, first_free_id + len(missing)))
    model["vocab"] |= dict(zip(missing, ids, strict=True))
    return ids
