"""Warnings for command lines that train differently here than in Megatron-DeepSpeed."""

from collections.abc import Collection, Iterator

from megatron_lite.config.train import TrainConfig


def trap_warnings(config: TrainConfig, given: Collection[str]) -> Iterator[str]:
    """`given` names the options and Megatron flags that were set, as they were spelled."""
    model, optimizer = config.model, config.optimizer
    under_deepspeed = "deepspeed" in given
    if optimizer.optimizer == "adam" and optimizer.weight_decay:
        yield (
            "--optimizer adam adds the weight decay to the gradient (coupled L2), as "
            "Megatron-DeepSpeed does. For decoupled decay, which is what NVIDIA's Megatron-LM "
            "calls adam, pass --optimizer adamw."
        )
    if under_deepspeed and "optimizer" not in given and optimizer.weight_decay:
        yield (
            "The default optimizer here is adamw. Megatron-DeepSpeed's has coupled L2 decay: "
            "pass --optimizer adam for that."
        )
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
    if not under_deepspeed:
        return
    if config.checkpoint.no_load_optim:
        yield (
            "--no-load-optim starts the optimizer and the schedule afresh. Megatron-DeepSpeed "
            "ignores it under --deepspeed: drop the flag for that."
        )
    if "reset_attention_mask" in given:
        yield (
            "--reset-attention-mask keeps documents apart. Megatron-DeepSpeed ignores it with "
            "flash attention, the fused softmax or its pipeline engine: drop the flag for that."
        )
    if "reset_position_ids" in given and model.use_rotary_position_embeddings:
        yield (
            "--reset-position-ids restarts RoPE's positions after each document. "
            "Megatron-DeepSpeed's RoPE ignores it: drop the flag for that."
        )
