"""Checking what a script has registered, and that a resumed run gets the same again.

A checkpoint holds no code. It holds fingerprints: what each block and loss term makes of fixed
inputs, and the class and state's keys of each callback that has a state.
"""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from megatron_lite.config.train import TrainConfig
from megatron_lite.datasets import Datasets
from megatron_lite.model.blocks.own_spec import differs, fingerprint, own_split_faults, probe_blocks
from megatron_lite.model.decoder_spec import tensor_specs
from megatron_lite.model.multipliers import check_groups
from megatron_lite.runtime.errors import UserError, listed
from megatron_lite.runtime.registry import registered
from megatron_lite.training.callbacks import CALLBACKS, HOOKS, Callback, overrides, state_as_text
from megatron_lite.training.plan.start import Start, load_for_changes

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Extensions:
    callbacks: dict[str, Callback] = field(default_factory=dict)  # with the start's states
    fingerprints: dict[str, Any] = field(default_factory=dict)  # by the flag that names each


def open_extensions(config: TrainConfig, start: Start, data: Datasets | None) -> Extensions:
    is_ours = start.backend.has_our_tensor_names
    if config.optimizer.parameter_groups and is_ours:  # Otherwise only the engine knows the names.
        check_groups(config.optimizer, tensor_specs(config.model))
    if config.optimizer.loss_terms and not is_ours:
        raise UserError("--loss-terms is not supported with LoRA or a transformers model. Drop it.")
    prints: dict[str, Any] = dict([*_probe_blocks(config, data), *_probe_losses(config)])
    callbacks = {}
    for name in dict.fromkeys(config.logging.callbacks):
        callbacks[name] = callback = registered(CALLBACKS, "CALLBACKS", "--callbacks", name)()
        if not isinstance(callback, Callback):
            raise UserError(f"--callbacks {name} must be a subclass of megatron_lite.Callback.")
        state_as_text(name, callback)
        if not any(overrides(callback, method) for method in HOOKS):
            raise UserError(f"--callbacks {name} does nothing. Override one of {listed(HOOKS)}.")
        if callback.state is not None:
            keys = sorted(callback.state) if isinstance(callback.state, dict) else []
            prints[f"--callbacks {name}"] = " ".join([type(callback).__name__, *keys])

    changed = _changed(config, start, prints)
    for name, text in start.progress.callback_states.items():
        if name not in callbacks:
            changed[f"--callbacks {name}"] = "is missing, and its state would be lost"
        elif f"--callbacks {name}" not in changed:
            callbacks[name].state = json.loads(text)
    _refuse_or_warn(config, start, [f"{flag} {change}" for flag, change in changed.items()])
    return Extensions(callbacks, prints)


def _probe_blocks(config: TrainConfig, data: Datasets | None) -> Iterator[tuple[str, list[float]]]:
    tensor_size = config.parallel.tensor_model_parallel_size
    if fault := next(own_split_faults(config.model, tensor_size), None):
        raise UserError(fault)
    is_packed = bool(data and data.examples) and not config.finetuning.no_packing
    for block, layers in probe_blocks(config.model).items():
        crosses = any(each.crosses_documents for each in layers)
        if crosses and (is_packed or config.data.reset_attention_mask):
            raise UserError(
                f"{block}: a token sees the document before its own, which this run keeps apart. "
                "Use context.attend, context.visible() or context.documents(); or pass "
                f"{'--no-packing' if is_packed else '--no-reset-attention-mask'}."
            )
        is_selective = config.parallel.recompute_granularity == "selective"
        if is_selective and any(each.changes_products for each in layers):
            raise UserError(
                f"{block}: it changes a product's result in place, and selective recomputation "
                "keeps those. Write it without in-place operations, or recompute `full`."
            )
        precision = config.precision
        fault = next(filter(None, (each.fault_in_16_bits for each in layers)), None)
        if fault and (precision.bf16 or precision.fp16 or precision.auto_precision):
            raise UserError(
                f"{block}: it fails in 16 bits ({fault}). Give its buffers and new tensors the "
                "input's dtype where it uses them."
            )
        yield block, fingerprint(layers)


def _probe_losses(config: TrainConfig) -> Iterator[tuple[str, list[float]]]:
    if config.optimizer.loss_terms:
        from megatron_lite.model.token_loss import chosen_losses

        for loss in chosen_losses(config.optimizer.loss_terms, config.model):
            yield f"--loss-terms {loss.name}", loss.probe()


def _changed(config: TrainConfig, start: Start, prints: dict[str, Any]) -> dict[str, str]:
    changed, same_model = {}, start.source and start.source.model_config == config.model
    for flag, old in start.progress.fingerprints.items():
        new = prints.get(flag, old)  # `check_continuity` judges a flag that is left out.
        if isinstance(old, str) and new != old:
            changed[flag] = "has another class or other keys in its state, which would start afresh"
        if isinstance(old, list) and same_model and differs(old, new):
            changed[flag] = "computes something else than it did"
    return changed


def _refuse_or_warn(config: TrainConfig, start: Start, changes: list[str]) -> None:
    flags = config.checkpoint
    if not changes:
        return
    if start.is_own and (load := load_for_changes(start, flags)):
        raise UserError(
            f"--save {flags.save} holds a run whose script differed: {listed(changes)}. Restore "
            f"the script, or pass --load {load} to go on with these changes."
        )
    logger.warning("Changed since the checkpoint: %s.", listed(changes))
