"""From flags, or from a checkpoint's folder, to a tokenizer."""

import json
import re
from pathlib import Path

from megatron_lite.config.sections.tokenizer import TokenizerConfig
from megatron_lite.runtime.errors import UserError, suggest_path
from megatron_lite.runtime.text_file import decode_text
from megatron_lite.tokenizer.added_tokens import add_tokens
from megatron_lite.tokenizer.base import JSON_FILE, SETTINGS_FILE, Tokenizer
from megatron_lite.tokenizer.hf_folder import load_folder
from megatron_lite.tokenizer.huggingface import JsonTokenizer, usual_end
from megatron_lite.tokenizer.python_code import UntrustedTokenizer
from megatron_lite.tokenizer.sentencepiece_model import MODEL_FILE, SentencePieceModel
from megatron_lite.tokenizer.simple import (
    END_OF_TEXT,
    ByteTokenizer,
    NullTokenizer,
    byte_level_form,
)
from megatron_lite.tokenizer.stored import is_saved_tokenizer, open_saved_tokenizer
from megatron_lite.tokenizer.transformers_classes import NeedsTrust

_SENTENCEPIECE_TYPES = ("Llama2Tokenizer", "GPTSentencePieceTokenizer", "SentencePieceTokenizer")


def load_tokenizer(config: TokenizerConfig, vocab_size: int = 0) -> Tokenizer:
    """`vocab_size` is --vocab-size, which only NullTokenizer reads."""
    kind = config.tokenizer_type or _detect_type(config)
    tokenizer: Tokenizer
    if kind == "ByteTokenizer":
        if config.tokenizer_model:
            raise UserError(
                "ByteTokenizer reads no --tokenizer-model. Drop that flag, or pass the "
                "--tokenizer-type that goes with it."
            )
        tokenizer = ByteTokenizer()
    elif kind == "NullTokenizer":
        if not vocab_size:
            raise UserError("NullTokenizer needs --vocab-size.")
        tokenizer = NullTokenizer(vocab_size)
    elif kind == "GPT2BPETokenizer":
        tokenizer = _load_gpt2(config.vocab_file, config.merge_file)
    elif not config.tokenizer_model:
        raise UserError(f"--tokenizer-type {kind} needs --tokenizer-model.")
    elif kind in _SENTENCEPIECE_TYPES:
        tokenizer = _load_sentencepiece(Path(config.tokenizer_model).expanduser(), kind)
    else:
        tokenizer = open_huggingface(config.tokenizer_model, config.trust_remote_code)
        if isinstance(tokenizer, UntrustedTokenizer):
            raise NeedsTrust(config.tokenizer_model)
    return add_tokens(tokenizer, config.add_tokens)


def _detect_type(config: TokenizerConfig) -> str:
    if config.tokenizer_model:
        path = Path(config.tokenizer_model).expanduser()
        is_model_file = path.suffix.lower() == ".model" or (
            path.is_file() and path.suffix.lower() != ".json"
        )
        return "Llama2Tokenizer" if is_model_file else "HFTokenizer"
    if config.vocab_file or config.merge_file:
        return "GPT2BPETokenizer"
    raise UserError(
        "No tokenizer is named. Pass --tokenizer-model with a SentencePiece file or a Hugging "
        "Face id or folder, or --tokenizer-type ByteTokenizer, which needs no file."
    )


def _load_sentencepiece(path: Path, kind: str) -> Tokenizer:
    path = path / MODEL_FILE if path.is_dir() else path
    if not path.is_file():
        raise UserError(
            f"--tokenizer-model {path} does not exist.{suggest_path(path)} "
            f"{kind} needs a model file."
        )
    tokenizer = SentencePieceModel(path.read_bytes(), path.name, adds_bos=kind == "Llama2Tokenizer")
    if kind == "SentencePieceTokenizer":
        return tokenizer.with_megatron_tokens()
    if tokenizer.eod_id < 0:
        raise UserError(
            f"{path} has no EOS token to end documents with. "
            "--tokenizer-type SentencePieceTokenizer adds one."
        )
    return tokenizer


def _load_gpt2(vocab_file: str | None, merge_file: str | None) -> Tokenizer:
    if not vocab_file or not merge_file:
        raise UserError("GPT2BPETokenizer needs both --vocab-file and --merge-file.")
    vocab_path, merge_path = Path(vocab_file).expanduser(), Path(merge_file).expanduser()
    for flag, path in (("--vocab-file", vocab_path), ("--merge-file", merge_path)):
        if not path.is_file():
            raise UserError(f"{flag} {path} does not exist.{suggest_path(path)}")
    try:
        vocabulary = json.loads(vocab_path.read_bytes())
        lines = decode_text(merge_path.read_bytes(), merge_path).split("\n")
        merges = [tuple(line.split()) for line in lines if line and not line.startswith("#version")]
        definition = byte_level_form(vocabulary, merges, split_words=True)
    except Exception as error:  # The tokenizers library raises no narrower type.
        raise UserError(
            f"{vocab_file} and {merge_file} are not a vocab.json and its merges.txt: {error}"
        ) from None
    if END_OF_TEXT not in vocabulary:
        raise UserError(f"--vocab-file {vocab_file} has no {END_OF_TEXT} to end documents with.")
    settings = {"bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT}
    return JsonTokenizer(definition, settings, vocab_path.name)


def open_huggingface(location: str, trust_remote_code: bool = False) -> Tokenizer:
    """An UntrustedTokenizer, if it needs code that is not trusted."""
    path = Path(location).expanduser()
    if is_saved_tokenizer(path):
        return open_saved_tokenizer(path).trusting(trust_remote_code)
    if path.is_file():
        if path.suffix.lower() != ".json":
            raise UserError(
                f"{path} is not a Hugging Face folder or tokenizer.json. For a SentencePiece "
                "model, pass --tokenizer-type Llama2Tokenizer or GPTSentencePieceTokenizer."
            )
        if path.name != JSON_FILE or not path.with_name(SETTINGS_FILE).exists():
            return _load_bare_json(path)
        path = path.parent
    elif not path.exists() and (
        path.suffix.lower() == ".json" or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", location)
    ):
        raise UserError(f"--tokenizer-model {location} does not exist.{suggest_path(path)}")
    return load_folder(
        str(path) if path.exists() else location, trust_remote_code=trust_remote_code
    )


def _load_bare_json(path: Path) -> Tokenizer:
    try:
        definition = decode_text(path.read_bytes(), path)
        added = {token["content"] for token in json.loads(definition)["added_tokens"]}
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is not a Hugging Face tokenizer.json: {error!r}") from None
    return JsonTokenizer(definition, {"eos_token": usual_end(added)}, path.name)
