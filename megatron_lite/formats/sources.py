"""Open a stored model of any format."""

from pathlib import Path

from megatron_lite.config.sections.tokenizer import TokenizerConfig
from megatron_lite.formats.checkpoint.store import checkpoint_folders, find_checkpoint
from megatron_lite.formats.hf.files import is_hub_id
from megatron_lite.formats.hf.source import HfSource
from megatron_lite.formats.megatron.source import MegatronSource, find_megatron
from megatron_lite.formats.source import ModelSource
from megatron_lite.runtime.errors import UserError, listed
from megatron_lite.runtime.output_guard import check_model_path
from megatron_lite.tokenizer import Tokenizer, load_tokenizer


def given_tokenizer(config: TokenizerConfig) -> Tokenizer | None:
    """The one that the flags put in place of a stored model's own."""
    if config.add_tokens:
        raise UserError("--add-tokens needs training for its new rows. Pass it to `train`.")
    return load_tokenizer(config) if config.names_a_tokenizer else None


def open_source(
    location: str,
    *,
    tag: str | None = None,
    tokenizer: Tokenizer | None = None,
    training_state: bool = True,
    first_copy: bool = False,
) -> ModelSource:
    """Our checkpoint or run folder, Megatron's, or a Hugging Face id or folder.

    `tag` names a checkpoint in a run folder, by its folder or its iteration. `tokenizer` tells
    NVIDIA's checkpoints how much of their embedding is padding. Without `training_state`, a
    Megatron checkpoint gives the weights that the model ran with, and not their fp32 master
    copies or Adam's state. With `first_copy`, rank 0's copy of a weight stands for all ranks'.
    """
    path = Path(location).expanduser()
    check_model_path(path)
    if checkpoint := find_checkpoint(path, tag):
        return checkpoint
    if find_megatron(path):
        return MegatronSource(path, tag, tokenizer, training_state, first_copy)
    on_hub = is_hub_id(location)
    if not on_hub and not path.is_dir():
        fault = "is a file: name the model's folder" if path.exists() else "does not exist"
        raise UserError(f"{location} {fault}.")
    if tag is not None:
        others = listed((folder.name for folder in checkpoint_folders(path).values()), 10)
        raise UserError(
            f"{location} has no checkpoint {tag}." + f" It has {others}." * bool(others)
        )
    if on_hub or any((path / name).exists() for name in ("config.json", "adapter_config.json")):
        return HfSource(location if on_hub else str(path))
    raise UserError(
        f"{location} holds no model: no iter_* checkpoint of ours, no checkpoint of Megatron's, "
        "and no config.json of Hugging Face's."
    )
