"""Megatron's other ways to say what our options say."""

import functools
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, make_dataclass
from pathlib import Path
from typing import Any, Literal

from megatron_lite.config.layer_pattern import layer_pattern
from megatron_lite.config.megatron.flags import FLAGS, MegatronFlag
from megatron_lite.config.options import build, flag, option, options_of
from megatron_lite.config.train import TrainConfig
from megatron_lite.runtime.errors import UserError
from megatron_lite.runtime.text_file import read_text

# Apex's fused Adam decouples its weight decay.
_OPTIMIZER_NAMES = {"apex.adam": "adamw", "apex.sgd": "sgd", "dist_muon": "muon"}
_ZERO_STAGES = {"no_shard": 1, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}
_ROPE = "use_rotary_position_embeddings"
_ORIGINAL = "rope_original_max_position_embeddings"
_LLAMA3_ROPE = {"rope_scaling_factor": 8.0, _ORIGINAL: 8192}
_YARN = [name for name, row in FLAGS.items() if name.startswith("yarn_") and row.means]
_Positions = Literal["learned_absolute", "rope", "yarn", "none", "mrope", "relative"]


@dataclass(frozen=True)
class _SpellingsWithRules:
    """Those that depend on other flags, so that a row's `means` cannot describe them."""

    group_query_attention: bool = option(False, "Make --num-query-groups count.")
    num_query_groups: int = option(1, "With the above: --num-key-value-heads.", minimum=1)
    position_embedding_type: _Positions | None = option(
        None, "rope is --use-rotary-position-embeddings; yarn also scales it."
    )
    no_position_embedding: bool = option(False, "No learned positions, which RoPE implies.")
    use_rope_scaling: bool = option(False, "Llama 3's RoPE scaling: by 8, from 8,192 tokens.")
    rope_type: Literal["rope", "yarn"] | None = option(
        None, "MLA: --rope-scaling-type none or yarn."
    )
    rotary_scaling_factor: float | None = option(
        None, "YaRN's factor, from 4,096 tokens.", minimum=1
    )
    window_size: str | None = option(None, "LEFT,0: --sliding-window LEFT + 1.")
    window_attn_skip_freq: str | None = option(
        None, "N: every Nth layer has no window. Or a list, 1 for a window."
    )
    pretrained_checkpoint: str | None = option(
        None, "--load of this, with --finetune, while --load holds no checkpoint."
    )
    train_iters_to_skip: tuple[int, ...] = option(
        (),
        "--train-range-to-skip for single steps.",
        aliases=("iterations_to_skip",),
        minimum=1,
        repeatable=True,
    )
    ddp_bucket_size: int | None = option(None, "reduce_bucket_size of --zero-tuning.", minimum=1)
    use_torch_fsdp2: bool = option(False, "--zero-stage 3.")
    torch_fsdp2_no_reshard_after_forward: bool = option(False, "With the above: --zero-stage 2.")
    use_megatron_fsdp: bool = option(False, "The --zero-stage that shards what the next flag says.")
    data_parallel_sharding_strategy: Literal[
        "no_shard", "optim", "optim_grads", "optim_grads_params"
    ] = option("optim_grads_params", "With the above: stage 1, 1, 2 or 3.")
    per_split_data_args_path: str | None = option(
        None, "JSON file with the words of --train-data-path, --valid-... and --test-data-path."
    )
    ds_fused_adam: bool = option(False, "Make --optimizer adam mean adamw.")
    cpu_optimizer: bool = option(False, "The same, with --offload-optimizer.")
    muonadamw_beta1: float | None = option(None, "--adam-beta1 under --optimizer muon.")
    muonadamw_beta2: float | None = option(None, "--adam-beta2 under --optimizer muon.")
    muonadamw_eps: float | None = option(None, "--adam-eps under --optimizer muon.")


def _meanings(row: MegatronFlag, value: Any) -> dict[str, Any]:
    options = options_of(TrainConfig)
    texts = {name: text for name, _, text in (word.partition("=") for word in row.means.split())}
    return {
        name: options[name].convert({"VALUE": value, "": True, "false": False}.get(text, text))
        for name, text in texts.items()
    }


def _declare(name: str, row: MegatronFlag) -> tuple[str, Any, Any]:
    """A switch, or an option that takes what the one behind its VALUE takes."""
    if not (target := re.search(r"(\w+)=VALUE", row.means)):
        return name, bool, option(False, row.reason)
    ours = options_of(TrainConfig)[target[1]]
    hint = tuple[ours.kind, ...] if ours.is_list else ours.kind  # type: ignore[name-defined]
    return name, hint | None, option(None, row.reason, minimum=ours.minimum, maximum=ours.maximum)


