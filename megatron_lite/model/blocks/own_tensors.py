"""The tensors of a user's block: their specs, their first values, and those that are refused."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.blocks.own import OwnBlock, own_block, refusal
from megatron_lite.model.blocks.parallel_linear import ParallelLinear
from megatron_lite.model.probing import seeded_on_cpu
from megatron_lite.model.spec import TensorSpec
from megatron_lite.parallel.axes import TENSOR
from megatron_lite.runtime.seeds import derive_seed


def seeded_block(config: ModelConfig, option: str, layer: int, seed: int) -> OwnBlock:
    """Unsharded and on the CPU, with the values that its constructor gives it."""
    with seeded_on_cpu(seed):
        block = own_block(config, option, layer)
    assert block is not None
    return block


def tensors_of(block: OwnBlock) -> dict[str, Tensor]:
    return dict([*block.named_parameters(), *block.named_buffers()])


def cut_dimensions(block: OwnBlock) -> dict[Tensor, int]:
    """Of the parameters that the tensor ranks split."""
    layers = [module for module in block.modules() if isinstance(module, ParallelLinear)]
    biases = {each.bias: 0 for each in layers if each.dimension == 0 and each.bias is not None}
    return {each.weight: each.dimension for each in layers} | biases


def own_tensors(
    block: OwnBlock, config: ModelConfig, option: str, layer: int
) -> dict[str, TensorSpec]:
    """The specs of a block on `meta`."""
    if fault := next(_faults(block), None):
        raise refusal(config, option, fault)
    cuts = cut_dimensions(block)
    fixed = _with_fixed_fan_in(block, config, option, layer) if config.use_mup else ()
    return {
        key: TensorSpec(
            tuple(tensor.shape),
            {TENSOR: cuts[tensor]} if tensor in cuts else {},
            shared_by_heads=block.is_split,
            is_buffer=not isinstance(tensor, nn.Parameter),
            has_fixed_fan_in=key in fixed,
            initial_values=functools.partial(_initial_values, config, option, layer, key),
        )
        for key, tensor in tensors_of(block).items()
    }


def _with_fixed_fan_in(block: OwnBlock, config: ModelConfig, option: str, layer: int) -> set[str]:
    """By comparison with a model of twice the width. Only a linear layer's inputs are known, so any
    other tensor must grow along two dimensions to count as a matrix.
    """
    sizes = {"hidden_size": config.hidden_size, "ffn_hidden_size": config.ffn_size}
    sizes |= {"num_attention_heads": config.num_attention_heads}
    sizes |= {"num_key_value_heads": config.kv_heads}
    doubled: dict[str, Any] = {name: 2 * size for name, size in sizes.items()}
    with torch.device("meta"):
        wide = tensors_of(own_block(replace(config, **doubled), option, layer) or block)
    linear = {module.weight for module in block.modules() if isinstance(module, nn.Linear)}
    fixed = set()
    for key, tensor in tensors_of(block).items():
        grows = [a < b for a, b in zip(tensor.shape, wide.get(key, tensor).shape, strict=True)]
        if not (grows[1] if tensor in linear else sum(grows) > 1):
            fixed.add(key)
    return fixed


def attributes_of(module: nn.Module) -> dict[str, Any]:
    """Those that torch and parallelism do not keep."""
    ours = {*vars(nn.Module()), "split"}
    return {name: value for name, value in vars(module).items() if name not in ours}


def _faults(block: OwnBlock) -> Iterator[str]:
    for key, tensor in tensors_of(block).items():
        if not tensor.is_meta:
            yield f"{key} must be made anew in the constructor, and on no particular device."
        if tensor.dtype != torch.float32:
            yield f"{key} must be float32, as checkpoints are. Convert it in `forward`."
        if isinstance(tensor, nn.Parameter) and not tensor.requires_grad:
            yield f"{key} is a frozen parameter, which would not be saved. Make it a buffer."
    for path, module in block.block.named_modules(prefix="block"):
        for name, value in attributes_of(module).items():
            held = tree_leaves(value)
            if any(isinstance(each, nn.Module | nn.Parameter) for each in held):
                yield f"{path}.{name} hides its weights. Make it a ModuleList or ParameterList."
            if any(isinstance(each, Tensor) for each in held):
                yield f"{path}.{name} is a plain tensor, which is never saved. Make it a buffer."
        for name in ("split", "holds", "unfused"):
            if hasattr(module, name) and not isinstance(module, ParallelLinear):
                yield f"{path}.{name} has a name that parallelism uses. Rename it."


def _initial_values(
    config: ModelConfig, option: str, layer: int, key: str, seed: int, name: str
) -> Tensor:
    block = latest_initial_block(config, option, layer, derive_seed(seed, name.removesuffix(key)))
    return tensors_of(block)[key].detach()


latest_initial_block = functools.lru_cache(maxsize=1)(seeded_block)
