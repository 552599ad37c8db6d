"""Opening a saved tokenizer, and which one goes with stored weights and with stored data."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron_lite.config.options import flatten
from megatron_lite.config.sections.tokenizer import TokenizerConfig
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer.added_tokens import add_tokens
from megatron_lite.tokenizer.base import MANIFEST, MANIFEST_VERSION, Tokenizer
from megatron_lite.tokenizer.huggingface import JsonTokenizer
from megatron_lite.tokenizer.python_code import PythonTokenizer, UntrustedTokenizer
from megatron_lite.tokenizer.sentencepiece_model import SentencePieceModel
from megatron_lite.tokenizer.simple import ByteTokenizer, NullTokenizer
from megatron_lite.tokenizer.transformers_classes import NeedsTrust

logger = logging.getLogger(__name__)

_KINDS: dict[str, type[Tokenizer]] = {
    kind.kind: kind
    for kind in (ByteTokenizer, NullTokenizer, SentencePieceModel, JsonTokenizer, PythonTokenizer)
}


def is_saved_tokenizer(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def open_saved_tokenizer(folder: Path) -> Tokenizer:
    """Runs no code from the folder; see `Tokenizer.trusting`."""
    try:
        saved = json.loads((folder / MANIFEST).read_bytes())
        if saved["version"] > MANIFEST_VERSION:
            raise UserError(f"{folder} was written by a newer megatron_lite. Upgrade to read it.")
        return _KINDS[saved["kind"]]._open(folder, saved)
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"The tokenizer in {folder} is missing or damaged ({error}). "
            "Name it with --tokenizer-model."
        ) from None


def tokenizer_for_weights(
    stored: Tokenizer | None,
    given: Tokenizer | None,
    flags: TokenizerConfig,
    description: str,
    resumed: Mapping[str, Any],
) -> Tokenizer | None:
    """`given` is what `flags` name. `resumed` has the options of the run that goes on, if one does.

    Such a run keeps the ids that it began with, even if its flags would give others today.
    """
    if stored is None:
        return given
    stored = stored.trusting(flags.trust_remote_code)
    if isinstance(stored, UntrustedTokenizer):
        raise NeedsTrust(f"of {description}")
    if given is None:
        applied = resumed.get("add_tokens", ())
        return add_tokens(stored, [token for token in flags.add_tokens if token not in applied])

    options = flatten(flags) | {"trust_remote_code": resumed.get("trust_remote_code")}
    if all(resumed.get(name) == value for name, value in options.items()) and all(
        ours == theirs for ours, theirs in zip(stored.pieces(), given.pieces(), strict=False)
    ):
        stored.load_former = given.load_former  # to judge files that join the run's data
        return stored
    samples = stored.sample_texts if stored.probe == given.probe else [stored.probe]
    if given.encode_batch(samples) != (ids := stored.encode_batch(samples)):
        if given.former and given.former.encode_batch(samples) == ids:
            return given.former
        if given.encode(stored.probe) != ids[0]:
            raise UserError(
                f"The tokenizer {given.name} gives other ids than the one that {description} was "
                "trained with. Leave the tokenizer flags out to use that one."
            )
    return given


def was_read_by_auto_tokenizer(name: str) -> bool:
    """Whether version 0.1 took the tokenizer of this name from a folder or an id."""
    name = name.removesuffix(" with --add-tokens")
    needs_no_file = name in (ByteTokenizer.name, NullTokenizer.name)
    return not needs_no_file and not name.endswith((".model", ".json"))


def differing_former(tokenizer: Tokenizer, fingerprint: str | None) -> Tokenizer | None:
    """AutoTokenizer's reading of the folder, if it has this fingerprint and gives other ids."""
    former = tokenizer.former if fingerprint else None
    if former is None or former.fingerprint != fingerprint or former.pieces() != tokenizer.pieces():
        return None
    return None if former.rules_fingerprint == tokenizer.rules_fingerprint else former


def tokenizer_for_data(tokenizer: Tokenizer, fingerprint: str | None) -> Tokenizer:
    """The reading of the tokenizer's folder that made some data, so that an export matches it.

    `fingerprint` is the data's if AutoTokenizer made it, else None. The two readings can share it.
    """
    if not (former := differing_former(tokenizer, fingerprint)):
        return tokenizer
    logger.warning(
        "The data was made by AutoTokenizer's rules for %s, which differ from its own file's. "
        "Those rules are kept, also in exports. To use the file's, preprocess the text again.",
        tokenizer.name,
    )
    return former
