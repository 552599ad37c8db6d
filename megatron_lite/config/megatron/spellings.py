"""Megatron's other ways to say what our options say."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from megatron_lite.config.options import build, option, options_of
from megatron_lite.runtime.errors import UserError

# Apex's fused Adam decouples its weight decay.
_OPTIMIZER_NAMES = {"apex.adam": "adamw", "apex.sgd": "sgd", "dist_muon": "muon"}
_ROPE = "use_rotary_position_embeddings"
_LLAMA3_ROPE = {"rope_scaling_factor": 8.0, "rope_original_max_position_embeddings": 8192}


@dataclass(frozen=True)
class Spellings:
    """Megatron's other spellings."""

    group_query_attention: bool = option(False, "Make --num-query-groups count.")
    num_query_groups: int = option(1, "With the above: --num-key-value-heads.", minimum=1)
    position_embedding_type: Literal["learned_absolute", "rope", "none"] | None = option(
        None, "rope is --use-rotary-position-embeddings."
    )
    no_position_embedding: bool = option(False, "No learned positions, which RoPE implies.")
    use_rope_scaling: bool = option(False, "Llama 3's RoPE scaling: by 8, from 8,192 tokens.")
    rotary_seq_len_interpolation_factor: float | None = option(
        None, "Linear RoPE scaling by this factor.", minimum=1
    )
    embedding_init_method_std: float | None = option(
        None, "--adjust-word-embedding-init with this deviation.", minimum=0
    )
    recompute_activations: bool = option(False, "--recompute-granularity selective.")
    checkpoint_activations: bool = option(False, "--recompute-granularity full.")
    train_iters_to_skip: tuple[int, ...] = option(
        (),
        "--train-range-to-skip for single steps.",
        aliases=("iterations_to_skip",),
        minimum=1,
        repeatable=True,
    )
    ds_fused_adam: bool = option(False, "Make --optimizer adam mean adamw.")
    cpu_optimizer: bool = option(False, "The same, with --offload-optimizer.")
    muonadamw_beta1: float | None = option(None, "--adam-beta1 under --optimizer muon.")
    muonadamw_beta2: float | None = option(None, "--adam-beta2 under --optimizer muon.")
    muonadamw_eps: float | None = option(None, "--adam-eps under --optimizer muon.")


def translate(source: Mapping[str, Any], beneath: Mapping[str, Any]) -> dict[str, Any]:
    """One source's values in our own options. `beneath` is what the sources under it gave."""
    foreign = {name: value for name, value in source.items() if name in options_of(Spellings)}
    values = {name: value for name, value in source.items() if name not in foreign}
    other = build(Spellings, foreign)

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
    if factor := other.rotary_seq_len_interpolation_factor:
        spelling = "--rotary-seq-len-interpolation-factor"
        mean(spelling, rope_scaling_type="linear", rope_scaling_factor=factor)
    if (std := other.embedding_init_method_std) is not None:
        spelling = "--embedding-init-method-std"
        mean(spelling, adjust_word_embedding_init=True, word_embedding_init_std=std)
    if other.recompute_activations:
        mean("--recompute-activations", recompute_granularity="selective")
    if other.checkpoint_activations:
        mean("--checkpoint-activations", recompute_granularity="full")
    if other.train_iters_to_skip:
        pairs = tuple(step for step in other.train_iters_to_skip for _ in range(2))
        values["train_range_to_skip"] = pairs + values.get("train_range_to_skip", ())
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
