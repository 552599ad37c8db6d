"""The tokenizer of an exported model: AutoTokenizer gives training's ids, or nothing is written."""

import json
import tempfile
from pathlib import Path
from typing import Any

from megatron_lite.runtime.atomic import write_json, write_text
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer.base import JSON_FILE, SETTINGS_FILE, Tokenizer
from megatron_lite.tokenizer.python_code import PythonTokenizer
from megatron_lite.tokenizer.sentencepiece_model import SentencePieceModel
from megatron_lite.tokenizer.stored import open_saved_tokenizer
from megatron_lite.tokenizer.transformers_classes import load_auto
from megatron_lite.tokenizer.without_torch import call_in_child

CLASS_MODULE = "tokenization_exported"

_CLASS = '''"""Named in auto_map, this keeps AutoTokenizer from the class of the model's type.

The ids are the same with and without trust_remote_code.
"""

from transformers import {base}


class ExportedTokenizer({base}):
{body}
'''
_DECODES_BYTES = """    def convert_tokens_to_string(self, tokens):
        return self.sp_model.decode(tokens)"""


def export_tokenizer(tokenizer: Tokenizer, folder: Path) -> str:
    """Returns a line for the report. Write config.json first, since it sways the class."""
    tokenizer.save_hf(folder)
    if tokenizer.is_remote_code:
        return "Tokenizer: its own code is copied, and loads with trust_remote_code=True."
    spells_bytes = _is_decoded_as_pieces(tokenizer)
    if spells_bytes or _difference(tokenizer, folder):
        _pin_class(folder, _DECODES_BYTES if spells_bytes else "    pass")
        if difference := _difference(tokenizer, folder):
            raise UserError(
                f"{tokenizer.name} cannot be exported with this model, since AutoTokenizer would "
                f"not give training's ids: {difference}. Use another tokenizer."
            )
    line = "Tokenizer: AutoTokenizer gives the same ids as ours"
    if (folder / JSON_FILE).exists():
        return f"{line}, from the same vocabulary and rules."
    advice = " To decode bytes such as <0x0A>, it needs trust_remote_code=True." * spells_bytes
    return f"{line}, with a Python class, as no tokenizer.json gives them.{advice}"


def check_exportable(tokenizer: Tokenizer, model_type: str, *, forces_class: bool) -> None:
    """Before training, so that weeks of it do not end in an export that is refused."""
    if tokenizer.is_remote_code:
        return
    if isinstance(tokenizer, SentencePieceModel) and _is_decoded_as_pieces(tokenizer):
        raise UserError(
            f"transformers has no class that both encodes and decodes as {tokenizer.name} does, "
            f"since {tokenizer.why_no_json}. Mend the tokenizer, or pass --no-export-hf. "
            "`convert --to hf` can later write a folder that decodes with trust_remote_code=True."
        )
    has_json = not isinstance(tokenizer, PythonTokenizer) and not _lacks_json(tokenizer)
    if has_json and not forces_class:  # AutoTokenizer then reads tokenizer.json as it is.
        return
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save(Path(folder))
        if not call_in_child(try_export, folder, model_type):
            try_export(folder, model_type)


def try_export(saved: str, model_type: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_json(Path(folder, "config.json"), {"model_type": model_type})
        try:
            export_tokenizer(open_saved_tokenizer(Path(saved)), Path(folder))
        except UserError as error:
            raise UserError(f"{error} Or pass --no-export-hf.") from None


def _lacks_json(tokenizer: Tokenizer) -> bool:
    return isinstance(tokenizer, SentencePieceModel) and tokenizer.why_no_json is not None


def _is_decoded_as_pieces(tokenizer: Tokenizer) -> bool:
    """transformers' SentencePiece class shows a byte's token by its name."""
    return _lacks_json(tokenizer) and "<0x0A>" in tokenizer.pieces()


def _pin_class(folder: Path, body: str) -> None:
    """For some model types, AutoTokenizer heeds tokenizer_class only beside this."""
    settings = json.loads((folder / SETTINGS_FILE).read_bytes())
    code = _CLASS.format(base=settings["tokenizer_class"], body=body)
    write_text(folder / f"{CLASS_MODULE}.py", code)
    auto_map = {"AutoTokenizer": [f"{CLASS_MODULE}.ExportedTokenizer", None]}
    write_json(folder / SETTINGS_FILE, settings | {"auto_map": auto_map})


def _difference(tokenizer: Tokenizer, folder: Path) -> str | None:
    """How what AutoTokenizer makes of the folder departs from the tokenizer."""
    try:
        loaded = load_auto(str(folder))
    except UserError as error:
        return str(error).partition(f"{folder}: ")[2] or str(error)
    opened = f"it opens the folder as {type(loaded).__name__}"
    vocabulary = {piece: id_ for id_, piece in enumerate(tokenizer.pieces()) if piece is not None}
    if loaded.get_vocab() != vocabulary:
        return f"{opened}, with another vocabulary"
    if (folder / JSON_FILE).exists():
        rules = _rules(loaded.backend_tokenizer.to_str()) if loaded.is_fast else None
        has_our_rules = rules == _rules(tokenizer.hf_form()[0])
    else:
        stated = json.loads((folder / SETTINGS_FILE).read_bytes())["tokenizer_class"]
        has_our_rules = type(loaded).__name__ == stated
    if not has_our_rules:
        return f"{opened}, with other rules for splitting text"
    for text in tokenizer.sample_texts:
        if loaded.encode(text, add_special_tokens=False, verbose=False) != tokenizer.encode(text):
            return f"{opened}, which differs on {text[:30]!r}"
    adds_bos = loaded.encode("")[:1] == [tokenizer.bos_id]
    if adds_bos != tokenizer.adds_bos and not tokenizer.adds_eod:
        return f"{opened}, which differs in BOS"
    return None


def _rules(definition: str) -> list[Any]:
    """All of a tokenizer.json that decides a text's ids, with one spelling for what is unset."""

    def significant(part: dict[str, Any]) -> dict[str, Any]:
        return {key: v for key, v in part.items() if v not in (None, "") and key != "trim_offsets"}

    parsed = json.loads(definition, object_hook=significant)
    return [parsed.get(part) for part in ("normalizer", "pre_tokenizer", "model")]
