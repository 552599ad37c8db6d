"""Text to ids and back, with one interface for every kind of tokenizer."""

from megatron_lite.tokenizer.added_tokens import add_tokens
from megatron_lite.tokenizer.base import Tokenizer
from megatron_lite.tokenizer.hf_folder import from_hf
from megatron_lite.tokenizer.loading import load_tokenizer
from megatron_lite.tokenizer.simple import ByteTokenizer
from megatron_lite.tokenizer.stored import is_saved_tokenizer, open_saved_tokenizer

__all__ = [
    "ByteTokenizer",
    "Tokenizer",
    "add_tokens",
    "from_hf",
    "is_saved_tokenizer",
    "load_tokenizer",
    "open_saved_tokenizer",
]
