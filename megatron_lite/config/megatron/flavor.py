"""Whose command line it is, and what that Megatron means by it, in plain option values."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from megatron_lite.config.megatron.flags import FLAGS
from megatron_lite.config.options import Config, as_typed, flag, flatten, override
from megatron_lite.config.sections.flavor import Flavor
from megatron_lite.config.sections.model import OTHER_ACTIVATIONS
from megatron_lite.config.train import TrainConfig
from megatron_lite.runtime.errors import UserError, listed

NAMES: dict[Flavor, str] = {"nvidia": "NVIDIA Megatron-LM", "deepspeed": "Megatron-DeepSpeed"}

# Flags that only one of the two has ever had. Our own options are no sign, although most are named
# after one Megatron's: people who never used either write --zero-stage and --rotary-base.
SIGNS = {flavor: [name for name, row in FLAGS.items() if row.only_in == flavor] for flavor in NAMES}

NVIDIA_MUON = {
    "muon_momentum": 0.9,
    "muon_nesterov": False,
    "muon_ns_steps": 5,
    "muon_coefficient_type": "quintic",
    "muon_extra_scale_factor": 1.0,
}
_MUON_FUSES = {"nvidia": ("gate_up",), "deepspeed": ("qkv", "gate_up")}
# Beside a tokenizer's files NVIDIA reads only the second.
_VOCAB_SIZES = {"vocab_size", "padded_vocab_size"}
ENGINE_ACTIVATION = {"use_te_activation_func", "use_transformer_engine_op_fuser"}
# Under Muon the fork reads --muonadamw-*, with these defaults, and not --adam-*.
_FORK_MUON = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-12}

# What --use-checkpoint-args takes from the checkpoint even where a flag says otherwise.
_FORCED = (
    *("use_rotary_position_embeddings", "rotary_percent", "disable_bias_linear", "swiglu"),
    "untie_embeddings_and_output_weights",
)
FORCED_BY_CHECKPOINT = {
    "deepspeed": _FORCED,
    "nvidia": (
        *_FORCED,
        *("num_key_value_heads", "rotary_position_embeddings_theta", "add_qkv_bias"),
        *("normalization", "attention_dropout", "hidden_dropout", "rotary_interleaved"),
    ),
}
# What attends causally whatever the mask says.
_MASKLESS = {
    "deepspeed": "flash attention, the fused softmax or its pipeline engine",
    "nvidia": "Transformer Engine's attention or the fused softmax",
}


@dataclass(frozen=True)
class Reading:
    """How a command line is read."""

    flavor: Flavor | None = None  # None: our own meanings
    reason: str = ""
    is_torn: bool = False  # whether it has flags of both Megatrons, and nothing else decides


def read_signs(given: Mapping[str, Any], typed: Collection[str]) -> Reading:
    """`typed` names what the user wrote, as it was spelled; presets and stored configs are ours."""
    if chosen := given.get("megatron_flavor"):
        return Reading(chosen, "--megatron-flavor says so")
    found = {
        flavor: listed(signs, limit=2)
        for flavor, names in SIGNS.items()
        if (signs := [flag(name) for name in names if name in typed])
    }
    reason = ", and ".join(f"only {NAMES[flavor]} has {signs}" for flavor, signs in found.items())
    if len(found) > 1:
        return Reading("deepspeed", reason, is_torn=True)
    return Reading(next(iter(found), None), reason)


def meanings(
    flavor: str | None, given: Mapping[str, Any], typed: Collection[str]
) -> dict[str, Any]:
    """The options whose values differ from `given` when this Megatron reads the command line."""
    if flavor is None:
        return {}
    meant = dict(_optimizer(flavor, given, typed)) | dict(_model(flavor, given, typed))
    if "tokenizer_type" in typed:
        meant |= tokenizer_meanings(flavor, given["tokenizer_type"], given.get("vocab_size", 0))
        is_sized_by_files = given["tokenizer_type"] not in (None, "NullTokenizer", "ByteTokenizer")
        if flavor == "nvidia" and is_sized_by_files and _VOCAB_SIZES & {*typed} == {"vocab_size"}:
            meant["vocab_size"] = 0
    return {name: value for name, value in meant.items() if given.get(name) != value}


def tokenizer_meanings(flavor: str | None, kind: str | None, vocab_size: int) -> dict[str, Any]:
    if flavor == "nvidia" and kind in ("Llama2Tokenizer", "SentencePieceTokenizer"):
        return {"tokenizer_type": "GPTSentencePieceTokenizer"}  # no BOS, and no added tokens
    if flavor == "nvidia" and kind == "NullTokenizer" and vocab_size:
        return {"vocab_size": vocab_size - 1}  # NVIDIA's count includes the EOD.
    return {}


def preprocess_flags_as_meant(config: Config) -> tuple[Config, str | None]:
    """The same for `preprocess`, where only the tokenizer differs, and the line that says so."""
    given = flatten(config)
    reading = read_signs(given, ())
    if not reading.flavor and given["keep_sequential_samples"]:
        reading = Reading("nvidia", f"only {NAMES['nvidia']} has --keep-sequential-samples")
    if not reading.flavor:
        return config, None
    meant = tokenizer_meanings(reading.flavor, given["tokenizer_type"], given["vocab_size"])
    return override(config, **meant), _line(f"{NAMES[reading.flavor]} means them", reading, meant)


def _takes_our_defaults(typed: Collection[str]) -> bool:
    return any(name in typed for name in ("preset", "hf_model", "hf_config"))


def _optimizer(
    flavor: str, given: Mapping[str, Any], typed: Collection[str]
) -> Iterator[tuple[str, Any]]:
    name = given.get("optimizer")
    if name is None and flavor == "deepspeed" and not _takes_our_defaults(typed):
        yield "optimizer", "adam"
    elif "optimizer" not in typed:
        return
    elif (flavor, name) == ("nvidia", "adam"):
        yield "optimizer", "adamw"
    elif (flavor, name) == ("nvidia", "muon"):
        yield from ((key, value) for key, value in NVIDIA_MUON.items() if key not in given)
    elif name == "muon":
        for key, value in _FORK_MUON.items():
            is_open = f"adam_{key}" in typed or f"adam_{key}" not in given
            if is_open and f"muonadamw_{key}" not in typed:
                yield f"adam_{key}", value
    if name == "muon" and not _takes_our_defaults(typed):
        splits = (f"muon_split_{fused}" for fused in _MUON_FUSES[flavor])
        yield from ((key, False) for key in splits if key not in given)


def _has_tanh_kernel(flavor: str, given: Mapping[str, Any], typed: Collection[str]) -> bool:
    """The fused bias-and-GELU kernel, which both use by default, and Transformer Engine's."""
    is_unfused = (
        "no_bias_gelu_fusion" in typed
        or (flavor == "deepspeed" and "onnx_safe" in typed)
        or given.get("disable_bias_linear")
    )
    is_gelu = not any(given.get(name) for name in OTHER_ACTIVATIONS)
    return is_gelu and (not is_unfused or not ENGINE_ACTIVATION.isdisjoint(typed))


