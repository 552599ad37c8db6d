"""The spec of a user's block, which is derived from its module. Only that needs torch."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from megatron_lite.config.options import flag
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.spec import BlockSpec, Cost, Setting, holding
from megatron_lite.runtime.errors import UserError

if TYPE_CHECKING:
    from megatron_lite.model.blocks.own_probe import Findings


def own_spec(config: ModelConfig, setting: Setting, option: str, layer: int) -> BlockSpec | None:
    """Of what that option, such as `mlp_block`, puts in this layer."""
    if getattr(config, option) is None:
        return None
    from megatron_lite.model.blocks.own_probe import describe, probe

    if (block := describe(config, option, layer)) is None:
        return None
    spec = holding(setting, **block.tensors)
    if not setting.seq_length:  # The caller wants only its tensors.
        return spec
    found, length, width = probe(block), setting.seq_length, config.hidden_size
    rows = setting.context_size if option == "attention_block" else 1  # that a rank works through
    is_gathered = block.is_split or option == "attention_block"
    share = rows / setting.tensor_size if block.is_split else rows
    share *= 1 if is_gathered else setting.own_share
    exchanged = 6 if block.is_split else 2 * (is_gathered and setting.sequence_parallel)
    kept = found.kept_values.fixed + length * found.kept_values.by_length
    kept_bytes = setting.value_bytes * max(share * kept, is_gathered * rows * width)
    return spec + Cost(
        linear_flops=share * found.flops.fixed,
        attention_flops=share * length * found.flops.by_length,
        activation_bytes=kept_bytes,
        linear_output_bytes=kept_bytes / 2,
        tensor_bytes=setting.sent(exchanged * rows * width, setting.tensor_size),
        context_bytes=setting.sent(2 * rows * width, rows),
    )


def probe_blocks(config: ModelConfig) -> dict[str, list["Findings"]]:
    """By the flag that names a block, for each layer that has it."""
    if not config.own_blocks:
        return {}
    from megatron_lite.model.blocks.own_probe import describe, probe

    layers = range(config.num_layers)
    places = {
        "attention_block": [layer for layer in layers if not config.has_linear_attention(layer)],
        "mlp_block": [layer for layer in layers if not config.has_experts(layer)],
        "norm_block": [*layers, config.num_layers],
    }
    found = {}
    for option, name in config.own_blocks.items():
        blocks = [block for layer in places[option] if (block := describe(config, option, layer))]
        if not blocks:
            raise UserError(
                f"{flag(option)} {name} is in no layer: experts and DeltaNet layers are never "
                "replaced, nor those for which its factory returns None. Drop the flag."
            )
        found[f"{flag(option)} {name}"] = list(map(probe, blocks))
    return found


def fingerprint(layers: Sequence["Findings"]) -> list[float]:
    by_layer = zip(*(each.fingerprint for each in layers), strict=True)
    return [sum(n * value for n, value in enumerate(row, 1)) for row in by_layer]


def differs(old: Sequence[float], new: Sequence[float]) -> bool:
    """Whether two fingerprints do, by more than another host's rounding."""
    return math.dist(old, new) > 1e-3 * math.hypot(*old)


def own_split_faults(config: ModelConfig, tensor_size: int) -> Iterator[str]:
    for block, layers in probe_blocks(config).items():
        for fault in {each.tensor_faults.get(tensor_size) for each in layers} - {None}:
            yield (
                f"{block} cannot take --tensor-model-parallel-size {tensor_size}: {fault}. Between "
                "a column- and a row-parallel layer, each column or head must be treated alone "
                "(docs/extending.md). Or build the block from torch.nn.Linear, which is replicated."
            )
