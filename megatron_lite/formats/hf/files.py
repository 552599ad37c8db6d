"""The files of a Hugging Face model, in a folder or on the hub. Each is fetched when asked for."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron_lite.families.registry import NoNativeForm
from megatron_lite.formats.tensor_files.safetensors import index_safetensors
from megatron_lite.formats.tensor_files.stored import StoredTensor, damaged
from megatron_lite.formats.tensor_files.torch_reader import load_torch_file
from megatron_lite.runtime.errors import UserError, counted, listed
from megatron_lite.runtime.hub import optional_file, pinned_commits, refuse_if_gated

_STAMPED_BYTES = 1 << 20
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def is_hub_id(location: str) -> bool:
    return not Path(location).exists() and bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", location))


class ModelFiles:
    def __init__(self, location: str, revision: str | None = None) -> None:
        self.location = os.path.expanduser(location)
        self.on_hub = is_hub_id(location)
        self.revision = revision  # the hub's commit, once a file is fetched

    def find(self, name: str) -> Path | None:
        if self.on_hub:
            return self._fetch(name)
        path = Path(self.location, name)
        return path if path.is_file() else None

    def _fetch(self, name: str) -> Path | None:
        from huggingface_hub import is_offline_mode

        self.revision = self.revision or pinned_commits().get(self.location)
        try:
            path = optional_file(self.location, name, self.revision)
            if path is None and not self.revision and is_offline_mode():
                raise UserError("offline mode is on")
        except Exception as error:  # The client passes on the errors of its HTTP library.
            if isinstance(error, OSError) and error.errno:  # such as a full disk
                raise
            refuse_if_gated(self.location, error)
            reason = (str(error).strip() or repr(error)).splitlines()[0]
            raise UserError(
                f"{self.location} is no folder here, and its {name} cannot be had from the "
                f"Hugging Face hub or its local cache ({reason}). Check the name; for a private "
                "model run `hf auth login`; for a machine that is offline, first run "
                f"`hf download {self.location}`."
            ) from None
        # All files come from the commit that the first came from, even if the branch moves.
        if path and not self.revision:
            self.revision = pinned_commits()[self.location] = path.parent.name
        return path

    def json(self, name: str) -> dict[str, Any] | None:
        path = self.find(name)
        if path is None:
            return None
        try:
            value = json.loads(path.read_bytes())
        except ValueError as error:
            raise UserError(f"{path} is not valid JSON: {error}.") from None
        if not isinstance(value, dict):
            raise UserError(f"{path} should hold a JSON object.")
        return value

    def config(self) -> dict[str, Any]:
        if (stated := self.json("config.json")) is not None:
            return stated
        if self.find("adapter_config.json"):
            raise NoNativeForm(
                f"{self.location} is a LoRA adapter. Make it a model with convert --to hf "
                "--merge-lora, or go on training from its run's folder with --load."
            )
        raise UserError(f"{self.location} has no config.json, so it is no Hugging Face model.")

    def has_tokenizer(self) -> bool:
        names = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model")
        return any(map(self.find, (*names, "vocab.json", "spiece.model")))

    def identity(self) -> dict[str, str | None]:
        """What finds these very files again. The config must have been read."""
        if self.on_hub:
            return {"location": self.location, "revision": self.revision, "stamp": None}
        folder = Path(self.location).resolve()
        return {"location": str(folder), "revision": None, "stamp": stamp_of(folder)}

    def tensor_names(self) -> list[str]:
        """Without a download of the weights. Where there are none, `tensors` says so."""
        if not self.on_hub and any(map(self.find, _WEIGHTS)):
            return list(self.tensors())
        for name in _WEIGHTS:
            if index := self.json(f"{name}.index.json"):
                return list(index.get("weight_map") or ())
        return self._names_on_hub() if self.on_hub else []

    def _names_on_hub(self) -> list[str]:
        import huggingface_hub as hub

        place = self.location, _WEIGHTS[0]
        if isinstance(path := hub.try_to_load_from_cache(*place, revision=self.revision), str):
            return list(index_safetensors(Path(path)))
        try:
            return list(hub.parse_safetensors_file_metadata(*place, revision=self.revision).tensors)
        except Exception:  # `tensors` explains it, and refuses any tensor that was missed here.
            return []

    def tensors(self) -> Mapping[str, StoredTensor]:
        """Every stored tensor by its name. This is what downloads the weights."""
        for name in _WEIGHTS:
            if path := self.find(name):
                return _index(path)
            if index := self.json(f"{name}.index.json"):
                return self._sharded(index.get("weight_map") or {})
        raise UserError(
            f"{self.location} has no weights{' that can be fetched' * self.on_hub}: neither "
            "model.safetensors nor pytorch_model.bin, nor an index of their shards."
        )

    def _sharded(self, weight_map: dict[str, str]) -> dict[str, StoredTensor]:
        names = sorted(set(map(str, weight_map.values())))
        paths = {name: self.find(name) if Path(name).name == name else None for name in names}
        if missing := [name for name, path in paths.items() if path is None]:
            raise UserError(
                f"{self.location} is missing {counted(len(missing), 'shard')} of its index: "
                f"{listed(missing)}. Copy or download the model again."
            )
        tensors: dict[str, StoredTensor] = {}
        for path in filter(None, paths.values()):
            for name, tensor in _index(path).items():
                if name not in tensors or weight_map.get(name) == path.name:
                    tensors[name] = tensor
        return tensors


def stamp_of(folder: Path) -> str:
    """Tells one model's weight files from another's, without reading all of them."""
    stamp = hashlib.sha256()
    for path in sorted([*folder.glob("model*.safetensors"), *folder.glob("pytorch_model*.bin")]):
        with path.open("rb") as file:
            for eighth in range(8):
                file.seek(path.stat().st_size * eighth // 8)
                stamp.update(file.read(_STAMPED_BYTES))
    return stamp.hexdigest()[:16]


def _index(path: Path) -> Mapping[str, StoredTensor]:
    if path.suffix == ".safetensors":
        return index_safetensors(path)
    saved = load_torch_file(path)
    if not isinstance(saved, dict) or not all(isinstance(t, StoredTensor) for t in saved.values()):
        raise damaged(path, "it is not a table of tensors")
    return saved
