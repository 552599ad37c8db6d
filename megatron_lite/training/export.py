"""The Hugging Face folder that a finished run can leave behind."""

import dataclasses
import logging
import os
from pathlib import Path

from megatron_lite.backends.choice import backend_for
from megatron_lite.config.train import TrainConfig
from megatron_lite.formats.checkpoint.store import Checkpoint, find_checkpoint
from megatron_lite.formats.exporting import ExportOptions
from megatron_lite.formats.hf.publish import publish
from megatron_lite.formats.output_record import (
    EXPORT_FOLDER,
    RECORD_FILE,
    WEIGHT_FILES,
    Origin,
    OutputRecord,
    card_of,
    origin_of,
    read_record,
    run_digest,
)
from megatron_lite.runtime.errors import UserError

logger = logging.getLogger(__name__)

WAY_OUT = "--save (or pass --no-export-hf)"


def own_export(folder: Path) -> OutputRecord | None:
    """The record of `folder`, if that is the export of the run above it."""
    record = read_record(folder)
    if record is None:
        return None
    if record.origin is not None:  # A link could lead to another run's.
        is_own = not folder.is_symlink() or record.origin.run == run_digest(folder.parent)
    else:  # Release 0.1.0 kept no record. Its card tells a trained model from a converted base.
        is_own = not (folder / RECORD_FILE).exists() and "| Steps |" in card_of(folder)
    return record if is_own else None


def refuse_foreign_export(folder: Path, *, is_own: bool) -> None:
    is_free = not os.path.lexists(folder) or (folder.is_dir() and not any(folder.iterdir()))
    if not (is_own or is_free):
        raise UserError(
            f"The run would export its model to {folder}, which holds something else. Move that "
            f"away, or choose another {WAY_OUT}."
        )


def _is_current(folder: Path, own: OutputRecord, origin: Origin, checkpoint: Checkpoint) -> bool:
    if own.origin is not None:
        same = dataclasses.replace(own.origin, run=origin.run) == origin  # The run may have moved.
        return same and all((folder / name).exists() for name in own.files)
    is_adapter = bool(checkpoint.config.get("lora_rank")) and not origin.merge_lora
    return (
        f"| Steps | {checkpoint.progress.iteration:,} |" in card_of(folder)
        and is_adapter == ("adapter_config.json" in own.files)
        and any(map(WEIGHT_FILES.fullmatch, own.files))
    )


def export_run(config: TrainConfig) -> None:
    run_folder = Path(config.checkpoint.save or "")
    checkpoint = find_checkpoint(run_folder)
    if checkpoint is None:
        logger.warning(
            "No step was left to train, so %s has no checkpoint and nothing is exported. Use "
            "`megatron-lite convert --input %s --to hf`.",
            run_folder,
            config.checkpoint.load,
        )
        return
    folder = run_folder / EXPORT_FOLDER
    own = own_export(folder)
    refuse_foreign_export(folder, is_own=own is not None)
    dtype = own.origin.dtype if own and own.origin else None
    origin = origin_of(checkpoint, dtype, bool(config.export.merge_lora))
    if own is None or not _is_current(folder, own, origin, checkpoint):
        options = ExportOptions(
            overwrite=True,
            dtype=dtype,
            merge_lora=origin.merge_lora,
            trust_remote_code=config.tokenizer.trust_remote_code,
            origin=origin,
        )
        for line in backend_for(checkpoint).export_hf(folder, options):
            logger.info("%s", line)
    logger.info("The Hugging Face model is in %s", folder)
    publish(folder, config.export)
