"""Open whatever --model names."""

import os
from typing import Any

import torch

from megatron_lite.backends.language_model import LanguageModel, NativeModel, TransformersModel
from megatron_lite.backends.transformers.export import load_transformers_model
from megatron_lite.backends.transformers.loading import (
    Recipe,
    decoder_start_token,
    load_base,
    without_peft,
)
from megatron_lite.backends.transformers.peft_folder import find_peft_folder
from megatron_lite.config.sections.tokenizer import TokenizerConfig
from megatron_lite.evaluation.config import LoadConfig
from megatron_lite.formats.checkpoint.pinning import pinned
from megatron_lite.formats.checkpoint.store import Checkpoint
from megatron_lite.formats.hf.continued import trained_length
from megatron_lite.formats.source import ModelSource
from megatron_lite.formats.sources import NoNativeForm, given_tokenizer, open_source
from megatron_lite.model.decoder import Decoder
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer import Tokenizer, load_tokenizer

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def load_model(config: LoadConfig) -> LanguageModel:
    if config.model is None:
        raise UserError("--model is required: a run folder, or a Hugging Face id or folder.")
    device, dtype = _device(config.device), DTYPES[config.dtype]
    # Shapes vary, and cuDNN's attention has returned NaN with masks.
    torch.backends.cuda.enable_cudnn_sdp(False)
    trust = config.tokenizer.trust_remote_code
    tokenizer = given_tokenizer(config.tokenizer)
    try:
        source = open_source(
            config.model, tag=config.load_tag, tokenizer=tokenizer, training_state=False
        )
    except NoNativeForm:
        network, tokenizer = _load_pretrained(config.model, tokenizer, dtype, trust)
        return _wrap(config.model, network, tokenizer, device)

    with pinned(source) as source:
        tokenizer = tokenizer or source.tokenizer()
        if tokenizer is None:
            raise UserError(f"{source.description} holds no tokenizer. Pass --tokenizer-model.")
        tokenizer = tokenizer.trusting(trust)
        if isinstance(source, Checkpoint):
            source.verify(source.files(with_optimizer=False))
            if not source.native:
                network = load_transformers_model(source, trust, dtype)
                return _wrap(source.description, network, tokenizer, device)
        return _native(source, tokenizer, dtype, device)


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


def _end_tokens(tokenizer: Tokenizer, stated: int | list[int] | None) -> frozenset[int]:
    return frozenset([tokenizer.eod_id, *([stated] if isinstance(stated, int) else stated or [])])


def _native(
    source: ModelSource, tokenizer: Tokenizer, dtype: torch.dtype, device: torch.device
) -> NativeModel:
    details = source.hub_details()
    generation = details.generation_config or details.config or {}  # as transformers
    return NativeModel(
        source.description,
        Decoder(source.model_config).load(source.weight, dtype, device),
        tokenizer,
        device,
        source.model_config.vocab_size,
        trained_length(source.model_config),
        _end_tokens(tokenizer, generation.get("eos_token_id")),
    )


def _load_pretrained(
    location: str, tokenizer: Tokenizer | None, dtype: torch.dtype, trust: bool
) -> tuple[Any, Tokenizer]:
    """A transformers model, or a peft adapter on its base."""
    if adapter := find_peft_folder(location, trust):
        tokenizer = tokenizer or adapter.tokenizer()
        return adapter.load(tokenizer, dtype), tokenizer
    network = load_base(Recipe(os.path.expanduser(location)), trust, dtype)
    own = TokenizerConfig(tokenizer_model=location, trust_remote_code=trust)
    return network, tokenizer or load_tokenizer(own)


def _wrap(name: str, network: Any, tokenizer: Tokenizer, device: torch.device) -> TransformersModel:
    from transformers import GenerationConfig

    base = without_peft(network)
    stated, start = base.generation_config, decoder_start_token(base)
    # A model's own settings, such as a repetition penalty or beams, would change scores unseen.
    base.generation_config = network.generation_config = GenerationConfig(
        decoder_start_token_id=start, bos_token_id=stated.bos_token_id
    )
    return TransformersModel(
        name,
        network.to(device).eval(),
        tokenizer,
        device,
        network.get_input_embeddings().weight.shape[0],
        getattr(base.config.get_text_config(), "max_position_embeddings", None),
        _end_tokens(tokenizer, stated.eos_token_id),
        base.config.is_encoder_decoder,
    )
