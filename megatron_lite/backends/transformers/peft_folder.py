"""An adapter as peft saves it, in a folder or on the hub, and the base that it names."""

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError

from megatron_lite.backends.transformers.loading import Recipe, load_base, read_config
from megatron_lite.backends.transformers.source import tokenizer_at
from megatron_lite.formats.hf.files import ModelFiles
from megatron_lite.runtime.errors import UserError, require
from megatron_lite.tokenizer import Tokenizer

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class PeftFolder:
    location: str
    base: Recipe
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
            return PeftModel.from_pretrained(
                network, self.location, torch_device="cpu", strict_adapter_check="error"
            )
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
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
    base = Recipe(stated["base_model_name_or_path"], stated.get("revision"))
    return PeftFolder(files.location, base, trust_remote_code)
