"""LoRA adapters, through peft."""

import copy
from collections import Counter
from typing import Any, NamedTuple

import peft
import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import TrainableTokensWrapper
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

from megatron_lite.backends.transformers.loading import ModelRecord
from megatron_lite.runtime.errors import UserError, suggest


class Adapter(NamedTuple):
    name: str  # of its layer
    parameter: str  # that it adapts, as the model calls it without peft
    rank: int  # of its factors, which for routed experts hold those of every expert
    scale: float


def add_adapters(network: Any, record: ModelRecord, seed: int = 0) -> Any:
    """The PeftModel. Only its adapters are trained, and the embeddings of any new tokens."""
    settings = dict(record.lora or {})
    targets = settings.pop("target_modules")
    config = peft.LoraConfig(
        task_type="SEQ_2_SEQ_LM" if network.config.is_encoder_decoder else "CAUSAL_LM",
        target_modules=targets or "all-linear",
        trainable_token_indices=_token_rows(network, record.new_tokens),
        # GPT-2's layers hold their matrices transposed.
        fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in network.modules()),
        **settings,
    )
    with torch.random.fork_rng(devices=[]):  # peft draws on the host, so all ranks agree.
        torch.default_generator.manual_seed(seed)
        try:
            if targets:
                _check_targets(network, config)
            adapted = peft.get_peft_model(network, config, revision=record.revision)
        except (ValueError, TypeError) as error:
            reason = str(error).split(". ")[0][:200].rstrip(".")
            raise UserError(
                f"peft cannot adapt {record.location}: {reason}. "
                "Name other linear layers in --lora-target-modules."
            ) from None
    adapted.active_peft_config.base_model_name_or_path = record.location
    return adapted


def describe_adapters(adapted: Any) -> list[Adapter]:
    found = []
    for name, layer in adapted.named_modules():
        if isinstance(layer, LoraLayer):
            # Several adapters on the parameters of one module wrap each other.
            module = name.removeprefix("base_model.model.").replace(".base_layer", "")
            rank = layer.r["default"] * getattr(layer, "num_experts", 1)
            parameter = f"{module}.{getattr(layer, 'parameter_name', 'weight')}"
            found.append(Adapter(name, parameter, rank, layer.scaling["default"]))
    return found


def merge_adapters(adapted: Any) -> Any:
    """The plain transformers model that computes what the PeftModel does."""
    if adapted.active_peft_config.is_prompt_learning:
        raise UserError(
            "This adapter learned a prompt, which no weights can hold. Use it as it is."
        )
    _untie_adapted_layers(adapted)
    config = adapted.get_base_model().config
    was_tied = getattr(config, "tie_word_embeddings", False)
    try:
        merged = adapted.merge_and_unload(safe_merge=True)
    except (ValueError, NotImplementedError) as error:
        raise UserError(f"peft cannot merge the adapters: {error}") from None
    # The T5 family scales its last hidden states only when tied, so untied it is another model.
    if config.is_encoder_decoder and was_tied and not config.tie_word_embeddings:
        raise UserError(
            "Adapters on the tied embedding or output layer of an encoder-decoder cannot be "
            "merged. Use them as an adapter folder, which `convert --to hf` writes from a run."
        )
    return merged


def _untie_adapted_layers(adapted: Any) -> None:
    """peft would add the adapter of a tied output layer to the embedding too, or the reverse."""
    uses = Counter(id(p) for _, p in adapted.named_parameters(remove_duplicate=False))
    for module in list(adapted.modules()):
        if not isinstance(module, BaseTunerLayer) or isinstance(module, TrainableTokensLayer):
            continue
        layer = module.base_layer
        if isinstance(layer, TrainableTokensWrapper):  # Its weight has the trained rows in place.
            module.base_layer = layer.token_adapter.base_layer
        elif uses[id(getattr(layer, "weight", None))] < 2:
            continue
        module.base_layer.weight = torch.nn.Parameter(layer.weight.detach().clone())


def _check_targets(network: Any, config: Any) -> None:
    """peft passes over a misspelled name as long as another one matches. Routed experts are no
    modules, so it turns the names that they were published under into those of parameters.
    """
    convert_peft_config_for_transformers(config := copy.deepcopy(config), network, None)
    modules = [name for name, _ in network.named_modules()]
    anything = modules + [name for name, _ in network.named_parameters()]
    for targets, names in ((config.target_modules, modules), (config.target_parameters, anything)):
        for target in sorted(targets or ()):
            if not any(f".{name}".endswith(f".{target}") for name in names):
                hint = suggest(target, {name.rpartition(".")[2] for name in modules})
                raise UserError(f"--lora-target-modules {target} is no layer of this model.{hint}")


def _token_rows(network: Any, tokens: list[int]) -> list[int] | dict[str, list[int]] | None:
    """With these rows frozen, a model could never learn to write its new end-of-turn token."""
    tables = [network.get_input_embeddings(), network.get_output_embeddings()]
    if not tokens or tables[1] is None or tables[0].weight is tables[1].weight:
        return tokens or None
    return {name: tokens for name, module in network.named_modules() if module in tables}
