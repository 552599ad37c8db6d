"""LoRA adapters, through peft."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import peft
import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import TrainableTokensWrapper

from megatron_lite.backends.transformers.loading import Recipe
from megatron_lite.runtime.errors import UserError, listed, suggest
from megatron_lite.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

# Rows that training never reached are zero, or near copies of each other. The bounds are relative
# to the row's norm and to a typical row's. ChatML's rows are 0.02 from another row in SmolLM2's
# base model, and 0.12 in its instruct model.
_SAME_ROW, _ZERO_ROW = 0.05, 1e-4
_ROWS_AT_ONCE = 4096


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
        except (ValueError, TypeError) as error:
            raise UserError(
                f"peft cannot adapt {recipe.location}: {str(error).split('. ')[0][:200]}. "
                "Name other linear layers in --lora-target-modules."
            ) from None
    adapted.active_peft_config.base_model_name_or_path = recipe.location
    return adapted


def new_tokens(original: Tokenizer | None, tokenizer: Tokenizer, rows: int) -> set[int]:
    """Those that were added, and ChatML's two if the model was not taught them by its template."""
    new = set(range(original.vocab_size if original else rows, tokenizer.vocab_size))
    old_template = str(original.as_json().hf_form()[1].get("chat_template")) if original else ""
    template = str(tokenizer.as_json().hf_form()[1].get("chat_template"))
    taught = {t for t in ("<|im_start|>", "<|im_end|>") if t in template and t not in old_template}
    return new | {index for index, t in enumerate(tokenizer.pieces()) if t in taught}


def tokens_to_train(
    tables: Iterable[torch.Tensor],
    tokenizer: Tokenizer,
    new: set[int],
    asked: Collection[str],
    special: Collection[int],
) -> list[int]:
    """The new ones, and of the untrained only those in use: rows slow a step, and some servers
    refuse them.
    """
    pieces = tokenizer.pieces()
    used = {*(special or [tokenizer.eod_id]), *(i for i, t in enumerate(pieces) if t in asked)}
    if tokens := sorted(new | _untrained_tokens(tables, used - new)):
        names = listed(pieces[index] for index in tokens)
        logger.info("The base has not learned %s, so those rows train beside the adapters.", names)
    return tokens


@torch.no_grad()
def _untrained_tokens(tables: Iterable[torch.Tensor], tokens: Collection[int]) -> set[int]:
    """Those that the model cannot tell from another token, which no adapter could mend."""
    found: set[int] = set()
    for table in tables if tokens else ():
        ids = torch.tensor(sorted(tokens))
        rows = table[ids].cpu().float()
        norms = rows.norm(dim=1, keepdim=True)
        copies, sizes = torch.zeros(len(ids)), []
        for chunk in (part.cpu().float() for part in table.split(_ROWS_AT_ONCE)):
            copies += (torch.cdist(rows, chunk) <= _SAME_ROW * norms).sum(dim=1)
            sizes.append(chunk.norm(dim=1))
        is_zero = norms[:, 0] <= _ZERO_ROW * torch.cat(sizes).median()
        found.update(ids[(copies > 1) | is_zero].tolist())  # Each row is a copy of itself.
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
