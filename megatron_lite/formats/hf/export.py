"""Write a model of our decoder as a Hugging Face folder in the family that holds it."""

import json
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_lite.families.names import HfTensor, hf_tensors, mtp_copies
from megatron_lite.families.registry import FAMILIES, read_config, write_config
from megatron_lite.formats.exporting import (
    TOKEN_IDS,
    ExportOptions,
    checked_tokenizer,
    details_with,
    end_token_ids,
    usual_dtype,
    verify_checksums,
)
from megatron_lite.formats.fitted import Fitted
from megatron_lite.formats.hf.model_card import model_card
from megatron_lite.formats.hf.source import HfSource
from megatron_lite.formats.hf.vision_tower import find_vision_tower
from megatron_lite.formats.output_folder import writing_folder
from megatron_lite.formats.source import HubDetails, ModelSource
from megatron_lite.formats.tensor_files.safetensors import write_shards
from megatron_lite.formats.tensor_files.stored import dtype_name
from megatron_lite.formats.verify import verify
from megatron_lite.runtime.atomic import write_json, write_text
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.hf_export import export_tokenizer

logger = logging.getLogger(__name__)

_DEFAULTS = ExportOptions()


def export_hf(source: ModelSource, output: Path, options: ExportOptions = _DEFAULTS) -> list[str]:
    """Returns the lines that say what was checked."""
    if options.merge_lora:
        raise UserError(f"{source.description} has no adapters to merge. Leave --merge-lora out.")
    verify_checksums(source)
    details = details_with(source, options.tokenizer)
    tokenizer = checked_tokenizer(source, options.tokenizer)
    tokenizer = tokenizer and tokenizer.trusting(options.trust_remote_code)
    stated = write_config(source.model_config, details.family, details.activation)
    family = stated["model_type"]
    if details.family not in (None, family):
        logger.warning("The model is written as %s: %s cannot hold it.", family, details.family)
    meant = Fitted(source, read_config(stated, family), options.dtype or usual_dtype(source))
    if meant.model_config.mtp_num_layers < source.model_config.mtp_num_layers:
        logger.warning(
            "%s has no place for %s, which change no logit. They are left out.",
            family,
            "further multi-token prediction layers"
            if meant.model_config.mtp_num_layers
            else "the multi-token prediction layers (--mtp-num-layers)",
        )
    makers, tower = _makers(meant, family), find_vision_tower(details, family)

    with writing_folder(output, "hf", options.overwrite, options.origin) as folder:
        write_shards(folder, tower.around(makers) if tower else makers)
        stored = dtype_name(meant.weight("layers.0.attention.output.weight"))
        stated |= {"dtype": stored, "torch_dtype": stored}
        trained = bool(source.progress and source.progress.iteration)
        config, generation = _configs(stated, details, tokenizer, trained)
        if tower:
            config = tower.wrapper.config(tower.config, config)
            tower.copy_processors(folder)
        write_json(folder / "config.json", config)
        write_json(folder / "generation_config.json", generation)
        write_text(folder / "README.md", model_card(source, source.model_config))
        report = verify(source, meant, HfSource(str(folder)), options.compare_logits)
        if tokenizer is not None:
            report.append(export_tokenizer(tokenizer, folder))
            if trained:
                _raise_length_limit(folder, stated.get("max_position_embeddings", 0))
    report += ["Vision tower: copied from the base model as it was."] * bool(tower)
    architecture = tower.wrapper.architecture if tower else stated["architectures"][0]
    return [f"Wrote {output}: {architecture} in {stored}.", *report]


def _makers(source: ModelSource, family: str) -> dict[str, Callable[[], Tensor]]:
    table, config = FAMILIES[family].names, source.model_config
    layout, copies = hf_tensors(table, config), mtp_copies(table, config)
    return {
        **{name: partial(_hf_tensor, source, held) for name, held in layout.items()},
        **{name: partial(source.weight, ours) for name, ours in copies.items()},
    }


def _hf_tensor(source: ModelSource, held: HfTensor) -> Tensor:
    parts = [source.weight(name) for name in held.rows]
    grouped = [part.unflatten(0, (held.groups, -1)) for part in parts]
    tensor = parts[0] if len(parts) == 1 else torch.cat(grouped, dim=1).flatten(0, 1)
    return tensor.T.contiguous() if held.transposed else tensor


def _raise_length_limit(folder: Path, context: int) -> None:
    """Or the base's tokenizer would truncate the texts of a stretched model to the old length."""
    path = folder / "tokenizer_config.json"
    settings = json.loads(path.read_bytes())
    if settings.get("model_max_length", context) < context:
        write_json(path, settings | {"model_max_length": context})


def _configs(
    stated: dict[str, Any], details: HubDetails, tokenizer: Tokenizer | None, trained: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """config.json and generation_config.json."""
    # Left out, an id would take the family's default, which is some other tokenizer's.
    ids: dict[str, Any] = dict.fromkeys(TOKEN_IDS)
    if tokenizer is not None:
        ids |= {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eod_id}
    others = dict(details.config or {})
    for_images = others.pop("rope_parameters", {})
    config = stated | ids | others | stated
    if "rope_parameters" in stated:
        config["rope_parameters"] = stated["rope_parameters"] | for_images
    generation = dict(details.generation_config or {})
    if "eos_token_id" not in generation:
        generation |= {key: config[key] for key in TOKEN_IDS if config[key] is not None}
    if trained and tokenizer is not None:
        before = generation.get("eos_token_id")
        generation["eos_token_id"] = end_token_ids(before, tokenizer)
        if tokenizer.eod_id not in (before if isinstance(before, list) else [before]):
            config["eos_token_id"] = tokenizer.eod_id
    return config, generation
