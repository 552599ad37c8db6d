"""Whether a run will export a Hugging Face model, and whether it can."""

import logging
import os
from pathlib import Path

from megatron_lite.backends.interface import Backend
from megatron_lite.config.options import override
from megatron_lite.config.train import TrainConfig
from megatron_lite.datasets import Datasets
from megatron_lite.formats.checkpoint.store import Checkpoint
from megatron_lite.formats.output_folder import check_folder
from megatron_lite.formats.output_record import (
    EXPORT_FOLDER,
)
from megatron_lite.runtime.errors import UserError
from megatron_lite.runtime.output_guard import refuse_input
from megatron_lite.training.export import WAY_OUT, own_export, refuse_foreign_export
from megatron_lite.training.plan.start import Start

logger = logging.getLogger(__name__)


def settle_export(config: TrainConfig, start: Start, data: Datasets | None) -> TrainConfig:
    """Decide what the run exports. What cannot be is refused now, not after weeks of training."""
    flags, export = config.checkpoint, config.export
    folder = Path(flags.save or "", EXPORT_FOLDER)
    before = start.source.config if start.is_own and isinstance(start.source, Checkpoint) else {}
    own = own_export(folder) if start.is_own else None

    wanted = export.export_hf
    if wanted is None and flags.save:
        # Release 0.1.0 stored None where --hf-model implied the export.
        earlier = before.get("hf_model") if before.get("export_hf") is None else before["export_hf"]
        on_examples = data is not None and data.examples is not None
        if flags.hf_model or export.push_to_hub or earlier or own:
            wanted = True
        elif flags.finetune and on_examples:
            wanted = _has_hf_form(config, start.backend)
    if export.merge_lora and not (config.finetuning.lora_rank and wanted):
        raise UserError("--merge-lora needs --lora-rank, and --save for the export. Add them.")
    if not wanted:
        return override(config, merge_lora=False)

    start.backend.check_export(config.model)
    _check_place(folder, config, start, is_own=own is not None)
    merge = export.merge_lora
    if merge is None and config.finetuning.lora_rank:
        merge = before.get("merge_lora") or (own is not None and "config.json" in own.files)
    return override(config, export_hf=True, merge_lora=bool(merge))


def _has_hf_form(config: TrainConfig, backend: Backend) -> bool:
    try:
        backend.check_export(config.model)
    except UserError:
        logger.info("No Hugging Face family holds this model, so the run ends without an export.")
        return False
    return True


def _check_place(folder: Path, config: TrainConfig, start: Start, *, is_own: bool) -> None:
    if not os.path.lexists(folder):
        return
    flags = config.checkpoint
    named = [flags.hf_model, flags.hf_config, flags.load, config.tokenizer.tokenizer_model]
    inputs = [*filter(None, named), *start.backend.places_read()]
    refuse_input(folder, inputs, flag=WAY_OUT)
    refuse_foreign_export(folder, is_own=is_own)
    check_folder(folder, (), overwrite=True, flag=WAY_OUT)
