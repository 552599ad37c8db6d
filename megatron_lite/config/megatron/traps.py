"""Warnings for flags that do what their names say here, and less than that in Megatron."""

from collections.abc import Collection, Iterator

from megatron_lite.config.megatron.flavor import NAMES
from megatron_lite.config.train import TrainConfig

# What attends causally whatever the mask says.
_MASKLESS = {
    "deepspeed": "flash attention, the fused softmax or its pipeline engine",
    "nvidia": "Transformer Engine's attention or the fused softmax",
}


def trap_warnings(config: TrainConfig, given: Collection[str]) -> Iterator[str]:
    """`given` names the options and Megatron flags that were set, as they were spelled."""
    model, optimizer = config.model, config.optimizer
    if (
        "adjust_word_embedding_init" in given
        and model.adjust_word_embedding_init
        and model.word_embedding_init_std != model.init_method_std
    ):
        yield (
            "--adjust-word-embedding-init draws word embeddings with deviation "
            f"{model.word_embedding_init_std:g}. Megatron-DeepSpeed's GPT scripts ignore it and "
            f"use {model.init_method_std:g}: drop the flag for that."
        )
    if optimizer.optimizer == "sophiag" and "sophiag_hessian_interval" not in given:
        yield (
            f"sophiag estimates the Hessian every {optimizer.sophiag_hessian_interval} steps, as "
            "its paper does. Megatron-DeepSpeed never does, which makes it sign momentum: pass "
            "--sophiag-hessian-interval 0 for that."
        )
    if "deepspeed" in given and config.checkpoint.no_load_optim:
        yield (
            "--no-load-optim starts the optimizer and the schedule afresh. Megatron-DeepSpeed "
            "ignores it under --deepspeed: drop the flag for that."
        )
    flavor = config.megatron.megatron_flavor
    if flavor and "reset_attention_mask" in given and config.data.reset_attention_mask:
        yield (
            f"--reset-attention-mask keeps documents apart. {NAMES[flavor]} ignores it with "
            f"{_MASKLESS[flavor]}: drop the flag for that."
        )
