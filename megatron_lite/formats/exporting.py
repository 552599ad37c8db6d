"""What every conversion asks of its input, and the plainest conversion: to our own format."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron_lite.chat.template_choice import stop_ids
from megatron_lite.formats.checkpoint.store import Checkpoint, write_checkpoint
from megatron_lite.formats.fitted import Fitted
from megatron_lite.formats.output_folder import writing_folder
from megatron_lite.formats.output_record import Origin
from megatron_lite.formats.source import HubDetails, ModelSource
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


@dataclass(frozen=True)
class ExportOptions:
    overwrite: bool = False
    dtype: str | None = None
    tokenizer: Tokenizer | None = None  # in place of the model's own
    compare_logits: bool = True
    # For Hugging Face folders only.
    merge_lora: bool = False
    trust_remote_code: bool = False
    origin: Origin | None = None


def verify_checksums(source: ModelSource, *, with_optimizer: bool = False) -> None:
    """Only our own format has checksums. Its tokenizer's are compared when that is opened."""
    if isinstance(source, Checkpoint):
        files = source.files(with_optimizer=with_optimizer)
        source.verify(file for file in files if file.endswith(".safetensors"))


def checked_tokenizer(source: ModelSource, given: Tokenizer | None) -> Tokenizer | None:
    tokenizer = given or source.tokenizer()
    if tokenizer is None:
        logger.warning("%s has no tokenizer; --tokenizer-model adds one.", source.description)
    elif given and given.vocab_size > source.model_config.vocab_size:
        raise UserError(
            f"--tokenizer-model has {given.vocab_size:,} tokens, but {source.description} has only "
            f"{source.model_config.vocab_size:,} embedding rows. Pass the tokenizer it was "
            "trained with."
        )
    return tokenizer


def usual_dtype(source: ModelSource) -> str | None:
    """None, which is "as stored", unless master weights stand for a 16-bit model.

    That is so when a run computed in the dtype that its base model came in. A run in fp32 is
    not rounded: the export would not be the model that was validated.
    """
    original = source.hub_details().dtype
    if not isinstance(source, Checkpoint) or original not in ("bfloat16", "float16"):
        return None
    if "bf16" not in source.config:  # Converted, not trained here: only Megatron's has masters.
        return None if source.hub_details().family else original
    return original if source.config.get("bf16" if original == "bfloat16" else "fp16") else None


def details_with(source: ModelSource, given: Tokenizer | None) -> HubDetails:
    """Without the token ids of a tokenizer that `given` replaces."""
    details = source.hub_details()
    try:
        own = given and source.tokenizer()
    except UserError:  # A damaged tokenizer is a good reason to pass another.
        return details
    if not (given and own) or own.fingerprint == given.fingerprint:
        return details

    def without_ids(stated: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
        return stated and {key: value for key, value in stated.items() if key not in TOKEN_IDS}

    config, generation = without_ids(details.config), without_ids(details.generation_config)
    return replace(details, config=config, generation_config=generation)


def end_token_ids(stated: int | list[int] | None, tokenizer: Tokenizer) -> int | list[int] | None:
    """A base model's `eos_token_id`, with the ends that fine-tuning can have taught it."""
    ends = [stated] if isinstance(stated, int) else stated or []
    taught = [index for index in stop_ids(tokenizer) if index not in ends]
    return [*taught, *ends] if taught else stated


def export_native(source: ModelSource, output: Path, options: ExportOptions) -> list[str]:
    """Write any stored model as a checkpoint of ours."""
    from megatron_lite.formats.verify import verify  # It imports torch, which a dry run must not.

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
