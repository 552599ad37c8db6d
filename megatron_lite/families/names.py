"""Tensor names of the Hugging Face families. Each table is read in both directions."""

from dataclasses import dataclass

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.decoder_spec import tensor_specs


@dataclass(frozen=True)
class NameTable:
    base: str  # the prefix that files of the model without its output layer leave out
    modules: dict[str, str]  # ours to theirs; {} is the layer. Modules of one name are joined.
    transposed: bool = False  # whether the layers' matrices are [in, out]


@dataclass(frozen=True)
class HfTensor:
    rows: dict[str, int]  # the tensors of ours that it stacks, and the rows of each
    shape: tuple[int, ...]  # as stored
    transposed: bool


LLAMA = NameTable(
    "model.",
    {
        "embedding.words": "model.embed_tokens",
        "layers.{}.attention_norm": "model.layers.{}.input_layernorm",
        "layers.{}.attention.query": "model.layers.{}.self_attn.q_proj",
        "layers.{}.attention.key": "model.layers.{}.self_attn.k_proj",
        "layers.{}.attention.value": "model.layers.{}.self_attn.v_proj",
        "layers.{}.attention.output": "model.layers.{}.self_attn.o_proj",
        "layers.{}.attention.query_norm": "model.layers.{}.self_attn.q_norm",
        "layers.{}.attention.key_norm": "model.layers.{}.self_attn.k_norm",
        "layers.{}.mlp_norm": "model.layers.{}.post_attention_layernorm",
        "layers.{}.mlp.gate": "model.layers.{}.mlp.gate_proj",
        "layers.{}.mlp.up": "model.layers.{}.mlp.up_proj",
        "layers.{}.mlp.down": "model.layers.{}.mlp.down_proj",
        "head.norm": "model.norm",
        "head.output": "lm_head",
    },
)
STARCODER2 = NameTable(
    "model.",
    LLAMA.modules
    | {
        "layers.{}.mlp.up": "model.layers.{}.mlp.c_fc",
        "layers.{}.mlp.down": "model.layers.{}.mlp.c_proj",
    },
)
GPT2 = NameTable(
    "transformer.",
    {
        "embedding.words": "transformer.wte",
        "embedding.positions": "transformer.wpe",
        "layers.{}.attention_norm": "transformer.h.{}.ln_1",
        "layers.{}.attention.query": "transformer.h.{}.attn.c_attn",
        "layers.{}.attention.key": "transformer.h.{}.attn.c_attn",
        "layers.{}.attention.value": "transformer.h.{}.attn.c_attn",
        "layers.{}.attention.output": "transformer.h.{}.attn.c_proj",
        "layers.{}.mlp_norm": "transformer.h.{}.ln_2",
        "layers.{}.mlp.up": "transformer.h.{}.mlp.c_fc",
        "layers.{}.mlp.down": "transformer.h.{}.mlp.c_proj",
        "head.norm": "transformer.ln_f",
        "head.output": "lm_head",
    },
    transposed=True,
)


def translate(modules: dict[str, str], name: str) -> str:
    """Our tensor's name in another format, from that format's table of modules."""
    module, kind = name.rsplit(".", 1)
    layer = module.split(".")[1] if module.startswith("layers.") else ""
    pattern = module.replace(layer, "{}", 1) if layer else module
    return f"{modules[pattern].format(layer)}.{kind}"


def hf_tensors(table: NameTable, config: ModelConfig) -> dict[str, HfTensor]:
    """Every tensor of the Hugging Face model, by its name there."""
    specs = tensor_specs(config)
    stacks: dict[str, dict[str, int]] = {}
    for name, spec in specs.items():
        stacks.setdefault(translate(table.modules, name), {})[name] = spec.shape[0]
    tensors = {}
    for theirs, rows in stacks.items():
        first = next(iter(rows))
        shape = (sum(rows.values()), *specs[first].shape[1:])
        transposed = table.transposed and first.startswith("layers.") and len(shape) == 2
        tensors[theirs] = HfTensor(rows, shape[::-1] if transposed else shape, transposed)
    return tensors
