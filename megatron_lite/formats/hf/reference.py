"""The logits that transformers computes from stored tensors, with few of them in memory."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from megatron_lite.formats.fitted import cast
from megatron_lite.formats.hf.spellings import HfStored
from megatron_lite.formats.verify import failed_check
from megatron_lite.runtime.boxes import full_box
from megatron_lite.runtime.errors import listed


@dataclass(frozen=True)
class _Experts:
    """Stands in for a stack of experts, which transformers' plain loop takes one at a time."""

    names: list[list[str]]  # by expert
    read: Callable[[str], Tensor]

    def __getitem__(self, expert: Tensor) -> Tensor:
        return torch.cat([self.read(name) for name in self.names[int(expert)]])


@torch.no_grad()
def transformers_logits(
    stated: dict[str, Any],
    tensors: Mapping[str, HfStored],
    tokens: Tensor,
    rows: int,
    dtype: str | None,
) -> Tensor:
    """`stated` is the config.json. A module has its matrices only as it runs."""
    model = _empty_model(stated)
    by_token = (model.get_input_embeddings(), model.get_output_embeddings())
    by_token[0].padding_idx = None  # It may lie beyond `rows`, and only matters to gradients.

    def read(name: str, rows: int | None = None) -> Tensor:
        stored = tensors[name]
        weight = stored.read(full_box((rows or stored.shape[0], *stored.shape[1:])))
        return cast(weight, dtype, name).float()

    persistent = model.state_dict(keep_vars=True)
    names = {tensor: name for name, tensor in reversed(persistent.items())}  # A tie's first name.
    used: set[str] = set()
    matrices: dict[Any, str] = {}
    for path, tensor in persistent.items():
        parent, _, key = path.rpartition(".")
        module, name = model.get_submodule(parent), names[tensor]
        if parent.endswith(".experts"):
            parts = key.removesuffix("_proj").split("_")
            stack = [[f"{parent}.{n}.{p}_proj.weight" for p in parts] for n in range(len(tensor))]
            used.update(*stack)
            delattr(module, key)
            setattr(module, key, _Experts(stack, read))
            continue
        used.add(name)
        if tensor.ndim == 2:
            matrices[module] = name
        elif name in tensors:  # These are small, and some are used without a call of their module.
            delattr(module, key)
            setattr(module, key, read(name))
    if unmatched := sorted(used ^ set(tensors)):
        raise failed_check(f"transformers and the files disagree about {listed(unmatched)}")

    def fill(module: Any, _inputs: Any) -> None:
        weight = read(matrices[module], rows if module in by_token else None)
        module.weight = torch.nn.Parameter(weight)

    for module in matrices:
        module.register_forward_pre_hook(fill)
        module.register_forward_hook(lambda module, *_: setattr(module, "weight", None))
    return model(tokens, use_cache=False, output_router_logits=False).logits


def _empty_model(stated: dict[str, Any]) -> Any:
    """On the meta device, apart from the buffers that are computed and never stored."""
    try:
        config = transformers.AutoConfig.for_model(**copy.deepcopy(stated))
    except Exception as error:  # Its validators raise several unrelated types.
        raise failed_check(f"transformers rejects the config ({error})") from None
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, experts_implementation="eager"
        )
    if rotary := getattr(model.base_model, "rotary_emb", None):
        model.base_model.rotary_emb = type(rotary)(config)
    embedding = model.get_input_embeddings()
    if hasattr(embedding, "embed_scale"):
        embedding.embed_scale = torch.tensor(embedding.scalar_embed_scale)
    return model.eval()
