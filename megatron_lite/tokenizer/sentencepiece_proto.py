"""The inside of a SentencePiece model file."""

from typing import Any

from sentencepiece import sentencepiece_model_pb2

_messages: Any = sentencepiece_model_pb2  # Its classes are made at run time.
ModelProto, TrainerSpec = _messages.ModelProto, _messages.TrainerSpec
Piece = ModelProto.SentencePiece
SPACE = "\u2581"
