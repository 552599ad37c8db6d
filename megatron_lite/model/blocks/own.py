"""A user's attention, feed-forward or norm: building it, and running it under any layout.

Inside a block that has parallel layers, each tensor rank holds only a part of every gradient, and
the parts are added up at its input and at its replicated weights. So gradients are right however
the block joins split and replicated values. `own_probe.py` checks its forward pass.
"""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.utils._device import _device_constructors

from megatron_lite.config.options import flag
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.blocks.attention import SoftmaxAttention
from megatron_lite.model.blocks.parallel_linear import INITIAL_STDS, ParallelLinear
from megatron_lite.model.kernels.attention import visible_keys
from megatron_lite.model.kernels.rope import Rotation, rotate
from megatron_lite.model.kv_cache import KeyValueCache
from megatron_lite.model.micro_batch import Documents
from megatron_lite.parallel.split import Split, SplitModule
from megatron_lite.runtime.errors import UserError
from megatron_lite.runtime.registry import registered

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
        """Apply RoPE, if the layer has it."""
        if self._rotation is None:
            return heads
        return rotate(heads, self._rotation, self._softmax.interleaved)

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
    # torch caches which functions obey a default device, and transformers swaps one for a while.
    _device_constructors.cache_clear()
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
