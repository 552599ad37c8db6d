"""Where generation from an exported model stops."""

from pathlib import Path

from megatron_lite.backends.transformers.loading import Recipe, read_config
from megatron_lite.chat.template_choice import stop_ids
from megatron_lite.runtime.atomic import write_text
from megatron_lite.tokenizer import Tokenizer


def end_token_ids(stated: int | list[int] | None, tokenizer: Tokenizer) -> int | list[int] | None:
    """A base model's `eos_token_id`, with the ends that fine-tuning can have taught it."""
    ends = [stated] if isinstance(stated, int) else stated or []
    taught = [index for index in stop_ids(tokenizer) if index not in ends]
    return [*taught, *ends] if taught else stated


def write_adapter_generation_config(
    base: Recipe, tokenizer: Tokenizer, folder: Path, trust_remote_code: bool
) -> list[str]:
    """peft generates with the base's settings. Returns the line that says so, where it matters."""
    from transformers import GenerationConfig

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