Spellings = make_dataclass(
    "Spellings",
    [_declare(name, row) for name, row in FLAGS.items() if row.means],
    bases=(_SpellingsWithRules,),
    namespace={"__doc__": "Megatron's other spellings."},
    frozen=True,
)


def _mean(values: dict[str, Any], spelling: str, **meanings: Any) -> None:
    for name, value in meanings.items():
        if values.setdefault(name, value) != value:
            raise UserError(
                f"{spelling} means {name} = {value}, but that is also given as {values[name]}. "
                "Keep one of them."
            )


def _positions(other: Any, values: dict[str, Any], beneath: Mapping[str, Any]) -> None:
    kind = other.position_embedding_type
    if kind in ("none", "mrope", "relative"):
        raise UserError(
            f"--position-embedding-type {kind} is not supported: use learned_absolute, rope or "
            "yarn."
        )
    if kind:
        _mean(values, "--position-embedding-type", **{_ROPE: kind != "learned_absolute"})
    given = {**beneath, **values}
    if other.no_position_embedding and not given.get(_ROPE):
        raise UserError(
            "--no-position-embedding is not supported without --use-rotary-position-embeddings: "
            "the decoder needs positions of one kind or the other."
        )
    if other.use_rope_scaling:
        _mean(values, "--use-rope-scaling", rope_scaling_type="llama3")
        values |= _LLAMA3_ROPE | values

    # Latent attention has YaRN unless --rope-type says rope, and reads no --yarn-* flag.
    is_latent, factor = given.get("multi_latent_attention"), other.rotary_scaling_factor
    is_yarn = kind == "yarn"
    if is_latent:
        is_yarn = other.rope_type == "yarn" or bool(factor and not other.rope_type)
    if (is_latent or not is_yarn) and (idle := [n for n in _YARN if getattr(other, n) is not None]):
        raise UserError(
            f"{flag(idle[0])} does nothing without --position-embedding-type yarn, or with "
            "--multi-latent-attention. Drop it."
        )
    if is_yarn:
        _mean(values, "YaRN", rope_scaling_type="yarn")
        if factor:
            _mean(values, "--rotary-scaling-factor", rope_scaling_factor=factor)
        if _ORIGINAL not in beneath and other.yarn_original_max_position_embeddings is None:
            values.setdefault(_ORIGINAL, 4096)
    elif factor not in (None, 1) or other.rope_type == "yarn":
        raise UserError(
            "--rope-type yarn and --rotary-scaling-factor do nothing here. YaRN needs "
            "--position-embedding-type yarn, or --multi-latent-attention without --rope-type rope."
        )
    elif is_latent and other.rope_type:
        _mean(values, "--rope-type", rope_scaling_type="none")


def _window(other: _SpellingsWithRules, values: dict[str, Any], layers: int) -> None:
    if other.window_size is not None:
        sides = re.fullmatch(r"\(?(-1|\d{1,10}), ?0\)?", other.window_size)
        if not sides:
            raise UserError(
                f"--window-size {other.window_size} is not supported: it takes LEFT,0, as in "
                "127,0, because a token attends to no later one."
            )
        _mean(values, "--window-size", sliding_window=int(sides[1]) + 1 or None)
    if (text := other.window_attn_skip_freq) is not None:
        period = int(text) if text.isdecimal() and len(text) < 10 else 0
        marks = [(n + 1) % period for n in range(layers)] if period else layer_pattern(text)
        if not marks or len(marks) != layers:
            raise UserError(
                "--window-attn-skip-freq needs --num-layers, and takes a number N, so that every "
                'Nth layer has no window, or a 0 or 1 for each layer, such as "[1,1,1,0]*3".'
            )
        unlimited = tuple(n for n, has_window in enumerate(marks) if not has_window)
        _mean(values, "--window-attn-skip-freq", full_attention_layers=unlimited)


def _holds_checkpoint(folder: str | None) -> bool:
    names = ("latest_checkpointed_iteration.txt", "iter_" + "[0-9]" * 7)
    return folder is not None and any(any(Path(folder).glob(name)) for name in names)


def _needs_zero_1(values: Mapping[str, Any]) -> bool:
    return any(values.get(f"{axis}_model_parallel_size", 1) > 1 for axis in ("pipeline", "expert"))


