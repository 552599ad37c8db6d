"""Open whatever --model names."""

import torch

from megatron_lite.backends.choice import backend_for, open_for_inference
from megatron_lite.backends.interface import LoadOptions
from megatron_lite.backends.language_model import LanguageModel
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.evaluation.config import LoadConfig
from megatron_lite.formats.checkpoint.store import pinned
from megatron_lite.formats.exporting import verify_checksums
from megatron_lite.formats.sources import given_tokenizer
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer import Tokenizer

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def load_model(
    config: LoadConfig, tokenizer: Tokenizer | None = None, architecture: ModelConfig | None = None
) -> LanguageModel:
    """`architecture` replaces the stored one, as in a run that goes on with these weights."""
    if config.model is None:
        raise UserError("--model is required: a run folder, or a Hugging Face id or folder.")
    device, dtype = _device(config.device), DTYPES[config.dtype]
    # Shapes vary, and cuDNN's attention has returned NaN with masks.
    torch.backends.cuda.enable_cudnn_sdp(False)
    trust = config.tokenizer.trust_remote_code
    tokenizer = tokenizer or given_tokenizer(config.tokenizer)
    source = open_for_inference(
        config.model, trust, tag=config.load_tag, tokenizer=tokenizer, training_state=False
    )
    with pinned(source) as held:
        verify_checksums(held)
        return backend_for(held).load(LoadOptions(dtype, device, tokenizer, trust, architecture))


def _device(name: str | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name is None:
        return accelerator or torch.device("cpu")
    present = ["cpu"]
    if accelerator:
        numbered = (f"{accelerator.type}:{n}" for n in range(torch.accelerator.device_count()))
        present += [accelerator.type, *numbered]
    if name not in present:
        raise UserError(f"--device {name} is not on this machine, which has {', '.join(present)}.")
    return torch.device(name)
