"""The record that a converted folder keeps of its own files, so that only those are replaced."""

import dataclasses
import hashlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_lite.runtime.atomic import write_json
from megatron_lite.runtime.errors import UserError

if TYPE_CHECKING:
    from megatron_lite.formats.checkpoint.store import Checkpoint

RECORD_FILE = ".megatron_lite.json"
RECORD_VERSION = 1
EXPORT_FOLDER = "hf"
CARD_FILE, CARD_MARK = "README.md", "Exported by megatron_lite."

WEIGHT_FILES = re.compile(
    r"(model|pytorch_model|adapter_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)
# What transformers and peft read beside the weights.
SETTINGS_FILES = (
    *("config.json", "generation_config.json", "adapter_config.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model"),
    *("added_tokens.json", "special_tokens_map.json", "tokenization_exported.py"),
)
_UNEDITED_CARD = re.compile(rf"---\n.*?---\s+# Model card\s+{CARD_MARK}\s*(\|[^\n]*\|\s*)*", re.S)
_PIECES, _PIECE_BYTES = 16, 1 << 20


@dataclass(frozen=True)
class Origin:
    """What a run's own export was made of. It holds no path, since folders get shared."""

    run: str  # a digest of the run folder's path
    checkpoint: str  # a digest of the weights and the tokenizer
    dtype: str | None
    merge_lora: bool


@dataclass(frozen=True)
class OutputRecord:
    format: str  # hf, native or megatron
    files: dict[str, str | None]  # each one's digest, or None if an edit would not show
    origin: Origin | None = None

    def is_as_written(self, folder: Path, name: str) -> bool:
        path = folder / name
        known = self.files.get(name)
        return bool(known) and path.is_file() and not path.is_symlink() and _digest(path) == known


def run_digest(run_folder: Path) -> str:
    return hashlib.sha256(os.fsencode(run_folder.resolve())).hexdigest()


def origin_of(checkpoint: "Checkpoint", dtype: str | None, merge_lora: bool) -> Origin:
    sums = [checkpoint.manifest.files[name] for name in checkpoint.files(with_optimizer=False)]
    content = json.dumps([checkpoint.progress.iteration, sums], sort_keys=True).encode()
    run = run_digest(checkpoint.path.parent)
    return Origin(run, hashlib.sha256(content).hexdigest(), dtype, merge_lora)


def files_in(folder: Path) -> list[str]:
    """At any depth, without the record. A link counts as a file, and is not followed."""
    found = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted({path.relative_to(folder).as_posix() for path in found} - {RECORD_FILE})


def write_record(folder: Path, format: str, origin: Origin | None) -> None:
    record = OutputRecord(
        format, {name: _digest(folder / name) for name in files_in(folder)}, origin
    )
    write_json(folder / RECORD_FILE, {"version": RECORD_VERSION, **dataclasses.asdict(record)})


def read_record(folder: Path) -> OutputRecord | None:
    """None if nothing shows that we wrote the folder."""
    try:
        saved = json.loads((folder / RECORD_FILE).read_bytes())
        if saved["version"] > RECORD_VERSION:
            raise UserError(f"A newer megatron_lite wrote {folder}. Upgrade.")
        origin = Origin(**saved["origin"]) if saved["origin"] else None
        return OutputRecord(saved["format"], dict(saved["files"]), origin)
    except (FileNotFoundError, NotADirectoryError):
        return _record_from_card(folder)
    except (ValueError, KeyError, TypeError):
        return None


def card_of(folder: Path) -> str:
    path = folder / CARD_FILE
    return path.read_bytes().decode(errors="replace") if path.is_file() else ""


def _record_from_card(folder: Path) -> OutputRecord | None:
    """Release 0.1.0 kept no record, but its Hugging Face folders say so in their model card."""
    card = card_of(folder)
    if CARD_MARK not in card.splitlines():
        return None
    files: dict[str, str | None] = {}
    for path in filter(Path.is_file, folder.iterdir()):
        if WEIGHT_FILES.fullmatch(path.name):
            files[path.name] = _digest(path)
        elif path.name in SETTINGS_FILES:
            files[path.name] = None
    files[CARD_FILE] = _digest(folder / CARD_FILE) if _UNEDITED_CARD.fullmatch(card) else None
    return OutputRecord("hf", files)


def _digest(path: Path) -> str:
    """Of all of a small file, and of evenly spaced pieces of a large one."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for start in range(0, size, max(size // _PIECES, _PIECE_BYTES)):
            file.seek(start)
            digest.update(file.read(_PIECE_BYTES))
    return digest.hexdigest()
