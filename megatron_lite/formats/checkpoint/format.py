"""The files of a checkpoint and its manifest. docs/checkpoints.md describes them."""

import dataclasses
import hashlib
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron_lite.data.history import StepHistory
from megatron_lite.formats.source import HubDetails, Progress, SavedOptimizer, StageSpan
from megatron_lite.runtime.atomic import write_json
from megatron_lite.runtime.errors import UserError

FORMAT_VERSION = 2
MANIFEST = "checkpoint.json"
INDEX = "index.json"
ROLLING_MARK = "rolling"  # beside the manifest and not in it, so that a user may delete it
KEEP_MARK = "keep"  # which a user adds, so that the run never deletes the checkpoint
OPTIMIZER_FOLDER = "optimizer"
TOKENIZER_FOLDER = "tokenizer"
WEIGHTS_FOLDER = "weights"


class DamagedCheckpoint(UserError):
    def __init__(self, path: Path, reason: str) -> None:
        message = f"is damaged: {reason}. Restore it, or use an earlier one."
        if not os.path.lexists(path):
            message = (
                "was removed while it was read, as when a run that is still training prunes it. "
                "Run the command again on a newer one, or on a copy."
            )
        super().__init__(f"The checkpoint {path} {message}")
        self.path, self.reason = path, reason


@dataclass(frozen=True)
class Manifest:
    config: dict[str, Any]  # the run's options, or just the model's
    progress: Progress
    shapes: dict[str, list[int]] = field(default_factory=dict)
    optimizer: SavedOptimizer | None = None
    native: bool = True  # False: the tensors are a transformers model's, or its adapters
    hub_details: HubDetails = field(default_factory=HubDetails)
    files: dict[str, dict[str, Any]] = field(default_factory=dict)  # path -> bytes, sha256
    version: int = FORMAT_VERSION  # of the format that it was read from

    @property
    def has_index(self) -> bool:
        """Version 1 has none, so only its files have checksums, and not its tensors."""
        return INDEX in self.files


def folder_name(iteration: int) -> str:
    return f"iter_{iteration:07d}"


def folder_of(optimizer_key: str | None) -> str:
    return WEIGHTS_FOLDER if optimizer_key is None else f"{OPTIMIZER_FOLDER}/{optimizer_key}"


def file_of(part: int, optimizer_key: str | None) -> str:
    """A part is what one rank wrote, or what a conversion held in memory at one time."""
    return f"{folder_of(optimizer_key)}/part_{part:05d}.safetensors"


def describe_file(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        checksum = hashlib.file_digest(file, "sha256").hexdigest()
    return {"bytes": path.stat().st_size, "sha256": checksum}


def write_manifest(folder: Path, manifest: Manifest) -> None:
    content = {"format_version": FORMAT_VERSION, **dataclasses.asdict(manifest)}
    del content["version"]
    content["progress"]["history"] = str(manifest.progress.history)
    content["hub_details"] = manifest.hub_details.to_json()
    write_json(folder / MANIFEST, {**content, "sha256": _checksum(content)})


def read_manifest(folder: Path) -> Manifest:
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
    except FileNotFoundError:
        raise DamagedCheckpoint(folder, f"{MANIFEST} is missing") from None
    except ValueError:
        content = None
    if not isinstance(content, dict):
        raise DamagedCheckpoint(folder, f"{MANIFEST} cannot be read")
    version = content.pop("format_version", None)
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(
            f"{folder} has checkpoint format {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade megatron_lite."
        )
    if content.pop("sha256", None) != _checksum({"format_version": version, **content}):
        raise DamagedCheckpoint(folder, f"{MANIFEST} does not match its checksum")
    progress, optimizer = content.pop("progress"), content.pop("optimizer")
    progress["recent_grad_norms"] = tuple(progress["recent_grad_norms"])
    progress["averaged"] = tuple(progress.get("averaged", ()))
    progress["stage"] = StageSpan(**progress["stage"]) if progress.get("stage") else None
    progress["history"] = _read_history(progress, content["config"])
    return Manifest(
        progress=Progress(**progress),
        optimizer=optimizer and SavedOptimizer(**optimizer),
        hub_details=HubDetails(**content.pop("hub_details")),
        version=version,
        **content,
    )


def _read_history(progress: dict[str, Any], config: dict[str, Any]) -> StepHistory:
    end = progress["iteration"], progress["consumed_samples"]
    if "history" in progress or not progress["data"]:
        return StepHistory.parse(progress.get("history", ""), *end)
    # Version 1 kept the batch sizes in a blend's state, and for examples only the last launch's.
    last = [0, config["global_batch_size"], *config["rampup_batch_size"]]
    return StepHistory.from_batch_sizes(progress["data"].get("batch_sizes", [last]), *end)


def _checksum(content: dict[str, Any]) -> str:
    as_read_back = json.loads(json.dumps(content))
    return hashlib.sha256(json.dumps(as_read_back, sort_keys=True).encode()).hexdigest()
