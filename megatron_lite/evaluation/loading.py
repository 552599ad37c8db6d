"""Open whatever --model names."""

from typing import Any

import torch

from megatron_lite.checkpoint.source import ModelSource
from megatron_lite.checkpoint.store import Checkpoint
from megatron_lite.config.tokenizer import TokenizerConfig
from megatron_lite.convert.hf_files import ModelFiles
from megatron_lite.convert.sources import NoNativeForm, open_source
from megatron_lite.evaluation.config import LoadConfig
from megatron_lite.evaluation.models import LanguageModel, NativeModel, TransformersModel
from megatron_lite.model.decoder import Decoder
from megatron_lite.runtime.errors import UserError, require
from megatron_lite.tokenizer import Tokenizer, load_tokenizer

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def load_model(config: LoadConfig) -> LanguageModel:
    if config.model is None:
        raise UserError("--model is required: a run folder, or a Hugging Face id or folder.")
    device, dtype = _device(config.device), DTYPES[config.dtype]
    trust = config.tokenizer.trust_remote_code
    named = config.tokenizer != TokenizerConfig(trust_remote_code=trust)
    tokenizer = load_tokenizer(config.tokenizer) if named else None
    try:
        source = open_source(
            config.model, tag=config.load_tag, tokenizer=tokenizer, training_state=False
        )
    except NoNativeForm:
        network, tokenizer = _load_pretrained(config.model, tokenizer, dtype, trust)
        return _wrap(config.model, network.to(device), tokenizer, device)

    tokenizer = tokenizer or source.tokenizer()
    if tokenizer is None:
        raise UserError(f"{source.description} holds no tokenizer. Pass --tokenizer-model.")
    if isinstance(source, Checkpoint):
        source.verify(source.files(with_optimizer=False))
        if not source.native:
            from megatron_lite.convert.adapter import load_transformers_model

            network = load_transformers_model(source).to(device, dtype)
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
    generation = source.hub_details().get("generation_config", {})
    return NativeModel(
        source.description,
        Decoder.from_source(source, dtype, device),
        tokenizer,
        device,
        source.model_config.vocab_size,
        source.model_config.max_position_embeddings,
        _end_tokens(tokenizer, generation.get("eos_token_id")),
    )


def _load_pretrained(
    location: str, tokenizer: Tokenizer | None, dtype: torch.dtype, trust: bool
) -> tuple[Any, Tokenizer]:
    """A transformers model, or a peft adapter on its base."""
    import transformers

    files = ModelFiles(location)
    adapter = files.json("adapter_config.json")
    base = adapter.get("base_model_name_or_path") if adapter else location
    if not base:
        raise UserError(f"{location}: set base_model_name_or_path in its adapter_config.json.")
    try:
        config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=trust)
        kind = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
        network, report = getattr(transformers, kind).from_pretrained(
            base, dtype=dtype, trust_remote_code=trust, output_loading_info=True
        )
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        fix = " If you trust its code, pass --trust-remote-code." * ("remote_code" in str(error))
        raise UserError(f"transformers cannot load {base}: {reason}{fix}") from None
    if missing := report["missing_keys"]:  # transformers would leave them random.
        raise UserError(f"{base} is no whole language model: it lacks {min(missing)}.")
    if tokenizer is None:
        home = location if files.find("tokenizer_config.json") else base
        tokenizer = load_tokenizer(TokenizerConfig(tokenizer_model=home, trust_remote_code=trust))
    if not adapter:
        return network, tokenizer

    require("peft", extra="finetune", needed_for=f"The adapter {location}")
    from peft import PeftModel

    # An adapter that added tokens brings their rows, and needs room for them.
    if tokenizer.vocab_size > len(network.get_input_embeddings().weight):
        network.resize_token_embeddings(tokenizer.vocab_size)
    return PeftModel.from_pretrained(network, location), tokenizer


def _wrap(name: str, network: Any, tokenizer: Tokenizer, device: torch.device) -> TransformersModel:
    from transformers import GenerationConfig

    base = network.get_base_model() if hasattr(network, "peft_config") else network
    stated = base.generation_config
    # A model's own settings, such as a repetition penalty or beams, would change scores unseen.
    base.generation_config = network.generation_config = GenerationConfig(
        decoder_start_token_id=stated.decoder_start_token_id, bos_token_id=stated.bos_token_id
    )
    return TransformersModel(
        name,
        network.eval(),
        tokenizer,
        device,
        network.get_input_embeddings().weight.shape[0],
        getattr(base.config.get_text_config(), "max_position_embeddings", None),
        _end_tokens(tokenizer, stated.eos_token_id),
        base.config.is_encoder_decoder,
    )
