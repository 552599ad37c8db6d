"""Recomputation (activation checkpointing) and compilation, both applied a layer at a time."""

import functools
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from megatron_lite.model.blocks.router import fp32_product
from megatron_lite.model.kernels.grouped import grouped_product
from megatron_lite.model.trainable import TrainableModel
from megatron_lite.parallel.expert import plan_exchange

EXPERT_OPERATORS = (fp32_product, grouped_product, plan_exchange)


def wrap_blocks(model: TrainableModel, recompute: str | None, compile_backend: Any) -> None:
    """`full` recomputation keeps only a layer's input; `selective` also its linear outputs."""
    if recompute == "selective":  # Inside the compiled code, whose operators it has to see.
        aten = torch.ops.aten
        kept = [aten.mm.default, aten.addmm.default, aten._scaled_mm.default]
        # A router's choice is kept too: recomputed with other rounding, it could differ.
        kept += [aten.topk.default, *(operator._opoverload for operator in EXPERT_OPERATORS)]
        _recompute(model, context_fn=functools.partial(create_selective_checkpoint_contexts, kept))
    if compile_backend:
        model.compile_parts(compile_backend)
    if recompute == "full":  # Outside, where a transformers model's graph breaks do no harm.
        _recompute(model)


def _recompute(model: TrainableModel, **options: Any) -> None:
    for block in model.blocks():
        block.forward = functools.partial(  # type: ignore[method-assign]
            checkpoint,
            block.forward,
            use_reentrant=False,  # The reentrant form silently loses gradients under a pipeline.
            determinism_check="none",  # ZeRO-3 changes a parameter's shape between the passes.
            **options,
        )
