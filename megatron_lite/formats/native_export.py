"""Write any stored model as a checkpoint of ours."""

from pathlib import Path

from megatron_lite.formats.checkpoint.store import Checkpoint, write_checkpoint
from megatron_lite.formats.exporting import checked_tokenizer, details_with, verify_checksums
from megatron_lite.formats.fitting import Fitted
from megatron_lite.formats.output_folder import writing_folder
from megatron_lite.formats.source import ModelSource
from megatron_lite.formats.verify import verify
from megatron_lite.tokenizer import Tokenizer


def export_native(
    source: ModelSource,
    output: Path,
    *,
    overwrite: bool = False,
    dtype: str | None = None,
    tokenizer: Tokenizer | None = None,
    compare_logits: bool = True,
) -> list[str]:
    verify_checksums(source, with_optimizer=True)
    meant = Fitted(source, source.model_config, dtype)
    details = details_with(meant, tokenizer)
    tokenizer = checked_tokenizer(source, tokenizer)
    with writing_folder(output, "native", overwrite) as folder:
        # A checkpoint of ours that is written as it is keeps the options of its run.
        path = write_checkpoint(meant if dtype else source, folder, tokenizer, details)
        report = verify(source, meant, Checkpoint(path), compare_logits)
    state = "with" if source.optimizer else "without"
    return [f"Wrote {output / path.name}, {state} optimizer state.", *report]
