"""What transformers starts from: a model or a peft adapter, or the base that a checkpoint names."""

import dataclasses
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError

from megatron_lite.backends.transformers.loading import ModelRecord, load_base, read_config
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.config.sections.tokenizer import TokenizerConfig
from megatron_lite.formats.checkpoint.store import Checkpoint
from megatron_lite.formats.hf.files import ModelFiles, stamp_of
from megatron_lite.formats.source import ModelSource
from megatron_lite.runtime.errors import UserError, require
from megatron_lite.tokenizer import Tokenizer, load_tokenizer

if TYPE_CHECKING:
    import torch


class TransformersSource(ModelSource):
    """Only transformers reads it, so the backend fills in `model_config`."""

    def __init__(
        self, location: str, trust_remote_code: bool, misfit: UserError | None = None
    ) -> None:
        self.location, self.trust_remote_code = location, trust_remote_code
        self.misfit = misfit  # why our decoder cannot hold it, if that was tried
        self.files = ModelFiles(location)
        self.description = (
            location if self.files.on_hub else str(Path(self.files.location).resolve())
        )
        self.model_config = ModelConfig()

    def weight(self, name: str) -> "torch.Tensor":
        raise KeyError(f"{self.description} has no tensors under our names, such as {name}")

    def tokenizer(self) -> Tokenizer | None:
        if not self.files.has_tokenizer():
            return None
        return tokenizer_at(self.description, self.trust_remote_code)

    def record(self) -> ModelRecord:
        self.files.config()  # Refuses an adapter, and a folder with no model.
        if not self.files.on_hub:
            return ModelRecord(self.description, stamp=stamp_of(Path(self.description)))
        self.files.find("generation_config.json")  # transformers would go without a missed one.
        return ModelRecord(self.location, revision=self.files.revision)


@dataclass(frozen=True)
class PeftFolder:
    location: str
    base: ModelRecord
    trust_remote_code: bool

    def base_config(self) -> Any:
        return read_config(self.base, self.trust_remote_code)

    def tokenizer(self) -> Tokenizer:
        """Its own, or else the base's."""
        has_own = ModelFiles(self.location).find("tokenizer_config.json")
        return tokenizer_at(
            self.location if has_own else self.base.location, self.trust_remote_code
        )

    def load(self, tokenizer: Tokenizer, dtype: "torch.dtype") -> Any:
        """The PeftModel, on the host."""
        from peft import PeftModel

        base = self.base
        if tokenizer.vocab_size > self.base_config().get_text_config().vocab_size:
            base = dataclasses.replace(base, rows=tokenizer.vocab_size)  # Training added tokens.
        network = load_base(base, self.trust_remote_code, dtype)
        try:
            # By default peft only warns of tensors that find no layer, and leaves the base as is.
            with warnings.catch_warnings():
                warnings.filterwarnings("error", ".*missing adapter keys")  # before peft 0.22
                return PeftModel.from_pretrained(
                    network, self.location, torch_device="cpu", strict_adapter_check="error"
                )
        except (OSError, ValueError, RuntimeError, SafetensorError, UserWarning) as error:
            reason = " ".join(str(error).split())[:300]
            raise UserError(
                f"peft cannot put {self.location} on {base.location}: {reason}"
            ) from None


def find_peft_folder(location: str, trust_remote_code: bool) -> PeftFolder | None:
    """None for a model that is no adapter."""
    files = ModelFiles(location)
    stated = None if files.find("config.json") else files.json("adapter_config.json")
    if stated is None:
        return None
    require("peft", extra="finetune", needed_for=f"The adapter {location}")
    if not stated.get("base_model_name_or_path"):
        raise UserError(f"{location}: set base_model_name_or_path in its adapter_config.json.")
    base = ModelRecord(stated["base_model_name_or_path"], stated.get("revision"))
    return PeftFolder(files.location, base, trust_remote_code)


def tokenizer_at(location: str, trust_remote_code: bool) -> Tokenizer:
    flags = TokenizerConfig(tokenizer_model=location, trust_remote_code=trust_remote_code)
    return load_tokenizer(flags)


def stored_record(checkpoint: Checkpoint) -> ModelRecord:
    return ModelRecord.from_json(checkpoint.hub_details().transformers or {})


def record_of(checkpoint: Checkpoint) -> ModelRecord:
    """Refuses a checkpoint that needs a base folder which is gone or holds other weights."""
    record = stored_record(checkpoint)
    if record.stamp and not record.configs and stamp_of(Path(record.location)) != record.stamp:
        raise UserError(
            f"{checkpoint.description} was trained over the model in {record.location}, which "
            "is gone or has changed. Put that model back there. If it was a run's export, "
            f"`convert --input RUN --iteration N --to hf --output {record.location} --overwrite` "
            "does so."
        )
    if record.lora:
        require("peft", extra="finetune", needed_for=f"The adapters in {checkpoint.description}")
    return record


def check_names(checkpoint: Checkpoint, trained: dict[str, Any]) -> None:
    shapes = {name: list(tensor.shape) for name, tensor in trained.items()}
    saved = checkpoint.manifest.shapes
    if odd := [name for name in shapes | saved if shapes.get(name) != saved.get(name)]:
        raise UserError(
            f"{checkpoint.description} and the model that transformers builds disagree on "
            f"{odd[0]}. Use the versions of transformers and peft that the run was trained with."
        )
