"""Trading computation for activation memory, a layer at a time."""

import functools
from typing import Literal

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, noop_context_fn

import megatron_lite.model.matmul  # noqa: F401  (registers the widened product)
from megatron_lite.model.trainable import TrainableModel


def recompute_blocks(model: TrainableModel, granularity: Literal["full", "selective"]) -> None:
    """`full` keeps only a layer's input; `selective` also its linear layers' outputs."""
    contexts = noop_context_fn
    if granularity == "selective":
        aten = torch.ops.aten
        kept = [aten.mm.default, aten.addmm.default, torch.ops.megatron_lite.widened_mm.default]
        contexts = functools.partial(create_selective_checkpoint_contexts, kept)
    for block in model.blocks():
        # The reentrant form silently loses gradients under a pipeline.
        block.forward = functools.partial(  # type: ignore[method-assign]
            checkpoint,
            block.forward,
            use_reentrant=False,
            context_fn=contexts,
            determinism_check="none",  # ZeRO-3 changes a parameter's shape between the passes.
        )
