"""Training a byte-level BPE tokenizer."""

import os
import re
from collections.abc import Sequence

import tokenizers
from tokenizers import pre_tokenizers

from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer.byte_level_words import WORD_PATTERN

CHAT_TOKENS = ("<|im_start|>", "<|im_end|>")  # of the built-in ChatML template
_BYTES = 256


def _word_splitter() -> pre_tokenizers.PreTokenizer:
    """Qwen2's: one token for each digit, and tokens for runs of spaces."""
    words = pre_tokenizers.Split(tokenizers.Regex(WORD_PATTERN % ""), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([words, as_bytes])


def check_vocabulary(vocab_size: int, special_tokens: Sequence[str]) -> None:
    for token in special_tokens:
        # A single word could also be learned. Text would then become the special token, and be
        # lost in decoding.
        if not re.fullmatch("[!-~]+", token) or len(_word_splitter().pre_tokenize_str(token)) < 2:
            raise UserError(
                f"--special-tokens {token!r} could be mistaken for ordinary text. Write it in "
                "ASCII, without spaces and in brackets, such as '<|pad|>'."
            )
    if vocab_size < (least := _BYTES + len(special_tokens)):
        raise UserError(
            f"--vocab-size {vocab_size} is too small for the bytes and the special tokens. "
            f"Pass at least {least}."
        )


def train(lines: list[str], vocab_size: int, special_tokens: Sequence[str], threads: int) -> str:
    """The text of a tokenizer.json. Its ids are the bytes, the merges, and the special tokens."""
    os.environ["RAYON_NUM_THREADS"] = str(threads)  # The library has no argument for it.
    built = tokenizers.Tokenizer(tokenizers.models.BPE())
    built.pre_tokenizer = _word_splitter()
    built.decoder = tokenizers.decoders.ByteLevel()
    # The trainer reserves memory for the size that it is asked for, and a merge needs a byte.
    most = _BYTES + sum(len(line.encode()) for line in lines)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=min(vocab_size - len(special_tokens), most),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    built.train_from_iterator(lines, trainer)
    built.add_special_tokens(list(special_tokens))
    if built.get_vocab_size() < vocab_size:
        raise UserError(
            f"--vocab-size {vocab_size} is too large for this text. "
            f"Pass at most {built.get_vocab_size()}, or more text."
        )
    return str(built.to_str())


def is_model(content: bytes) -> bool:
    """Whether it is a tokenizer.json with the rules that `train` gives."""
    try:
        found = tokenizers.Tokenizer.from_buffer(content).pre_tokenizer
    except ValueError:
        return False
    return found is not None and repr(found) == repr(_word_splitter())
