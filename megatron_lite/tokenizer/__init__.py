"""Text to ids and back, with one interface for every kind of tokenizer."""

from megatron_lite.tokenizer.base import Tokenizer
from megatron_lite.tokenizer.huggingface import add_tokens, from_hf
from megatron_lite.tokenizer.loading import load_tokenizer, open_saved_tokenizer
from megatron_lite.tokenizer.simple import ByteTokenizer

__all__ = [
    "ByteTokenizer",
    "Tokenizer",
    "add_tokens",
    "from_hf",
    "load_tokenizer",
    "open_saved_tokenizer",
]
