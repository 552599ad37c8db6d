"""Attention of your own: queries and keys are normalized, and each head learns a temperature.

python examples/own_block.py FLAGS                    # in place of pretrain.py
python examples/own_block.py generate --model run ... # a checkpoint needs its block
"""

import sys

import torch
from torch import Tensor, nn

from megatron_lite import (
    BLOCKS,
    AttentionContext,
    ColumnParallelLinear,
    ModelConfig,
    RowParallelLinear,
    main,
)


class TemperedAttention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        width, heads, size = config.hidden_size, config.num_attention_heads, config.head_size
        self.head_size = size
        self.query = ColumnParallelLinear(width, heads * size, bias=False)
        self.key = ColumnParallelLinear(width, config.kv_heads * size, bias=False)
        self.value = ColumnParallelLinear(width, config.kv_heads * size, bias=False)
        self.output = RowParallelLinear(heads * size, width, bias=False)
        self.norm = nn.RMSNorm(size, eps=1e-6)  # Anything else is replicated.
        self.temperature = nn.Parameter(torch.full((heads,), 2.0))

    def forward(self, hidden: Tensor, context: AttentionContext) -> Tensor:
        # A tensor-parallel rank has only some of the heads, so their number is left open.
        query, key, value = (
            project(hidden).unflatten(-1, (-1, self.head_size))
            for project in (self.query, self.key, self.value)
        )
        query = self.norm(query) / self.query.own_columns(self.temperature)[:, None]
        attended = context.attend(context.rotate(query), context.rotate(self.norm(key)), value)
        return self.output(attended.flatten(2))


BLOCKS["tempered"] = TemperedAttention

if __name__ == "__main__":
    words = sys.argv[1:]
    if words[:1] not in (["generate"], ["evaluate"], ["inspect"], ["average"], ["convert"]):
        words = ["train", "--attention-block", "tempered", *words]
    sys.exit(main(words))
