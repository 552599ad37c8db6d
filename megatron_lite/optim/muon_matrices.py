"""Which tensors Muon orthogonalizes as one matrix. Needs no torch."""

import re

from megatron_lite.config.sections.optimizer import OptimizerConfig

# The projections that Megatron holds in one matrix. The order of a matrix's rows does not matter.
_QKV = re.compile(r"^(layers\.\d+\.attention\.)(query|key|value|gate|beta|decay)\.weight$")
_GATE_UP = re.compile(r"^(layers\.\d+\.mlp\.(?:experts\.\d+\.|shared\.)?)(gate|up)\.weight$")


def matrix_of(name: str, config: OptimizerConfig) -> str:
    """A name that the tensors of one matrix have in common."""
    if config.optimizer != "muon":
        return name
    name = name if config.muon_split_qkv else _QKV.sub(r"\1qkv", name)
    return name if config.muon_split_gate_up else _GATE_UP.sub(r"\1gate_up", name)
