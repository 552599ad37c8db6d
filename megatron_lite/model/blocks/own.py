"""A user's attention, feed-forward or norm: building it, and running it under any layout.

Inside a block that has parallel layers, each tensor rank holds only a part of every gradient, and
the parts are added up at its input and at its replicated weights. So gradients are right however
the block joins split and replicated values. `own_probe.py` checks its forward pass.
"""

import functools
import random
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from megatron_lite.config.options import flag
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.blocks.attention import SoftmaxAttention
from megatron_lite.model.blocks.parallel_linear import INITIAL_STDS, ParallelLinear
from megatron_lite.model.kernels.attention import visible_keys
from megatron_lite.model.kernels.rope import Rotation, rotate
from megatron_lite.model.kv_cache import KeyValueCache
from megatron_lite.model.micro_batch import Documents
from megatron_lite.model.spec import TensorSpec
from megatron_lite.parallel.axes import TENSOR
from megatron_lite.parallel.split import Split, SplitModule
from megatron_lite.runtime.errors import UserError
from megatron_lite.runtime.registry import registered
from megatron_lite.runtime.seeds import derive_seed

# Each takes the model's options and a layer's number. None leaves that layer our block.
BLOCKS: dict[str, Callable[[ModelConfig, int], nn.Module | None]] = {}


class AttentionContext:
    """What an attention block knows of its rows. Heads are [batch, seq, heads, head_size]."""

    def __init__(
        self,
        softmax: SoftmaxAttention,
        hidden: Tensor,
        rotation: Rotation | None,
        documents: Documents | None,
        seed: Tensor | None,
    ) -> None:
        self._softmax, self._hidden = softmax, hidden
        self._rotation, self._documents, self._seed = rotation, documents, seed

    def rotate(self, heads: Tensor) -> Tensor:
        """Apply RoPE, if the model has it."""
        return heads if self._rotation is None else rotate(heads, self._rotation)

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The model's causal softmax attention, within documents and the layer's window."""
        return self._softmax.attend(query, key, value, self._documents, None, self._seed)

    def documents(self) -> Tensor:
        """[batch, seq]. A token must see only those with its own number."""
        batch, length = self._hidden.shape[:2]
        if self._documents is None:
            return self._hidden.new_zeros((batch, length), dtype=torch.int64)
        return self._documents.numbers(batch, length)

    def visible(self) -> Tensor:
        """[batch, queries, keys]: the mask that `attend` applies."""
        numbers = self.documents()
        places = torch.arange(numbers.shape[1], device=numbers.device)
        is_near = visible_keys(places, places, self._softmax.window)
        return is_near & (numbers[:, :, None] == numbers[:, None, :])


class OwnBlock(SplitModule):
    """A feed-forward block or a norm, which treats each token alone."""

    gathered = Split()  # the ranks whose tokens the block is given
    parts = 1  # of each gradient inside it, unless gathering the tokens adds those up

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block
        self.is_split = any(isinstance(module, ParallelLinear) for module in block.modules())

    def distribute(self) -> None:
        """Once `split` is set."""
        if self.is_split:
            self.gathered = Split(sequence=self.split.sequence)
            self.parts = self.split.tensor.size // self.split.sequence.size

    def forward(self, hidden: Tensor) -> Tensor:
        return self._leave(self.block(self._enter(hidden)).to(hidden.dtype))

    def _enter(self, own: Tensor) -> Tensor:
        return self.gathered.all_tokens(self.split.sum_gradient(own) if self.parts > 1 else own)

    def _leave(self, output: Tensor) -> Tensor:
        return with_part_of_gradient(self.gathered.own_tokens(output), self.parts)


class OwnAttention(OwnBlock):
    """It may let tokens meet in any way, so it is always given whole rows."""

    def __init__(self, block: nn.Module, config: ModelConfig, layer: int) -> None:
        super().__init__(block)
        self.softmax = SoftmaxAttention(config, config.window_of(layer))

    def distribute(self) -> None:
        super().distribute()
        self.gathered = self.split
        self.softmax.split = Split()  # Its heads may be replicated, and then need equal dropout.

    def forward(
        self,
        hidden: Tensor,
        rotation: Rotation | None = None,
        documents: Documents | None = None,
        cache: KeyValueCache | None = None,
        seed: Tensor | None = None,
    ) -> Tensor:
        if cache is not None:
            return self._continue(hidden, rotation, cache)
        rows = self._enter(hidden)
        context = AttentionContext(self.softmax, rows, rotation, documents, seed)
        return self._leave(self.block(rows, context).to(hidden.dtype))

    def _continue(self, hidden: Tensor, rotation: Rotation | None, cache: KeyValueCache) -> Tensor:
        """The cache holds the block's inputs, and each row runs again without its filler."""
        kept = (hidden, *(rotation or ()))
        if self in cache.layers:
            kept = tuple(torch.cat(pair, 1) for pair in zip(cache.layers[self], kept, strict=True))
        cache.layers[self], output = kept, torch.zeros_like(hidden)
        for row, start in enumerate(cache.padding.tolist()):
            inputs, *turns = (part[row : row + 1, start:] for part in kept)
            new = self(inputs, Rotation(*turns) if turns else None)[0, -hidden.shape[1] :]
            output[row, -len(new) :] = new
        return output


def with_part_of_gradient(values: Tensor, parts: int) -> Tensor:
    """For values that so many ranks have, before a collective that adds up their gradients."""
    return values if parts == 1 else values.detach() + (values - values.detach()) / parts


def refusal(config: ModelConfig, option: str, fault: str) -> UserError:
    return UserError(f"{flag(option)} {getattr(config, option)}: {fault}")


@contextmanager
def explained(config: ModelConfig, option: str, advice: str) -> Iterator[None]:
    """Turn an error in the user's code into a message that names its line."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        packages = (*torch.__path__, __file__.partition("/model/blocks")[0], "contextlib")
        theirs = [at for at in frames if not any(path in at.filename for path in packages)]
        place = f" at {theirs[-1].filename}:{theirs[-1].lineno}" if theirs else ""
        raise refusal(config, option, f"{error!r}{place}. {advice}") from error


def own_block(config: ModelConfig, option: str, layer: int) -> OwnBlock | None:
    """What that option, such as `mlp_block`, puts in this layer."""
    if (name := getattr(config, option)) is None:
        return None
    factory = registered(BLOCKS, "BLOCKS", flag(option), name)
    earlier = INITIAL_STDS.set((config.matrix_init_std, config.residual_init_std))
    try:
        with explained(config, option, "Register a class or function of (config, layer)."):
            block = factory(config, layer)
    finally:
        INITIAL_STDS.reset(earlier)
    if block is None:
        return None
    if not isinstance(block, nn.Module):
        raise refusal(config, option, "its factory must return a torch.nn.Module, or None.")
    for tensor in (*block.parameters(), *block.buffers()):
        if not tensor.ndim:  # Checkpoints and ZeRO cut tensors along a dimension.
            tensor.data = tensor.data.view(1)
    return OwnAttention(block, config, layer) if option == "attention_block" else OwnBlock(block)


def seeded_block(config: ModelConfig, option: str, layer: int, seed: int) -> OwnBlock:
    """Unsharded and on the CPU, with the values that its constructor gives it."""
    with seeded_on_cpu(seed):
        block = own_block(config, option, layer)
    assert block is not None
    return block


@contextmanager
def seeded_on_cpu(seed: int) -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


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
