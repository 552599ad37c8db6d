"""Which tokenizer to use."""

from dataclasses import dataclass

from megatron_lite.config.options import option


@dataclass(frozen=True)
class TokenizerConfig:
    """Tokenizer."""

    tokenizer_type: str | None = option(None, "Kind of tokenizer.")
    tokenizer_model: str | None = option(None, "SentencePiece file, or Hugging Face id or folder.")
    vocab_file: str | None = option(None, "GPT2BPETokenizer's vocab.json.")
    merge_file: str | None = option(None, "GPT2BPETokenizer's merges.txt.")
    trust_remote_code: bool = option(False, "Let a Hugging Face repository run its own code.")
