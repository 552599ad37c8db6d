"""Blocks, loss terms and a callback that are awkward to split, and a rank that has them."""

import torch
from torch import nn

import megatron_lite as ml
from megatron_lite.training import models
from tests.run_jobs import run_jobs


class RunningMean(nn.Module):
    """Replicated attention that lets tokens meet by itself, with a random buffer."""

    def __init__(self, config, layer):
        super().__init__()
        self.mix = nn.Linear(config.hidden_size, config.hidden_size)
        self.register_buffer("features", torch.rand(config.hidden_size))

    def forward(self, hidden, context):
        visible = context.visible().to(hidden.dtype)
        mean = visible @ hidden / visible.sum(dim=-1, keepdim=True)
        return 0.1 * self.mix(mean * self.features.to(hidden.dtype))


class SharedKey(nn.Module):
    """Split queries meet a replicated key and value, a norm, and a scale for each head."""

    def __init__(self, config, layer):
        super().__init__()
        width, size = config.hidden_size, config.head_size
        self.query = ml.ColumnParallelLinear(width, width)
        self.shared, self.norm = nn.Linear(width, 2 * size), nn.LayerNorm(size)
        self.scale = nn.Parameter(torch.linspace(1, 2, config.num_attention_heads))
        self.output = ml.RowParallelLinear(width, width)

    def forward(self, hidden, context):
        key, value = self.shared(hidden)[:, :, None].chunk(2, dim=-1)
        query = self.norm(self.query(hidden).unflatten(-1, (-1, key.shape[-1])))
        query = query * self.query.own_columns(self.scale)[:, None]
        attended = context.attend(context.rotate(query), context.rotate(key), value.contiguous())
        return self.output(attended.flatten(2))


class Gated(nn.Module):
    """Replicated values join before, between and after the parallel layers."""

    def __init__(self, config, layer):
        super().__init__()
        width = config.hidden_size
        self.up = ml.ColumnParallelLinear(width, config.ffn_size)
        self.down = ml.RowParallelLinear(config.ffn_size, width)
        self.gate, self.skip = nn.Linear(width, 1), nn.Parameter(torch.tensor(0.25))
        nn.init.zeros_(self.down.weight)
        self.up.weight.data.mul_(10)

    def forward(self, hidden):
        gate = self.gate(hidden).sigmoid()
        return self.down(self.up(hidden * gate).tanh() * gate) * gate + self.skip * hidden


class Tanh(nn.Module):
    def __init__(self, config, layer):
        super().__init__()
        self.slope = nn.Parameter(torch.tensor(8.0))
        self.weight = nn.Parameter(torch.ones(config.hidden_size))

    def forward(self, hidden):
        return (self.slope * hidden).tanh() * self.weight


class Peek(ml.Callback):
    """Ranks ask for different tensors, or for none; and the last alone stops the run."""

    def __init__(self):
        self.state = {"steps": 0}

    def after_step(self, run):
        self.state["steps"] += 1
        run.log("steps", self.state["steps"])
        if run.rank == 0:
            for name in ("embedding.words.weight", "layers.2.mlp.block.down.weight"):
                values = run.tensor(name).flatten()
                run.log(name, values @ torch.arange(len(values)).cos())
        elif run.step == 1:
            run.tensor("layers.1.attention.block.features")
        is_last = run.rank == torch.distributed.get_world_size() - 1
        if is_last and run.step == 2:
            run.stop("halfway")


def register():
    kinds = [SharedKey, RunningMean, lambda *_: None]
    ml.BLOCKS["mixed"] = lambda config, layer: kinds[layer](config, layer)
    ml.BLOCKS.update(gated=Gated, tanh=Tanh)
    ml.LOSS_TERMS["size"] = ml.TokenLoss(lambda hidden, _: hidden.square().sum(-1), [0, -1])
    ml.LOSS_TERMS["again"] = ml.TokenLoss(nn.CrossEntropyLoss(reduction="none"))
    ml.CALLBACKS["peek"] = Peek


BLOCK_OPTIONS = {"attention_block": "mixed", "mlp_block": "gated", "norm_block": "tanh"}

if __name__ == "__main__":
    models.COMPILE_BACKEND = "aot_eager"
    register()
    run_jobs()
