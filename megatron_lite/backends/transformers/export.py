"""Checkpoints of transformers models and of LoRA adapters, to what transformers and peft load."""

import logging
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import GenerationConfig

from megatron_lite.backends.transformers.loading import (
    ModelRecord,
    load_base,
    load_complete,
    load_skeleton,
    no_progress_bars,
    read_config,
)
from megatron_lite.backends.transformers.source import PeftFolder, check_names, record_of
from megatron_lite.formats.checkpoint.store import Checkpoint
from megatron_lite.formats.exporting import (
    ExportOptions,
    checked_tokenizer,
    end_token_ids,
    usual_dtype,
    verify_checksums,
)
from megatron_lite.formats.hf.files import is_hub_id
from megatron_lite.formats.hf.model_card import merged_model_card, model_card
from megatron_lite.formats.output_folder import writing_folder
from megatron_lite.runtime.atomic import write_text
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.hf_export import export_tokenizer

logger = logging.getLogger(__name__)


def export_checkpoint(checkpoint: Checkpoint, output: Path, options: ExportOptions) -> list[str]:
    record, merge, trust = record_of(checkpoint), options.merge_lora, options.trust_remote_code
    if merge and not record.lora:
        raise UserError(
            f"{checkpoint.description} has no adapters to merge. Leave --merge-lora out."
        )
    verify_checksums(checkpoint)
    tokenizer = checked_tokenizer(checkpoint, options.tokenizer)
    tokenizer = tokenizer and tokenizer.trusting(trust)
    is_adapter = bool(record.lora) and not merge
    with writing_folder(output, "hf", options.overwrite, options.origin) as folder:
        if is_adapter:
            report = _write_adapter(checkpoint, record, folder, options)
            if tokenizer is not None:
                report += _write_generation_config(record, tokenizer, folder, trust)
        else:
            dtype = getattr(torch, options.dtype or usual_dtype(checkpoint) or "float32")
            network = load_trained(checkpoint, trust, dtype)
            report = _write_model(network, folder, tokenizer, trust, merged=merge)
        if tokenizer is not None:
            report.append(export_tokenizer(tokenizer, folder))
        write_text(folder / "README.md", model_card(checkpoint, None, is_adapter=is_adapter))
    return [f"Wrote {output}.", *report]


def export_merged(adapter: PeftFolder, output: Path, options: ExportOptions) -> list[str]:
    """An adapter folder and its base as one plain model, by default in fp32, which rounds least."""
    from megatron_lite.backends.transformers.lora import merge_adapters

    base = adapter.base.location
    if getattr(adapter.base_config(), "quantization_config", None):
        raise UserError(
            f"{base} is quantized, so merging would round the adapter away. Name the original "
            f"model as base_model_name_or_path in the adapter_config.json of {adapter.location}."
        )
    tokenizer = options.tokenizer or adapter.tokenizer()
    network = merge_adapters(adapter.load(tokenizer, getattr(torch, options.dtype or "float32")))
    with writing_folder(output, "hf", options.overwrite) as folder:
        report = _write_model(network, folder, tokenizer, adapter.trust_remote_code, merged=True)
        report.append(export_tokenizer(tokenizer, folder))
        write_text(folder / "README.md", merged_model_card(base if is_hub_id(base) else None))
    return [f"Wrote {output}.", *report]


def load_trained(checkpoint: Checkpoint, trust_remote_code: bool, dtype: torch.dtype) -> Any:
    """The plain model, on the host, with any adapters merged in."""
    record = record_of(checkpoint)
    if record.configs:
        return load_complete(record, checkpoint.weights(), dtype).eval()
    if record.quantize:
        logger.info("The adapters are merged into the base's original, unquantized weights.")
    network = _with_tensors(load_base(record, trust_remote_code, dtype), record, checkpoint)
    if record.lora:
        from megatron_lite.backends.transformers.lora import merge_adapters

        network = merge_adapters(network)
    return network.eval()


def _write_adapter(
    checkpoint: Checkpoint, record: ModelRecord, folder: Path, options: ExportOptions
) -> list[str]:
    """Returns the lines that say what it is."""
    dtype = getattr(torch, options.dtype or "float32")
    # The adapter's files need only the base's layer names, so its weights are not read.
    network = _with_tensors(load_skeleton(record, options.trust_remote_code), record, checkpoint)
    network.to(dtype).save_pretrained(folder, save_embedding_layers=False)
    _check_adapter(checkpoint, folder, dtype)
    lines = [f"It is a LoRA adapter for {record.location}, with all the trained tensors."]
    if record.rows:
        lines.append(
            f"The tokenizer grew: call resize_token_embeddings({record.rows}) on the base "
            "before PeftModel.from_pretrained, or export with --merge-lora."
        )
    return lines


def _write_generation_config(
    base: ModelRecord, tokenizer: Tokenizer, folder: Path, trust_remote_code: bool
) -> list[str]:
    """peft generates with the base's settings. Returns the line that says so, where it matters."""
    try:
        settings = GenerationConfig.from_pretrained(base.location, revision=base.revision)
    except OSError:  # Many models have no such file, and transformers then does this too.
        settings = GenerationConfig.from_model_config(read_config(base, trust_remote_code))
    stated = settings.eos_token_id
    settings.eos_token_id = ends = end_token_ids(stated, tokenizer)
    write_text(folder / "generation_config.json", settings.to_json_string())
    if ends == stated:
        return []
    return [
        "The base does not stop where this adapter ends a turn, and peft reads only the base's "
        "settings: set model.generation_config = GenerationConfig.from_pretrained(this folder), "
        "or export with --merge-lora."
    ]


def _write_model(
    network: Any, folder: Path, tokenizer: Tokenizer | None, trust: bool, *, merged: bool
) -> list[str]:
    """Returns the lines that say what it is."""
    if tokenizer is not None:
        settings = network.generation_config
        settings.eos_token_id = end_token_ids(settings.eos_token_id, tokenizer)
    with no_progress_bars():
        network.save_pretrained(folder)
    written = load_base(ModelRecord(str(folder)), trust, network.dtype).state_dict()
    for name, tensor in network.state_dict().items():
        if not (tensor.isfinite().all() and tensor.equal(written[name].to(tensor.dtype))):
            raise UserError(f"{name} is not finite, or does not read back. Try another --dtype.")
    how = ", with the adapters merged in" if merged else ""
    return [f"It is a {type(network).__name__}{how}, and transformers reads it back equal."]


def _with_tensors(network: Any, record: ModelRecord, checkpoint: Checkpoint) -> Any:
    if record.lora:
        from megatron_lite.backends.transformers.lora import add_adapters

        network = add_adapters(network, record)
    trained = {name: p for name, p in network.named_parameters() if p.requires_grad}
    check_names(checkpoint, trained)
    for name, parameter in trained.items():
        # Swapped in place, which keeps tied tensors tied.
        saved = checkpoint.weight(name).to(torch.float32 if record.lora else parameter.dtype)
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(saved))
    return network


def _check_adapter(checkpoint: Checkpoint, folder: Path, dtype: torch.dtype) -> None:
    def digests(tensors: Any) -> set[tuple[Any, ...]]:  # peft renames what it saves.
        return {(*tensor.shape, float(tensor.to(dtype).double().sum())) for tensor in tensors}

    written = load_file(folder / "adapter_model.safetensors").values()
    if digests(written) != digests(checkpoint.weights().values()):
        raise UserError(f"peft did not write the tensors of {checkpoint.description} as they are.")
