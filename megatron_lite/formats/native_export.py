"""Write any stored model as a checkpoint of ours."""

from pathlib import Path

from megatron_lite.formats.checkpoint.store import Checkpoint, write_checkpoint
from megatron_lite.formats.exporting import (
    ExportOptions,
    checked_tokenizer,
    details_with,
    verify_checksums,
)
from megatron_lite.formats.fitting import Fitted
from megatron_lite.formats.output_folder import writing_folder
from megatron_lite.formats.source import ModelSource
from megatron_lite.formats.verify import verify


def export_native(source: ModelSource, output: Path, options: ExportOptions) -> list[str]:
    verify_checksums(source, with_optimizer=True)
    meant = Fitted(source, source.model_config, options.dtype)
    details = details_with(meant, options.tokenizer)
    tokenizer = checked_tokenizer(source, options.tokenizer)
    with writing_folder(output, "native", options.overwrite) as folder:
        # A checkpoint of ours that is written as it is keeps the options of its run.
        path = write_checkpoint(meant if options.dtype else source, folder, tokenizer, details)
        report = verify(source, meant, Checkpoint(path), options.compare_logits)
    state = "with" if source.optimizer else "without"
    return [f"Wrote {output / path.name}, {state} optimizer state.", *report]
