"""The inside of a SentencePiece model file."""

from typing import Any

from sentencepiece import sentencepiece_model_pb2

_messages: Any = sentencepiece_model_pb2  # Its classes are made at run time.
ModelProto, TrainerSpec = _messages.ModelProto, _messages.TrainerSpec
Piece = ModelProto.SentencePiece
SPACE = "\u2581"


def bpe_merges(proto: Any) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbours that spell a piece, the best score first."""
    normal = Piece.NORMAL
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == normal}
    merges = [
        (left, right)
        for piece in scores
        for cut in range(1, len(piece))
        if (right := piece[cut:]) in scores and (left := piece[:cut]) in scores
    ]
    # Among equal scores (Llama 2's runs of spaces) the leftmost pair wins, which is the pair
    # whose left side has already grown.
    merges.sort(key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0]), -len(pair[1])))
    return merges
