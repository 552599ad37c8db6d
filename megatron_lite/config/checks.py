"""Everything about a run that can be checked without opening a file."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from megatron_lite.config import architecture, experts
from megatron_lite.config.layout import (
    Faults,
    batch_divides,
    data_parallel_only,
    decoder_split_faults,
    divisors,
    layout_faults,
    nearest_layout,
)
from megatron_lite.config.options import flag, flatten, override
from megatron_lite.config.sections.batch import LENGTHS, MAX_RAMP_STEPS, BatchConfig
from megatron_lite.config.sections.model import OWN_ROPE_OPTIONS, ModelConfig
from megatron_lite.config.sections.parallel import zero_tuning_faults
from megatron_lite.config.train import TrainConfig
from megatron_lite.runtime.errors import Problems, counted

# A run may set at most one option of each group.
EXCLUSIVE = (
    ("train_iters", "train_samples", "epochs"),
    ("lr_warmup_iters", "lr_warmup_samples", "lr_warmup_tokens", "lr_warmup_fraction"),
    ("lr_decay_iters", "lr_decay_samples", "lr_decay_tokens"),
    ("lr_wsd_decay_iters", "lr_wsd_decay_samples"),
    ("override_opt_param_scheduler", "use_checkpoint_opt_param_scheduler"),
    ("bf16", "fp16", "auto_precision"),
    ("hf_model", "hf_config"),
    ("profile", "profile_steps"),
    ("rampup_batch_size", "step_batch_size_schedule"),
    ("keep_last", "save_retain_interval"),
    *architecture.EXCLUSIVE,
)
# Options that would do nothing without another one.
_NEEDS = {
    "load": ("load_tag", "exit_on_missing_checkpoint"),
    "save": ("keep_last", "push_to_hub", "export_hf"),
    "keep_last": ("keep_every",),
    "save_interval": ("save_retain_interval",),
    "trace_dir": ("profile_steps",),
    "wandb_project": ("wandb_exp_name", "wandb_entity", "wandb_save_dir"),
    "lr_constant_plus_cooldown": ("lr_constant_plus_cooldown_frac",),
    "cooldown_iters": ("cooldown_lr", "cooldown_style"),
    "fp8_format": ("first_last_layers_bf16",),
    "first_last_layers_bf16": ("num_layers_at_start_in_bf16", "num_layers_at_end_in_bf16"),
    "sliding_window": ("full_attention_layers",),
    **architecture.NEEDS,
    **experts.NEEDS,
    "lora_rank": ("lora_alpha", "lora_dropout", "lora_target_modules", "merge_lora"),
}
_STYLE_OPTIONS = {
    "constant": ("lr_constant_plus_cooldown",),
    "WSD": ("lr_wsd_decay_iters", "lr_wsd_decay_samples", "lr_wsd_decay_style"),
    "infinite-": (
        "constant_lr",
        "lr_cooldown_fraction",
        "lr_cooldown_tokens",
        "lr_constant_fraction",
        "lr_constant_tokens",
    ),
}


@dataclass(frozen=True)
class ModelRules:
    """What a backend asks of the flags. The defaults suit a model that they do not describe."""

    sizes: tuple[str, ...] = ()  # the options that must be given
    faults: Faults = lambda _: ()
    split_faults: Faults = data_parallel_only  # of a layout's tensor and pipeline sizes


def _decoder_faults(config: TrainConfig) -> Iterator[str]:
    model, seq_length = config.model, config.batch.seq_length
    heads = model.num_attention_heads
    if heads and model.hidden_size:
        if model.hidden_size % heads and not (model.kv_channels or model.multi_latent_attention):
            yield (
                f"--num-attention-heads {heads} must divide --hidden-size {model.hidden_size}. "
                "Change one, or give the head size as --kv-channels."
            )
        elif model.use_rotary_position_embeddings and model.rotary_size % 2:
            yield (
                f"RoPE turns pairs of channels, and a head has {model.rotary_size} to turn. "
                "Make it even with --kv-channels, --rotary-percent or --qk-pos-emb-head-dim."
            )
        if heads % model.kv_heads:
            yield (
                f"--num-key-value-heads {model.kv_heads} must divide --num-attention-heads {heads}."
            )
        if not model.ffn_size:
            yield f"--hidden-size {model.hidden_size} with --swiglu needs a --ffn-hidden-size."
    if seq_length > (model.max_position_embeddings or 0):
        yield (
            f"--seq-length {seq_length} is above --max-position-embeddings "
            f"{model.max_position_embeddings}. Lower the first or raise the second."
        )
    yield from _rope_scaling(model)
    yield from architecture.architecture_faults(model, seq_length)
    yield from experts.expert_faults(model)
    if model.num_layers and any(layer >= model.num_layers for layer in model.full_attention_layers):
        yield f"--full-attention-layers counts from 0, so each must be below {model.num_layers}."
    if 1 in (model.hidden_dropout, model.attention_dropout):
        yield "--hidden-dropout and --attention-dropout must be below 1."


def _rope_scaling(model: ModelConfig) -> Iterator[str]:
    kind, defaults = model.rope_scaling_type, ModelConfig()
    if kind != "none" and not model.use_rotary_position_embeddings:
        yield "--rope-scaling-type needs --use-rotary-position-embeddings."
    if kind == "none" and model.rope_scaling_factor != 1:
        yield "--rope-scaling-factor needs a --rope-scaling-type: linear, llama3 or yarn."
    for owner, names in OWN_ROPE_OPTIONS.items():
        for name in names:
            value = getattr(model, name)
            if kind != owner and value != getattr(defaults, name):
                yield f"{flag(name)} belongs to --rope-scaling-type {owner}. Set that, or drop it."
            elif value is not None and value <= 0:
                yield f"{flag(name)} must be above 0, not {value:g}."
    if model.rope_high_freq_factor <= model.rope_low_freq_factor:
        yield "--rope-high-freq-factor must be above --rope-low-freq-factor."
    if model.rope_beta_fast < model.rope_beta_slow:
        yield "--rope-beta-fast must be at least --rope-beta-slow."


DECODER_RULES = ModelRules(
    ("num_layers", "hidden_size", "num_attention_heads"), _decoder_faults, decoder_split_faults
)


def resolve(config: TrainConfig, world_size: int, rules: ModelRules = DECODER_RULES) -> TrainConfig:
    """The config with what follows from it filled in, or an error that lists every problem."""
    config = override(config, zero_stage=max(config.parallel.zero_stage, 1))
    batch, layout = config.batch, config.parallel
    replicas = max(layout.data_parallel_size(world_size), 1)
    filled = override(
        config,
        global_batch_size=batch.global_batch_size or batch.default_size(replicas),
        max_position_embeddings=config.model.max_position_embeddings or batch.seq_length or None,
    )
    problems = Problems()
    for message in itertools.chain(
        _missing(config, rules.sizes),
        _combinations(config),
        rules.faults(filled),
        batch_faults(filled.batch),
        _ranges(config, world_size),
        zero_tuning_faults(layout.zero_tuning),
    ):
        problems.add(message)

    faults = list(layout_faults(config, world_size, rules.split_faults))
    if faults:
        nearest = nearest_layout(config, world_size, rules.split_faults)
        problems.add(f"{' '.join(faults)} The nearest layout that works has {nearest}.")
    elif batch.micro_batch_size and not batch_divides(filled, world_size):
        problems.add(_uneven_batch(filled, replicas))
    problems.raise_if_any()
    return filled


def _missing(config: TrainConfig, sizes: tuple[str, ...]) -> Iterator[str]:
    values = flatten(config)
    missing = [
        flag(name) for name in (*sizes, "seq_length", "micro_batch_size") if not values[name]
    ]
    if config.schedule.lr is None:
        missing.append("--lr")
    if not any(values[name] for name in LENGTHS):
        missing.append("a length (--train-iters, --train-samples, --train-tokens or --epochs)")
    if missing:
        yield f"Missing: {', '.join(missing)}. Pass flags, or start from --preset or --config."


def _combinations(config: TrainConfig) -> Iterator[str]:
    values: dict[str, Any] = flatten(config)
    defaults = flatten(TrainConfig())
    chosen = {name for name, value in values.items() if value and value != defaults[name]}
    for group in EXCLUSIVE:
        given = [flag(name) for name in group if name in chosen]
        if len(given) > 1:
            yield f"{' and '.join(given)} exclude each other. Keep one."
    for needed, names in _NEEDS.items():
        for name in sorted(chosen.intersection(names)) if needed not in chosen else ():
            wanted = flag(needed) + " above 1" * (needed == "num_experts")
            yield f"{flag(name)} does nothing without {wanted}. Add that, or drop it."
    schedule = config.schedule
    for style, names in _STYLE_OPTIONS.items():
        for name in sorted(chosen.intersection(names)):
            if not schedule.lr_decay_style.startswith(style):
                yield (
                    f"{flag(name)} belongs to --lr-decay-style {style.replace('-', '-*')}, not "
                    f"{schedule.lr_decay_style}. Change the style, or drop the flag."
                )
    for name in ("min_lr", "lr_warmup_init", "cooldown_lr"):
        if schedule.lr is not None and values[name] > schedule.lr:
            yield f"{flag(name)} {values[name]:g} is above --lr {schedule.lr:g}. Lower it."
    yield from _embedding_rates(config)
    if config.precision.min_loss_scale > config.precision.initial_loss_scale:
        yield "--min-loss-scale is above --initial-loss-scale. Lower it."
    for growing in sorted(chosen & {"rampup_batch_size", "step_batch_size_schedule"}):
        for name in sorted(chosen & {"lr_warmup_iters", "lr_decay_iters", "lr_wsd_decay_iters"}):
            yield (
                f"With {flag(growing)} steps differ in size, so give {flag(name)} as "
                f"{flag(name.replace('iters', 'samples'))}."
            )


def _embedding_rates(config: TrainConfig) -> Iterator[str]:
    peak, floor = config.schedule.decoupled_lr, config.schedule.decoupled_min_lr
    if peak is None and floor is not None:
        yield "--decoupled-min-lr does nothing without --decoupled-lr. Add that, or drop it."
    elif peak is not None and peak < (config.schedule.min_lr if floor is None else floor):
        yield f"--decoupled-lr {peak:g} is below its last rate. Pass a lower --decoupled-min-lr."
    is_special = peak is not None or not config.optimizer.embedding_weight_decay
    if is_special and config.finetuning.lora_rank:
        yield (
            "LoRA does not train the embeddings, so drop --decoupled-lr and "
            "--no-embedding-weight-decay."
        )


def batch_faults(batch: BatchConfig) -> Iterator[str]:
    first, full = batch.global_batch_size, batch.global_batch_size
    if batch.rampup_batch_size and len(batch.rampup_batch_size) != 3:
        yield "--rampup-batch-size takes three numbers: START INCREMENT SAMPLES."
    elif batch.rampup_batch_size:
        first, increment, samples = batch.rampup_batch_size
        if not (0 < first < full and increment and (full - first) % increment == 0):
            yield (
                f"--rampup-batch-size cannot reach --global-batch-size {full} from {first} in "
                f"steps of {increment}. Start below it, with an increment that divides the gap."
            )
        elif (steps := _ramp_steps(first, increment, samples, full)) > MAX_RAMP_STEPS:
            yield (
                f"--rampup-batch-size over {samples:,} samples takes about {steps:,.0f} steps, and "
                f"the limit is {MAX_RAMP_STEPS:,}. Its third number counts samples, not tokens: "
                "lower it."
            )
    if batch.size_schedule:
        yield from _size_schedule_faults(batch)
    elif batch.train_samples and batch.train_samples < first:
        yield f"--train-samples {batch.train_samples} is less than one batch of {first}. Raise it."


def _size_schedule_faults(batch: BatchConfig) -> Iterator[str]:
    if batch.global_batch_size != batch.size_schedule[-1][1]:
        yield (
            f"--step-batch-size-schedule ends with a batch of {batch.size_schedule[-1][1]}, not "
            f"--global-batch-size {batch.global_batch_size}. Drop the second flag."
        )
    pairs = itertools.pairwise(batch.size_schedule)
    steps = sum((stop - start) // size for (start, size), (stop, _) in pairs)
    if batch.seq_length and steps > MAX_RAMP_STEPS:
        yield (
            f"--step-batch-size-schedule takes {steps:,} steps to reach its last batch, and the "
            f"limit is {MAX_RAMP_STEPS:,}. Lower its thresholds, or raise its batches."
        )


def _ramp_steps(first: int, increment: int, samples: int, full: int) -> float:
    """Each size gets an equal share of the samples; the sum of 1 / size is taken as an integral."""
    samples_per_size = samples * increment / (full - first)
    return samples_per_size * (1 / first + math.log((full - increment) / first) / increment)


def _uneven_batch(config: TrainConfig, replicas: int) -> str:
    batch = config.batch
    micro, full = batch.micro_batch_size, batch.global_batch_size
    unit = micro * replicas
    rule = f"--micro-batch-size {micro} x {counted(replicas, 'data-parallel rank')} = {unit}"
    if batch.size_schedule:
        return f"Each batch of --step-batch-size-schedule must be a multiple of {rule}."
    if full % unit == 0:
        return f"--rampup-batch-size's start and increment must be multiples of {rule}."
    fix = f"Use --global-batch-size {max(round(full / unit), 1) * unit}"
    if full % replicas == 0:
        smaller = max(size for size in divisors(full // replicas) if size < micro)
        fix += f", or --micro-batch-size {smaller}, which keeps the result"
    return f"--global-batch-size {full} must be a multiple of {rule}. {fix}."


def _ranges(config: TrainConfig, world_size: int) -> Iterator[str]:
    skip, profile = config.batch.train_range_to_skip, config.logging.profile_steps
    if len(skip) % 2 or any(first > last for first, last in config.batch.skipped_ranges):
        yield "--train-range-to-skip takes pairs of steps, FIRST LAST, each pair in order."
    retain, interval = config.checkpoint.save_retain_interval, config.checkpoint.save_interval
    if retain and interval and retain % interval:
        yield f"--save-retain-interval {retain} must be a multiple of --save-interval {interval}."
    if profile and (len(profile) != 2 or profile[0] > profile[1]):
        yield "--profile-steps takes two steps, FIRST LAST, with FIRST no later than LAST."
    logs = config.logging
    if logs.profile and logs.profile_step_end <= logs.profile_step_start:
        yield f"--profile-step-end must be above --profile-step-start {logs.profile_step_start}."
    if (profile or logs.profile) and max(logs.profile_ranks, default=0) >= world_size:
        yield f"--profile-ranks counts from 0, so each must be below {world_size}."