def _fsdp_stage(flags: _SpellingsWithRules, values: Mapping[str, Any]) -> int:
    if flags.use_torch_fsdp2 and flags.use_megatron_fsdp:
        raise UserError("--use-torch-fsdp2 and --use-megatron-fsdp exclude each other. Keep one.")
    if _needs_zero_1(values):
        return 1
    if flags.use_torch_fsdp2:
        return 2 if flags.torch_fsdp2_no_reshard_after_forward else 3
    return _ZERO_STAGES[flags.data_parallel_sharding_strategy]


def fsdp_notices(flags: Mapping[str, Any], values: Mapping[str, Any]) -> Iterator[str]:
    """`flags` are as the user gave them, and `values` are the options that came of them."""
    if flags.get("use_torch_fsdp2") or flags.get("use_megatron_fsdp"):
        why = " Pipeline and expert parallelism allow no other stage." * _needs_zero_1(values)
        yield f"FSDP runs as ZeRO stage {values.get('zero_stage', 1)}, with the same result.{why}"
    for name, needed in (
        ("data_parallel_sharding_strategy", "use_megatron_fsdp"),
        ("torch_fsdp2_no_reshard_after_forward", "use_torch_fsdp2"),
    ):
        if flags.get(name) and not flags.get(needed):
            yield f"{flag(name)} does nothing without {flag(needed)}, as in Megatron."


def _data_paths(name: str) -> dict[str, tuple[str, ...]]:
    text = read_text(Path(name).expanduser(), "--per-split-data-args-path")
    try:
        stated, paths = json.loads(text), {}
        for split in ("train", "valid", "test"):
            words, found = stated[split] or [], options_of(TrainConfig)[f"{split}_data_path"]
            paths[found.name] = found.convert(words.split() if isinstance(words, str) else words)
    except (ValueError, LookupError, TypeError, RecursionError, UserError) as error:
        cause = f" It is not JSON: {error}." if isinstance(error, json.JSONDecodeError) else ""
        raise UserError(
            f"--per-split-data-args-path {name} must be a JSON object with the keys train, valid "
            'and test, each of which is null or words such as "0.7 books 0.3 code".' + cause
        ) from None
    return paths


def translate(source: Mapping[str, Any], beneath: Mapping[str, Any]) -> dict[str, Any]:
    """One source's values in our own options. `beneath` is what the sources under it gave."""
    foreign = {name: value for name, value in source.items() if name in options_of(Spellings)}
    values = {name: value for name, value in source.items() if name not in foreign}
    other: _SpellingsWithRules = build(Spellings, foreign)
    given, mean = {**beneath, **values}, functools.partial(_mean, values)

    if other.group_query_attention:
        mean("--num-query-groups", num_key_value_heads=other.num_query_groups)
    elif other.num_query_groups > 1:
        raise UserError(
            "--num-query-groups does nothing without --group-query-attention. Add that, or drop it."
        )
    _positions(other, values, beneath)
    _window(other, values, given.get("num_layers", 0))
    if other.pretrained_checkpoint and not _holds_checkpoint(given.get("load")):
        values |= {"load": os.path.expanduser(other.pretrained_checkpoint), "finetune": True}
    for name, value in foreign.items():
        if FLAGS[name].means and value is not None and value is not False:
            mean(flag(name), **_meanings(FLAGS[name], value))
    if other.train_iters_to_skip:
        pairs = tuple(step for step in other.train_iters_to_skip for _ in range(2))
        values["train_range_to_skip"] = pairs + values.get("train_range_to_skip", ())
    if other.ddp_bucket_size:
        tuning = json.dumps({"reduce_bucket_size": other.ddp_bucket_size})
        mean("--ddp-bucket-size", zero_tuning=tuning)
    if other.use_torch_fsdp2 or other.use_megatron_fsdp:
        values.setdefault("zero_stage", _fsdp_stage(other, given))  # A dry run may advise another.
    if other.per_split_data_args_path:
        mean("--per-split-data-args-path", **_data_paths(other.per_split_data_args_path))
    if other.cpu_optimizer:
        mean("--cpu-optimizer", offload_optimizer=True)

    optimizer = values.get("optimizer", beneath.get("optimizer", "adam")).lower()
    if optimizer == "adam" and (other.ds_fused_adam or other.cpu_optimizer):
        values["optimizer"] = "adamw"
    elif optimizer in _OPTIMIZER_NAMES:
        values["optimizer"] = _OPTIMIZER_NAMES[optimizer]
    for name, value in foreign.items():
        if name.startswith("muonadamw_") and optimizer == "muon" and value is not None:
            values[name.replace("muonadamw", "adam")] = value
    return values
