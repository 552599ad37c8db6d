"""A SentencePiece BPE model behind the word cache.

BPE only joins neighbours that spell a piece. If no piece has a space after another character, no
join crosses the start of a word, so a text's ids are those of its words.
"""

from collections.abc import Callable
from typing import Any

from sentencepiece import SentencePieceProcessor

from megatron_lite.tokenizer.sentencepiece_proto import SPACE, ModelProto, Piece, TrainerSpec
from megatron_lite.tokenizer.word_cache import SEPARATOR, WordCache


def _splits_into_words(proto: Any) -> bool:
    pieces = [piece.piece for piece in proto.pieces]
    return (
        proto.trainer_spec.model_type == TrainerSpec.BPE
        and not proto.trainer_spec.treat_whitespace_as_suffix
        and proto.normalizer_spec.escape_whitespaces
        and SPACE in pieces  # An unknown space would join other unknown characters in one token.
        and not any(" " in piece or SPACE in piece.lstrip(SPACE) for piece in pieces)
        and not any(SEPARATOR in piece and piece != SEPARATOR for piece in pieces)
    )


def word_cache(proto: Any, processor: Any) -> WordCache | None:
    if not _splits_into_words(proto):
        return None
    of_words = _processor_of_words(proto)
    return WordCache(
        lambda texts: list(map(of_words.encode, texts)),
        of_words.piece_to_id(SEPARATOR),
        _normalizer(proto, processor),
    )


def _normalizer(proto: Any, processor: Any) -> Callable[[str], str]:
    """To the text that BPE starts from, but with plain spaces."""
    spec = proto.normalizer_spec
    if spec.precompiled_charsmap or spec.remove_extra_whitespaces:
        return lambda text: processor.normalize(text).replace(SPACE, " ")
    prefix = " " if spec.add_dummy_prefix else ""
    return lambda text: text and prefix + text.replace(SPACE, " ")


def _processor_of_words(original: Any) -> Any:
    """It takes text that is normalized already, and joins nothing to the separator."""
    proto = ModelProto(pieces=original.pieces, trainer_spec=original.trainer_spec)
    proto.normalizer_spec.add_dummy_prefix = proto.normalizer_spec.remove_extra_whitespaces = False
    present = next((piece for piece in proto.pieces if piece.piece == SEPARATOR), None)
    (present or proto.pieces.add(piece=SEPARATOR)).type = Piece.USER_DEFINED
    return SentencePieceProcessor(model_proto=proto.SerializeToString())
