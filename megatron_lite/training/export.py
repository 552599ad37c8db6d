"""The Hugging Face folder that a finished run can leave behind."""

import logging
from pathlib import Path

from megatron_lite.checkpoint.store import find_checkpoint
from megatron_lite.config.train import TrainConfig
from megatron_lite.convert.hf_families import write_config
from megatron_lite.convert.publish import publish
from megatron_lite.runtime.errors import Problems

logger = logging.getLogger(__name__)

EXPORT_FOLDER = "hf"


def wants_export(config: TrainConfig) -> bool:
    if config.export.push_to_hub or config.export.export_hf:
        return True
    flags = config.checkpoint
    return config.export.export_hf is None and bool(flags.hf_model and flags.save)


def check_export(config: TrainConfig, *, native: bool) -> None:
    """Better refused now than after weeks of training."""
    problems = Problems()
    with problems.collect():
        if native and wants_export(config):
            write_config(config.model)
    if config.export.merge_lora and not (config.finetuning.lora_rank and wants_export(config)):
        problems.add("--merge-lora needs --lora-rank, and --save for the export. Add them.")
    problems.raise_if_any()


def export_run(config: TrainConfig) -> None:
    from megatron_lite.convert.export import export_hf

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
    findings = export_hf(
        checkpoint,
        run_folder / EXPORT_FOLDER,
        overwrite=True,
        merge_lora=config.export.merge_lora,
        trust_remote_code=config.tokenizer.trust_remote_code,
    )
    for line in findings:
        logger.info("%s", line)
    logger.info("The Hugging Face model is in %s", run_folder / EXPORT_FOLDER)
    if config.export.push_to_hub:
        publish(run_folder / EXPORT_FOLDER, config.export)
