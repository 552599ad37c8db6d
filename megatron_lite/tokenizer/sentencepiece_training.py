"""Training a SentencePiece model."""

import io
import re

import sentencepiece

from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer.sentencepiece_proto import ModelProto


def train(lines: list[str], vocab_size: int, model_type: str, threads: int) -> bytes:
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=model,
            vocab_size=vocab_size,
            model_type=model_type,
            num_threads=threads,
            minloglevel=2,
            # As Llama 2: nothing is normalized or unknown, and indentation gets its own tokens.
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            byte_fallback=True,
            character_coverage=0.99995,
            split_digits=True,
            allow_whitespace_only_pieces=True,
        )
    except (RuntimeError, ValueError) as error:
        if most := re.search(r"value <= (\d+)", str(error)):
            fix = f"is too large for this text. Pass at most {most[1]}, or more text"
        elif least := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
            fix = f"is too small for this text's characters. Pass at least {least[1]}"
        else:
            raise UserError(f"SentencePiece could not learn from this text: {error}") from None
        raise UserError(f"--vocab-size {vocab_size} {fix}.") from None
    return _with_exact_scores(model.getvalue())


def _with_exact_scores(model: bytes) -> bytes:
    """Unigram scores rounded so that their sums are exact. Otherwise SentencePiece, in float32,
    and Hugging Face, in float64, break ties such as 4+1 against 1+4 spaces differently.
    """
    proto = ModelProto.FromString(model)
    for piece in proto.pieces:
        piece.score = round(piece.score * 16) / 16
    return proto.SerializeToString()
