"""A byte-level tokenizer.json, such as GPT-2's, Qwen's or Llama 3's, behind the word cache."""

import copy
import json
from typing import Any

from megatron_lite.tokenizer.word_cache import SEPARATOR, WordCache

# In these patterns, as in ByteLevel's own, no match has a space after a character other than white
# space, none looks behind, and only one that ends in white space looks ahead.
WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPLITS = [
    {
        "type": "Split",
        "pattern": {"Regex": WORD_PATTERN % digits},
        "behavior": "Isolated",
        "invert": False,
    }
    for digits in ("", "{1,3}")
]


def _splits_into_words(definition: str) -> bool:
    parsed = json.loads(definition)
    splitter = parsed.get("pre_tokenizer") or {}
    *steps, last = splitter.get("pretokenizers") or [splitter]
    return (
        parsed.get("normalizer") in (None, {"type": "NFC"})  # NFC joins nothing to a later space.
        and last.get("type") == "ByteLevel"
        and not last["add_prefix_space"]
        and all(step in _SPLITS or step["type"] == "Digits" for step in steps)
        and (last.get("use_regex", True) or any(step in _SPLITS for step in steps))
        and all(map(_stays_in_its_word, parsed["added_tokens"]))
    )


def _stays_in_its_word(token: dict[str, Any]) -> bool:
    looks_around = token["lstrip"] or token["rstrip"] or token["single_word"]
    return not {" ", SEPARATOR} & set(token["content"]) and (token["special"] or not looks_around)


def word_cache(definition: str, encoder: Any) -> WordCache | None:
    if not _splits_into_words(definition):
        return None
    of_words = copy.copy(encoder)
    of_words.encode_special_tokens = encoder.encode_special_tokens
    of_words.add_tokens([SEPARATOR])

    def encode(texts: list[str]) -> list[list[int]]:
        return [row.ids for row in of_words.encode_batch_fast(texts, add_special_tokens=False)]

    return WordCache(encode, of_words.token_to_id(SEPARATOR))