def _model(
    flavor: str, given: Mapping[str, Any], typed: Collection[str]
) -> Iterator[tuple[str, Any]]:
    is_open = "openai_gelu" not in given and not _takes_our_defaults(typed)
    if is_open and _has_tanh_kernel(flavor, given, typed):
        yield "openai_gelu", True
    # NVIDIA's default, which it reads only with --use-rope-scaling.
    is_idle = given.get("rope_scaling_factor") == 8 and "rope_scaling_type" not in given
    if flavor == "nvidia" and is_idle and not _takes_our_defaults(typed):
        yield "rope_scaling_factor", 1.0
    # Neither's RoPE reads position ids. Behind the attention mask a restart changes nothing.
    restarts = given.get("reset_position_ids") and not given.get("reset_attention_mask")
    if restarts and "reset_position_ids" in typed and given.get("use_rotary_position_embeddings"):
        yield "reset_position_ids", False


def describe(reading: Reading, given: Mapping[str, Any], typed: Collection[str]) -> str:
    """The line that says whose meanings hold. Refuses if that is unclear and matters."""
    meant = meanings(reading.flavor, given, typed)
    if reading.is_torn:
        rival = meanings("nvidia", given, typed)
        if differing := [flag(key) for key in meant | rival if meant.get(key) != rival.get(key)]:
            raise UserError(
                f"The flags are of both Megatrons: {reading.reason}. The two differ in "
                f"{listed(differing)}. Pass --megatron-flavor nvidia or deepspeed."
            )
    whose = f"{NAMES[reading.flavor]} means them" if reading.flavor else "this run recorded them"
    if reading.is_torn:
        whose = "both Megatrons mean them"
    return _line(whose, reading, meant)


def _line(whose: str, reading: Reading, meant: Mapping[str, Any]) -> str:
    values = " ".join(as_typed(name, value) for name, value in meant.items())
    return f"Reading the flags as {whose} ({reading.reason})" + (f": {values}." if meant else ".")


def trap_warnings(config: TrainConfig, given: Collection[str]) -> Iterator[str]:
    """For flags that do less in Megatron than here. `given` names those set, as spelled."""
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
    for name in ("profile_step_start", "profile_step_end", "use_pytorch_profiler"):
        logs = config.logging
        if not logs.profile and getattr(logs, name) != getattr(type(logs), name):
            yield f"{flag(name)} does nothing without --profile, as in Megatron."
    if "deepspeed" in given and config.checkpoint.no_load_optim:
        yield (
            "--no-load-optim starts the optimizer and the schedule afresh. Megatron-DeepSpeed "
            "ignores it under --deepspeed: drop the flag for that."
        )
    flavor = config.megatron.megatron_flavor
    is_exact_there = flavor == "nvidia" and not _has_tanh_kernel(flavor, flatten(model), given)
    if is_exact_there and "openai_gelu" in given and model.openai_gelu:
        yield (
            f"--openai-gelu gives GELU the tanh form. Current versions of {NAMES['nvidia']} "
            "ignore it, and would compute the exact form here: drop the flag for that."
        )
    if flavor == "nvidia" and "rampup_batch_size" in given and config.batch.rampup_batch_size:
        yield (
            f"--rampup-batch-size grows the batch. Current versions of {NAMES['nvidia']} ignore "
            "it: drop the flag for that."
        )
    splits = optimizer.optimizer == "muon" and optimizer.muon_split_qkv
    if flavor == "nvidia" and splits and model.experimental_attention_variant:
        yield (
            "Muon splits the input projection of DeltaNet layers as it does QKV, whereas NVIDIA "
            "Megatron-LM takes it as one matrix. --muon-no-split-qkv joins both."
        )
    if flavor and "reset_attention_mask" in given and config.data.reset_attention_mask:
        yield (
            f"--reset-attention-mask keeps documents apart. {NAMES[flavor]} ignores it with "
            f"{_MASKLESS[flavor]}: drop the flag for that."
        )
