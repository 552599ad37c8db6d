"""LoRA adapters, through peft."""

from typing import Any

import peft
import torch

from megatron_lite.model.transformers_loading import Recipe
from megatron_lite.runtime.errors import UserError, suggest


def add_adapters(network: Any, recipe: Recipe, seed: int = 0) -> Any:
    """The PeftModel. Only its adapters are trained, and the embeddings of any new tokens."""
    settings = dict(recipe.lora or {})
    targets = settings.pop("target_modules")
    _check_targets(network, targets)
    config = peft.LoraConfig(
        task_type="SEQ_2_SEQ_LM" if network.config.is_encoder_decoder else "CAUSAL_LM",
        target_modules=targets or "all-linear",
        trainable_token_indices=_token_rows(network, recipe.new_tokens),
        # GPT-2's layers hold their matrices transposed.
        fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in network.modules()),
        **settings,
    )
    with torch.random.fork_rng(devices=[]):  # peft draws on the host, so all ranks agree.
        torch.default_generator.manual_seed(seed)
        try:
            adapted = peft.get_peft_model(network, config, revision=recipe.revision)
        except ValueError as error:
            raise UserError(
                f"peft cannot adapt {recipe.location}: {str(error).split('. ')[0][:200]}. "
                "Name linear layers in --lora-target-modules."
            ) from None
    adapted.active_peft_config.base_model_name_or_path = recipe.location
    return adapted


def _check_targets(network: Any, targets: list[str]) -> None:
    """peft passes over a misspelled name as long as another one matches."""
    names = [name for name, _ in network.named_modules()]
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in names):
            known = {name.rpartition(".")[2] for name in names}
            raise UserError(
                f"--lora-target-modules {target} is no layer of this model.{suggest(target, known)}"
            )


def _token_rows(network: Any, tokens: list[int]) -> list[int] | dict[str, list[int]] | None:
    """With these rows frozen, a model could never learn to write its new end-of-turn token."""
    tables = [network.get_input_embeddings(), network.get_output_embeddings()]
    if not tokens or tables[1] is None or tables[0].weight is tables[1].weight:
        return tokens or None
    return {name: tokens for name, module in network.named_modules() if module in tables}
