"""Checkpoints of transformers models and of LoRA adapters, to what transformers and peft load."""

import hashlib
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_lite.backends.transformers.loading import (
    Recipe,
    load_base,
    load_complete,
    load_skeleton,
    no_progress_bars,
)
from megatron_lite.formats.checkpoint.store import Checkpoint
from megatron_lite.formats.hf.generation_config import end_token_ids
from megatron_lite.formats.source import ModelSource
from megatron_lite.runtime.errors import UserError, require
from megatron_lite.tokenizer import Tokenizer

if TYPE_CHECKING:
    import torch

logger = logging.getLogger(__name__)

_STAMPED_BYTES = 1 << 20


def stamp_of(folder: Path) -> str:
    """Tells one model's weight files from another's, without reading them whole."""
    stamp = hashlib.sha256()
    for path in sorted([*folder.glob("model*.safetensors"), *folder.glob("pytorch_model*.bin")]):
        with path.open("rb") as file:
            for eighth in range(8):
                file.seek(path.stat().st_size * eighth // 8)
                stamp.update(file.read(_STAMPED_BYTES))
    return stamp.hexdigest()[:16]


def recipe_of(checkpoint: Checkpoint) -> Recipe:
    """Refuses a checkpoint that needs a base folder which is gone or holds other weights."""
    recipe = Recipe.from_json(checkpoint.hub_details().transformers or {})
    if recipe.stamp and not recipe.configs and stamp_of(Path(recipe.location)) != recipe.stamp:
        raise UserError(
            f"{checkpoint.description} was trained over the model in {recipe.location}, which "
            "is gone or has changed. Put that model back there. If it was a run's export, "
            f"`convert --input RUN --iteration N --to hf --output {recipe.location} --overwrite` "
            "does so."
        )
    if recipe.lora:
        require("peft", extra="finetune", needed_for=f"The adapters in {checkpoint.description}")
    return recipe


def places_read(source: ModelSource) -> list[str]:
    """The source, and the base model that it cannot do without."""
    if isinstance(source, Checkpoint) and not source.native:
        recipe = Recipe.from_json(source.hub_details().transformers or {})
        return [source.description] if recipe.configs else [source.description, recipe.location]
    return [source.description]


def load_transformers_model(
    checkpoint: Checkpoint, trust_remote_code: bool, dtype: "torch.dtype"
) -> Any:
    """The plain model, on the host, with any adapters merged in."""
    recipe = recipe_of(checkpoint)
    if recipe.configs:
        return load_complete(recipe, _tensors(checkpoint), dtype).eval()
    if recipe.quantize:
        logger.info("The adapters are merged into the base's original, unquantized weights.")
    network = _with_tensors(load_base(recipe, trust_remote_code, dtype), recipe, checkpoint)
    if recipe.lora:
        from megatron_lite.backends.transformers.lora import merge_adapters

        network = merge_adapters(network)
    return network.eval()


def write_adapter(
    checkpoint: Checkpoint, folder: Path, trust_remote_code: bool, dtype: "torch.dtype"
) -> list[str]:
    """Returns the lines that say what it is."""
    recipe = recipe_of(checkpoint)
    # The adapter's files need only the base's layer names, so its weights are not read.
    network = _with_tensors(load_skeleton(recipe, trust_remote_code), recipe, checkpoint)
    network.to(dtype).save_pretrained(folder, save_embedding_layers=False)
    _check_adapter(checkpoint, folder, dtype)
    lines = [f"It is a LoRA adapter for {recipe.location}, with all the trained tensors."]
    if recipe.rows:
        lines.append(
            f"The tokenizer grew: call resize_token_embeddings({recipe.rows}) on the base "
            "before PeftModel.from_pretrained, or export with --merge-lora."
        )
    return lines


def write_model(
    network: Any,
    folder: Path,
    tokenizer: Tokenizer | None,
    trust_remote_code: bool,
    *,
    merged: bool,
) -> list[str]:
    """Returns the lines that say what it is."""
    if tokenizer is not None:
        settings = network.generation_config
        settings.eos_token_id = end_token_ids(settings.eos_token_id, tokenizer)
    with no_progress_bars():
        network.save_pretrained(folder)
    _check_model(network, folder, trust_remote_code)
    how = ", with the adapters merged in" if merged else ""
    return [f"It is a {type(network).__name__}{how}, and transformers reads it back equal."]


def _tensors(checkpoint: Checkpoint) -> dict[str, "torch.Tensor"]:
    return {name: checkpoint.weight(name) for name in checkpoint.names}


def _with_tensors(network: Any, recipe: Recipe, checkpoint: Checkpoint) -> Any:
    import torch

    if recipe.lora:
        from megatron_lite.backends.transformers.lora import add_adapters

        network = add_adapters(network, recipe)
    trained = {name: p for name, p in network.named_parameters() if p.requires_grad}
    check_names(checkpoint, trained)
    for name, parameter in trained.items():
        # Swapped in place, which keeps tied tensors tied.
        saved = checkpoint.weight(name).to(torch.float32 if recipe.lora else parameter.dtype)
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(saved))
    return network


def check_names(checkpoint: Checkpoint, trained: dict[str, Any]) -> None:
    shapes = {name: list(tensor.shape) for name, tensor in trained.items()}
    saved = checkpoint.manifest.shapes
    if odd := [name for name in shapes | saved if shapes.get(name) != saved.get(name)]:
        raise UserError(
            f"{checkpoint.description} and the model that transformers builds disagree on "
            f"{odd[0]}. Use the versions of transformers and peft that the run was trained with."
        )


def _check_adapter(checkpoint: Checkpoint, folder: Path, dtype: "torch.dtype") -> None:
    from safetensors.torch import load_file

    def digests(tensors: Any) -> set[tuple[Any, ...]]:  # peft renames what it saves.
        return {(*tensor.shape, float(tensor.to(dtype).double().sum())) for tensor in tensors}

    written = load_file(folder / "adapter_model.safetensors").values()
    if digests(written) != digests(_tensors(checkpoint).values()):
        raise UserError(f"peft did not write the tensors of {checkpoint.description} as they are.")


def _check_model(network: Any, folder: Path, trust_remote_code: bool) -> None:
    written = load_base(Recipe(str(folder)), trust_remote_code, network.dtype).state_dict()
    for name, tensor in network.state_dict().items():
        if not (tensor.isfinite().all() and tensor.equal(written[name].to(tensor.dtype))):
            raise UserError(f"{name} is not finite, or does not read back. Try another --dtype.")
