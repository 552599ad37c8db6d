"""Tables of another format's tensor names. Each is read in both directions."""

from dataclasses import dataclass, replace

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.decoder_spec import tensor_specs
from megatron_lite.model.spec import TensorSpec


@dataclass(frozen=True)
class NameTable:
    base: str  # the prefix that files of the model without its output layer leave out
    modules: dict[str, str]  # ours to theirs; {} is the layer. Modules of one name are joined.
    transposed: bool = False  # whether the layers' matrices are [in, out]
    # Endings of tensors that older files hold, though every implementation computes them.
    buffers: tuple[str, ...] = ("rotary_emb.inv_freq",)


@dataclass(frozen=True)
class HfTensor:
    rows: dict[str, int]  # the tensors of ours that it stacks, and the rows of each
    shape: tuple[int, ...]  # as stored
    transposed: bool


def fused_tensors(
    modules: dict[str, str], config: ModelConfig
) -> dict[str, tuple[dict[str, int], TensorSpec]]:
    """By their name: the tensors of ours that it stacks with the rows of each, and its spec."""
    fused: dict[str, tuple[dict[str, int], TensorSpec]] = {}
    for name, spec in tensor_specs(config).items():
        module, kind = name.rsplit(".", 1)
        layer = module.split(".")[1] if module.startswith("layers.") else ""
        pattern = module.replace(layer, "{}", 1) if layer else module
        theirs = f"{modules[pattern].format(layer)}.{kind}"
        rows = (fused[theirs][0] if theirs in fused else {}) | {name: spec.shape[0]}
        fused[theirs] = rows, replace(spec, shape=(sum(rows.values()), *spec.shape[1:]))
    return fused


def hf_tensors(table: NameTable, config: ModelConfig) -> dict[str, HfTensor]:
    """Every tensor of the Hugging Face model, by its name there."""
    tensors = {}
    for name, (rows, spec) in fused_tensors(table.modules, config).items():
        transposed = table.transposed and min(rows).startswith("layers.") and len(spec.shape) == 2
        tensors[name] = HfTensor(rows, spec.shape[::-1] if transposed else spec.shape, transposed)
    return tensors
