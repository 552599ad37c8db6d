"""What each layer keeps of the tokens so far, for generation: keys and values, or a state."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from megatron_lite.model.kernels.attention import fused_attention, visible_keys
from megatron_lite.model.kernels.capped_attention import capped_scores_attention
from megatron_lite.model.kernels.nvidia import cudnn_attention


class KeyValueCache:
    def __init__(self, padding: Tensor) -> None:
        """`padding` [batch]: how many filler tokens stand before each row's prompt."""
        self.padding = padding
        self.length = 0
        self.layers: dict[nn.Module, tuple[Tensor, ...]] = {}  # each tensor is [batch, ...]

    def advance(self, count: int) -> Tensor:
        """The positions [batch, count] of the next tokens."""
        self.length += count
        places = torch.arange(self.length - count, self.length, device=self.padding.device)
        return (places - self.padding[:, None]).clamp(min=0)

    def is_real(self, count: int) -> Tensor:
        """[batch, count]: which of the latest tokens are not filler."""
        places = torch.arange(self.length - count, self.length, device=self.padding.device)
        return places >= self.padding[:, None]

    def attend(
        self,
        layer: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        cap: float | None,
    ) -> Tensor:
        if layer in self.layers:
            old_key, old_value = self.layers[layer]
            key, value = torch.cat([old_key, key], dim=1), torch.cat([old_value, value], dim=1)
        self.layers[layer] = key, value
        keys = torch.arange(self.length, device=key.device)
        queries = keys[-query.shape[1] :]
        # Filler sees itself, since a query that sees nothing would give NaN.
        real = (keys >= self.padding[:, None, None]) | (keys == queries[:, None])
        visible = visible_keys(queries, keys, window) & real  # [batch, queries, keys]
        if cap is not None:
            return capped_scores_attention(query, key, value, visible[:, None], cap)
        with cudnn_attention(allowed=False):
            return fused_attention(query, key, value, visible[:, None])

    def keep(self, rows: Tensor | Sequence[int]) -> None:
        """Drop the other rows."""
        rows = torch.as_tensor(rows, device=self.padding.device)
        self.padding = self.padding[rows]
        self.layers = {
            layer: tuple(part[rows] for part in parts) for layer, parts in self.layers.items()
        }
