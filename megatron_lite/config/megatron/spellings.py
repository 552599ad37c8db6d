"""Megatron's other ways to say what our options say."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, make_dataclass
from typing import Any, Literal

from megatron_lite.config.megatron.flags import FLAGS, MegatronFlag
from megatron_lite.config.options import build, flag, option, options_of
from megatron_lite.config.train import TrainConfig
from megatron_lite.runtime.errors import UserError

# Apex's fused Adam decouples its weight decay.
_OPTIMIZER_NAMES = {"apex.adam": "adamw", "apex.sgd": "sgd", "dist_muon": "muon"}
_ROPE = "use_rotary_position_embeddings"
_ORIGINAL = "rope_original_max_position_embeddings"
_LLAMA3_ROPE = {"rope_scaling_factor": 8.0, _ORIGINAL: 8192}


@dataclass(frozen=True)
class _SpellingsWithRules:
    """Those that depend on other flags, so that a row's `means` cannot describe them."""

    group_query_attention: bool = option(False, "Make --num-query-groups count.")
    num_query_groups: int = option(1, "With the above: --num-key-value-heads.", minimum=1)
    position_embedding_type: Literal["learned_absolute", "rope", "none"] | None = option(
        None, "rope is --use-rotary-position-embeddings."
    )
    no_position_embedding: bool = option(False, "No learned positions, which RoPE implies.")
    use_rope_scaling: bool = option(False, "Llama 3's RoPE scaling: by 8, from 8,192 tokens.")
    rope_type: Literal["rope", "yarn"] | None = option(
        None, "MLA: --rope-scaling-type none or yarn."
    )
    rotary_scaling_factor: float | None = option(
        None, "MLA: YaRN by this factor, from 4,096 tokens.", minimum=1
    )
    train_iters_to_skip: tuple[int, ...] = option(
        (),
        "--train-range-to-skip for single steps.",
        aliases=("iterations_to_skip",),
        minimum=1,
        repeatable=True,
    )
    ddp_bucket_size: int | None = option(None, "reduce_bucket_size of --zero-tuning.", minimum=1)
    ds_fused_adam: bool = option(False, "Make --optimizer adam mean adamw.")
    cpu_optimizer: bool = option(False, "The same, with --offload-optimizer.")
    muonadamw_beta1: float | None = option(None, "--adam-beta1 under --optimizer muon.")
    muonadamw_beta2: float | None = option(None, "--adam-beta2 under --optimizer muon.")
    muonadamw_eps: float | None = option(None, "--adam-eps under --optimizer muon.")


def _meanings(row: MegatronFlag, value: Any) -> dict[str, Any]:
    options = options_of(TrainConfig)
    texts = {name: text for name, _, text in (word.partition("=") for word in row.means.split())}
    return {
        name: options[name].convert(value if text == "VALUE" else text or True)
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


def translate(source: Mapping[str, Any], beneath: Mapping[str, Any]) -> dict[str, Any]:
    """One source's values in our own options. `beneath` is what the sources under it gave."""
    foreign = {name: value for name, value in source.items() if name in options_of(Spellings)}
    values = {name: value for name, value in source.items() if name not in foreign}
    other: _SpellingsWithRules = build(Spellings, foreign)

    def mean(spelling: str, **meanings: Any) -> None:
        for name, value in meanings.items():
            if values.setdefault(name, value) != value:
                raise UserError(
                    f"{spelling} means {name} = {value}, but that is also given as "
                    f"{values[name]}. Keep one of them."
                )

    if other.group_query_attention:
        mean("--num-query-groups", num_key_value_heads=other.num_query_groups)
    elif "num_query_groups" in foreign:
        raise UserError(
            "--num-query-groups does nothing without --group-query-attention. Add that, or drop it."
        )
    if other.position_embedding_type == "none":
        raise UserError("--position-embedding-type none is not supported: use one of the others.")
    if other.position_embedding_type:
        rotary = other.position_embedding_type == "rope"
        mean("--position-embedding-type", use_rotary_position_embeddings=rotary)
    if other.no_position_embedding and not {**beneath, **values}.get(_ROPE):
        raise UserError(
            "--no-position-embedding is not supported without --use-rotary-position-embeddings: "
            "the decoder needs positions of one kind or the other."
        )
    if other.use_rope_scaling:
        mean("--use-rope-scaling", rope_scaling_type="llama3")
        values = _LLAMA3_ROPE | values
    if other.rope_type or other.rotary_scaling_factor:
        if not {**beneath, **values}.get("multi_latent_attention"):
            raise UserError(
                "--rope-type and --rotary-scaling-factor do nothing without "
                "--multi-latent-attention. Use --rope-scaling-type and --rope-scaling-factor."
            )
        mean("--rope-type", rope_scaling_type="none" if other.rope_type == "rope" else "yarn")
        if other.rotary_scaling_factor:
            mean("--rotary-scaling-factor", rope_scaling_factor=other.rotary_scaling_factor)
        if other.rope_type != "rope" and _ORIGINAL not in beneath:
            values.setdefault(_ORIGINAL, 4096)
    for name, value in foreign.items():
        if FLAGS[name].means and value is not None and value is not False:
            mean(flag(name), **_meanings(FLAGS[name], value))
    if other.train_iters_to_skip:
        pairs = tuple(step for step in other.train_iters_to_skip for _ in range(2))
        values["train_range_to_skip"] = pairs + values.get("train_range_to_skip", ())
    if other.ddp_bucket_size:
        tuning = json.dumps({"reduce_bucket_size": other.ddp_bucket_size})
        mean("--ddp-bucket-size", zero_tuning=tuning)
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
