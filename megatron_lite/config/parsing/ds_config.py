"""A DeepSpeed JSON file, read as options. Each key is mapped, changes no result, or is refused."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import hjson

from megatron_lite.config.options import as_typed, options_of
from megatron_lite.config.sections.parallel import ZERO_TUNING_SIZES, zero_tuning_faults
from megatron_lite.config.train import TrainConfig
from megatron_lite.runtime.errors import Problems, UserError, suggest
from megatron_lite.runtime.text_file import read_text

ACCUMULATION = "gradient_accumulation_steps"
_ZERO = "zero_optimization."
_OPTIONS = {
    "train_batch_size": "global_batch_size",
    "train_micro_batch_size_per_gpu": "micro_batch_size",
    "gradient_clipping": "clip_grad",
    "bf16.enabled": "bf16",
    "bfloat16.enabled": "bf16",
    "fp16.enabled": "fp16",
    "fp16.loss_scale": "loss_scale",
    "fp16.initial_scale_power": "initial_loss_scale",
    "fp16.loss_scale_window": "loss_scale_window",
    "fp16.hysteresis": "hysteresis",
    "fp16.min_loss_scale": "min_loss_scale",
    _ZERO + "stage": "zero_stage",
    _ZERO + "cpu_offload": "offload_optimizer",
    _ZERO + "offload_optimizer.device": "offload_optimizer",
    _ZERO + "offload_param.device": "offload_param",
}
# Megatron builds the optimizer and the schedule from flags, so these can only be compared.
_COMPARED = {
    "optimizer.params.lr": "lr",
    "optimizer.params.eps": "adam_eps",
    "optimizer.params.weight_decay": "weight_decay",
    "optimizer.params.betas.0": "adam_beta1",
    "optimizer.params.betas.1": "adam_beta2",
    "scheduler.params.warmup_max_lr": "lr",
    "scheduler.params.warmup_num_steps": "lr_warmup_iters",
}


def _keys(names: str, prefix: str = "") -> list[str]:
    return [prefix + name for name in names.split()]


_TUNING = [_ZERO + name for name in ZERO_TUNING_SIZES]
# These keys, and all under them.
_NO_EFFECT = _keys(
    """steps_per_print wall_clock_breakdown memory_breakdown dump_state flops_profiler comms_logger
    tensorboard wandb csv_monitor zero_allow_untested_optimizer zero_force_ds_cpu_optimizer
    communication_data_type data_types.grad_accum_dtype prescale_gradients gradient_predivide_factor
    sparse_gradients activation_checkpointing aio checkpoint pipeline bf16.loss_scale
    bfloat16.loss_scale bf16.immediate_grad_update fp16.auto_cast"""
) + _keys(
    """overlap_comm contiguous_gradients reduce_scatter allgather_partitions round_robin_gradients
    zero_hpz_partition_size ignore_unused_parameters offload_optimizer offload_param
    stage3_gather_16bit_weights_on_model_save stage3_gather_fp16_weights_on_model_save""",
    _ZERO,
)
# Features that change the maths: accepted only when switched off.
_REFUSED = _keys(
    """amp torch_autocast curriculum_learning data_efficiency compression_training elasticity
    progressive_layer_drop sparse_attention quantize_training eigenvalue autotuning hybrid_engine
    fp16.consecutive_hysteresis fp16.fp16_master_weights_and_grads"""
) + _keys("weights gradients nontrainable_weights", _ZERO + "zero_quantized_")


@dataclass
class DeepSpeedFile:
    path: Path
    values: dict[str, Any] = field(default_factory=dict)  # our options
    accumulation_steps: int | None = None
    accepted: list[str] = field(default_factory=list)  # keys that change no result
    unused_blocks: list[str] = field(default_factory=list)
    states_clipping: bool = False  # "auto" does: it asks for --clip-grad.


def read_ds_config(path: Path, given: Mapping[str, Any], problems: Problems) -> DeepSpeedFile:
    """What the file says. A key that contradicts an option in `given` is a problem."""
    result = DeepSpeedFile(path)
    entries = dict(_leaves(_parse(path), ""))
    tuning = {}
    for key, value in entries.items():
        block = key.split(".")[0]
        try:
            if value == "auto" or value is None:  # "auto" asks for the trainer's own value.
                continue
            if block == "fp16" and key != "fp16.enabled" and not _uses_fp16(entries, given):
                continue
            if key in _OPTIONS or key in _COMPARED:
                name = (_OPTIONS | _COMPARED)[key]
                meant = _meaning(key, name, value)
                _compare(name, meant, given, result.values)
                result.values |= {name: meant} if key in _OPTIONS else {}
            elif key == ACCUMULATION:
                result.accumulation_steps = _count(value, 1)
            elif key in _TUNING:
                tuning[key.removeprefix(_ZERO)] = _count(value, 0)
            elif block not in ("optimizer", "scheduler"):
                result.accepted.append(_accept(key, value, entries))
        except UserError as error:
            problems.add(f'{path} has "{key}": {json.dumps(value)}, but {error}')
    result.accepted = list(dict.fromkeys(result.accepted))
    result.states_clipping = entries.get("gradient_clipping") is not None
    blocks = {key.split(".")[0] for key in entries}
    result.unused_blocks = sorted(blocks & {"optimizer", "scheduler"})
    if result.values.get("fp16") and "initial_loss_scale" not in given:
        result.values.setdefault("initial_loss_scale", 2.0**16)
    if tuning:
        result.values["zero_tuning"] = json.dumps(tuning)
    return result


def add_zero_tuning(beneath: str, added: str) -> str:
    """The keys of both. Faulty text is kept as it is, for the checks to name."""
    if any(zero_tuning_faults(added)):
        return added
    return json.dumps(json.loads(beneath) | json.loads(added or "{}"))


def _parse(path: Path) -> dict[str, Any]:
    def refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise UserError(f'{path} has "{key}" twice in one block. Keep one.')
        return dict(pairs)

    text = read_text(path, "--deepspeed_config")
    try:  # DeepSpeed reads Hjson too, so files in use have comments and trailing commas.
        content = hjson.loads(text, object_pairs_hook=refuse_repeats)
    except hjson.HjsonDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
    except (IndexError, OverflowError, RecursionError):  # How hjson meets some broken files.
        raise UserError(f"{path} is not valid JSON.") from None
    if not isinstance(content, dict) or not text.strip():
        raise UserError(f"{path} must hold one JSON object of DeepSpeed settings.")
    return content


def _leaves(block: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in block.items():
        if isinstance(value, list) and key == "betas":
            value = dict(enumerate(value))
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _uses_fp16(entries: Mapping[str, Any], given: Mapping[str, Any]) -> bool:
    return entries.get("fp16.enabled") is True or bool(given.get("fp16"))


def _count(value: Any, least: int) -> int:
    if type(value) not in (int, float) or not least <= value < 2**63 or value != int(value):
        raise UserError(f"it must be a whole number, {least} or more.")
    return int(value)


def _meaning(key: str, name: str, value: Any) -> Any:
    if key.endswith(".device"):
        if value not in ("cpu", "none"):
            raise UserError('offloading goes to "cpu" or "none" only.')
        return value == "cpu"
    if key == "fp16.initial_scale_power":
        return 2.0 ** min(_count(value, 0), 127)
    meant = options_of(TrainConfig)[name].convert(value)
    return meant or None if name == "loss_scale" else meant


def _compare(name: str, meant: Any, given: Mapping[str, Any], read: Mapping[str, Any]) -> None:
    if read.get(name, meant) != meant:
        raise UserError("another of its keys says otherwise. Keep one.")
    precisions = ("bf16", "fp16", "auto_precision")
    rivals = [other for other in precisions if other != name and given.get(other)]
    if meant and name in precisions and rivals:
        name = rivals[0]
    elif given.get(name, meant) == meant:
        return
    raise UserError(f"{as_typed(name, given[name])} is given. Make them agree, or drop one.")


def _accept(key: str, value: Any, entries: Mapping[str, Any]) -> str:
    """The name to report this key under, if it changes no result."""
    for name in [*_NO_EFFECT, *_REFUSED]:
        if f"{key}.".startswith(f"{name}."):
            if name in _REFUSED and entries.get(f"{name}.enabled", value):
                raise UserError(f"{name} is not supported, and would change the run. Remove it.")
            if ".offload_" in name and f"{name}.device" not in entries:
                raise UserError(f'{name} has no "device". Set it to "cpu" or "none".')
            return key.removeprefix(_ZERO) if name.startswith(_ZERO) else name
    known = [*_OPTIONS, *_TUNING, *_NO_EFFECT, *_REFUSED, ACCUMULATION]
    raise UserError(f"that key is unknown.{suggest(key, known) or ' Remove it.'}")
