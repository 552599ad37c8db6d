"""Which tokenizer to use."""

from dataclasses import dataclass
from typing import Literal

from megatron_lite.config.options import option

TokenizerType = Literal[
    "Llama2Tokenizer",
    "GPTSentencePieceTokenizer",
    "SentencePieceTokenizer",
    "GPT2BPETokenizer",
    "HFTokenizer",
    "HuggingFaceTokenizer",
    "ByteTokenizer",
    "NullTokenizer",
]


@dataclass(frozen=True)
class TokenizerConfig:
    """Tokenizer."""

    tokenizer_type: TokenizerType | None = option(
        None, "Kind of tokenizer. Left out, it follows from --tokenizer-model or --vocab-file."
    )
    tokenizer_model: str | None = option(None, "SentencePiece file, or Hugging Face id or folder.")
    vocab_file: str | None = option(None, "GPT2BPETokenizer's vocab.json.")
    merge_file: str | None = option(None, "GPT2BPETokenizer's merges.txt.")
    add_tokens: tuple[str, ...] = option((), "Strings to add to the vocabulary, one token each.")
    trust_remote_code: bool = option(False, "Let a Hugging Face repository run its own code.")

    @property
    def names_a_tokenizer(self) -> bool:
        return bool(
            self.tokenizer_type or self.tokenizer_model or self.vocab_file or self.merge_file
        )
