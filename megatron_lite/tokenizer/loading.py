"""From flags, or from a checkpoint's folder, to a tokenizer."""

import json
import re
from pathlib import Path

from megatron_lite.config.tokenizer import TokenizerConfig
from megatron_lite.runtime.errors import UserError, suggest_path
from megatron_lite.tokenizer.base import MANIFEST, MANIFEST_VERSION, Tokenizer
from megatron_lite.tokenizer.huggingface import JsonTokenizer, PythonTokenizer, add_tokens
from megatron_lite.tokenizer.sentencepiece_model import MODEL_FILE, SentencePieceModel
from megatron_lite.tokenizer.simple import (
    END_OF_TEXT,
    ByteTokenizer,
    NullTokenizer,
    byte_level_form,
)

_SAVED_KINDS: dict[str, type[Tokenizer]] = {
    kind.kind: kind
    for kind in (ByteTokenizer, NullTokenizer, SentencePieceModel, JsonTokenizer, PythonTokenizer)
}
_SENTENCEPIECE_TYPES = ("Llama2Tokenizer", "GPTSentencePieceTokenizer", "SentencePieceTokenizer")
_USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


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
        tokenizer = _load_huggingface(config.tokenizer_model, config.trust_remote_code)
    return add_tokens(tokenizer, config.add_tokens)


def is_saved_tokenizer(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def open_saved_tokenizer(folder: Path) -> Tokenizer:
    try:
        saved = json.loads((folder / MANIFEST).read_bytes())
        if saved["version"] > MANIFEST_VERSION:
            raise UserError(f"{folder} was written by a newer megatron_lite. Upgrade to read it.")
        return _SAVED_KINDS[saved["kind"]]._open(folder, saved)
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"The tokenizer in {folder} is missing or damaged ({error}). "
            "Name it with --tokenizer-model."
        ) from None


def _detect_type(config: TokenizerConfig) -> str:
    if config.tokenizer_model:
        path = Path(config.tokenizer_model).expanduser()
        is_model_file = path.suffix == ".model" or (path.is_file() and path.suffix != ".json")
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
        lines = merge_path.read_text(encoding="utf-8-sig").split("\n")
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


def _load_huggingface(location: str, trust_remote_code: bool) -> Tokenizer:
    from megatron_lite.tokenizer.auto import load_auto

    path = Path(location).expanduser()
    if is_saved_tokenizer(path) and not trust_remote_code:
        return open_saved_tokenizer(path)
    if path.is_file():
        if path.suffix != ".json":
            raise UserError(
                f"{path} is not a Hugging Face folder or tokenizer.json. For a SentencePiece "
                "model, pass --tokenizer-type Llama2Tokenizer or GPTSentencePieceTokenizer."
            )
        if path.name != "tokenizer.json" or not path.with_name("tokenizer_config.json").exists():
            return _load_bare_json(path)
        path = path.parent
    elif not path.exists() and (
        path.suffix == ".json" or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", location)
    ):
        raise UserError(f"--tokenizer-model {location} does not exist.{suggest_path(path)}")
    return load_auto(str(path) if path.exists() else location, trust_remote_code=trust_remote_code)


def _load_bare_json(path: Path) -> Tokenizer:
    """A tokenizer.json does not say which token ends a document, so a usual name has to."""
    try:
        definition = path.read_text(encoding="utf-8-sig")
        added = {token["content"] for token in json.loads(definition)["added_tokens"]}
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is not a Hugging Face tokenizer.json.") from None
    end = next((token for token in _USUAL_ENDS if token in added), None)
    return JsonTokenizer(definition, {"eos_token": end}, path.name)
