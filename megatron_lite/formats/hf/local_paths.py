"""The files of an export as they are uploaded: without the paths of the machine that made them."""

import json
import re
from pathlib import Path
from typing import Any

_PATH_KEY = re.compile(r"(.*_)?(path|file|dir)")
_HUB_CACHE = re.compile(r"/models--([^/]+)/snapshots/([0-9a-f]{40})/?$")
_BASE_KEY = "base_model_name_or_path"


def without_local_paths(path: Path) -> bytes | Path:
    """The file's content without them, or the file itself if it has none."""
    if path.name.endswith("config.json"):
        stated = json.loads(path.read_bytes())
        clean = _clean(stated)
        if isinstance(stated, dict) and (cached := _HUB_CACHE.search(str(stated.get(_BASE_KEY)))):
            clean |= {_BASE_KEY: cached[1].replace("--", "/"), "revision": cached[2]}
        return path if clean == stated else json.dumps(clean, indent=2).encode() + b"\n"
    return _clean_sentencepiece(path) if path.suffix == ".model" else path


def _clean(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    # transformers sets these two anew on loading. They may be relative, and look like a hub id.
    kept = {key: item for key, item in value.items() if key.lstrip("_") != "name_or_path"}
    return {key: None if _is_local(key, item) else _clean(item) for key, item in kept.items()}


def _is_local(key: str, value: Any) -> bool:
    if not (isinstance(value, str) and _PATH_KEY.fullmatch(key)):
        return False
    # We record a local base by its absolute path, so any other name is a hub id.
    return value.startswith(("/", "~", ".")) if key == _BASE_KEY else "/" in value


def _clean_sentencepiece(path: Path) -> bytes | Path:
    """SentencePiece's trainer stores where its corpus and its output were."""
    from megatron_lite.tokenizer.sentencepiece_proto import ModelProto

    model = ModelProto.FromString(path.read_bytes())
    size = model.ByteSize()
    model.trainer_spec.ClearField("input")
    model.trainer_spec.ClearField("model_prefix")
    return path if model.ByteSize() == size else model.SerializeToString()
