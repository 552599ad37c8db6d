"""Tables of another format's tensor names. Each is read in both directions."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.decoder_spec import tensor_specs
from megatron_lite.model.spec import TensorSpec

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


@dataclass(frozen=True)
class NameTable:
    base: str  # the prefix that files of the model without its output layer leave out
    # Ours to theirs, for modules or single tensors. Each {} is a number: the layer, the expert.
    # Modules of one name are joined, in the order of the table.
    modules: dict[str, str]
    transposed: bool = False  # whether the layers' matrices are [in, out]
    # Endings of tensors that older files hold, though every implementation computes them.
    buffers: tuple[str, ...] = ("rotary_emb.inv_freq",)
    # Tensors of ours that each multi-token prediction layer holds again, by their name there.
    mtp_copies: dict[str, str] = field(default_factory=dict)

    def locate(self, name: str, config: ModelConfig) -> tuple[str, int]:
        return locate(self.modules, name)

    def row_groups(self, their_name: str, config: ModelConfig) -> int:
        """Joined tensors take turns in this many groups of rows."""
        return 1


@dataclass(frozen=True)
class HfTensor:
    rows: dict[str, int]  # the tensors of ours that it stacks, and the rows of each
    shape: tuple[int, ...]  # as stored
    transposed: bool
    groups: int


def layer_of(name: str) -> int:
    """-1 for a tensor of ours outside the layers."""
    return int(name.split(".")[1]) if name.startswith("layers.") else -1


def locate(modules: dict[str, str], name: str) -> tuple[str, int]:
    """Their name for a tensor of ours, and its row of the table."""
    pattern, ending = _NUMBER.sub("{}", name), ""
    if pattern not in modules:
        pattern, kind = pattern.rsplit(".", 1)
        ending = f".{kind}"
    return modules[pattern].format(*_NUMBER.findall(name)) + ending, list(modules).index(pattern)


def fused_tensors(
    place_of: Callable[[str, ModelConfig], tuple[str, int]], config: ModelConfig
) -> dict[str, tuple[dict[str, int], TensorSpec]]:
    """By their name: the tensors of ours that it stacks with the rows of each, and its spec."""
    specs = tensor_specs(config)
    parts: dict[str, list[tuple[int, str]]] = {}
    for name in specs:
        theirs, order = place_of(name, config)
        parts.setdefault(theirs, []).append((order, name))
    fused = {}
    for theirs, ours in parts.items():
        rows, spec = {name: specs[name].shape[0] for _, name in sorted(ours)}, specs[ours[0][1]]
        fused[theirs] = rows, replace(spec, shape=(sum(rows.values()), *spec.shape[1:]))
    return fused


def hf_tensors(table: NameTable, config: ModelConfig) -> dict[str, HfTensor]:
    """Every tensor of the Hugging Face model, by its name there."""
    tensors = {}
    for name, (rows, spec) in fused_tensors(table.locate, config).items():
        transposed = table.transposed and min(rows).startswith("layers.") and len(spec.shape) == 2
        shape = spec.shape[::-1] if transposed else spec.shape
        tensors[name] = HfTensor(rows, shape, transposed, table.row_groups(name, config))
    return tensors


def mtp_copies(table: NameTable, config: ModelConfig) -> dict[str, str]:
    """The tensor of ours that each copy repeats."""
    layers = range(config.num_layers, config.num_layers + config.mtp_num_layers)
    tied = {"head.output.weight": "embedding.words.weight"} if config.tied else {}
    return {
        theirs.format(layer): tied.get(ours, ours)
        for layer in layers
        for theirs, ours in table.mtp_copies.items()
    }
