"""--add-tokens."""

import json
from collections.abc import Sequence

import tokenizers

from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer.base import Tokenizer
from megatron_lite.tokenizer.huggingface import JsonTokenizer
from megatron_lite.tokenizer.sentencepiece_model import SentencePieceModel


def add_tokens(tokenizer: Tokenizer, tokens: Sequence[str]) -> Tokenizer:
    """A tokenizer that finds each string in the text as one token.

    New ones follow the old ids, in order. A control token keeps its id, and stops being one.
    """
    if not tokens:
        return tokenizer
    if not all(token.strip() for token in tokens):
        raise UserError("--add-tokens was given a blank token. Remove it.")
    name = f"{tokenizer.name} with --add-tokens"
    grown: Tokenizer
    if isinstance(tokenizer, SentencePieceModel) and tokenizer.why_no_json:
        grown = tokenizer.with_symbols(tokens, name)
    else:
        grown = _add_to_json(tokenizer, tokens, name)
    if grown is not tokenizer and tokenizer.load_former:
        grown.load_former = lambda: add_tokens(tokenizer.former or tokenizer, tokens)
    return grown


def _add_to_json(tokenizer: Tokenizer, tokens: Sequence[str], name: str) -> Tokenizer:
    definition, settings = tokenizer.hf_form()
    parsed = json.loads(definition)
    present = {token["content"]: token for token in parsed["added_tokens"]}
    new = [token for token in tokens if token not in present]
    controls = [token for token in tokens if token in present and present[token]["special"]]
    if not new and not controls:
        return tokenizer
    for token in controls:
        present[token]["special"] = False
    if others := settings.get("additional_special_tokens"):
        kept = [token for token in others if token not in controls]
        settings = settings | {"additional_special_tokens": kept}
    grown = tokenizers.Tokenizer.from_str(json.dumps(parsed))
    grown.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in new])
    return JsonTokenizer(grown.to_str(), settings, name)
