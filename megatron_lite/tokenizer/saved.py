"""Opening the folder that `Tokenizer.save` wrote."""

import json
from pathlib import Path

from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer.base import MANIFEST, MANIFEST_VERSION, Tokenizer
from megatron_lite.tokenizer.huggingface import JsonTokenizer
from megatron_lite.tokenizer.python_code import PythonTokenizer
from megatron_lite.tokenizer.sentencepiece_model import SentencePieceModel
from megatron_lite.tokenizer.simple import ByteTokenizer, NullTokenizer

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
