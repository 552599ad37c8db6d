"""One of two ranks that run jobs, and say whether their dropout masks agree and if rows grew."""

import torch
import torch.distributed as dist
from torch import nn

from megatron_lite.engine import engine
from megatron_lite.model.blocks import attention
from tests.run_jobs import run_jobs

plain_dropout, plain_attention, plain_padded = (
    nn.Dropout.forward,
    attention.causal_attention,
    engine.padded,
)


def compare(kind, results):
    both = [None, None]
    dist.all_gather_object(both, results)
    print("same" if torch.equal(*both) else "other", kind, "masks", flush=True)


def dropout(module, inputs):
    if module.p and module.training:
        compare("hidden", plain_dropout(module, torch.ones_like(inputs)))
    return plain_dropout(module, inputs)


def causal_attention(query, key, value, documents, window, dropout, *more):
    if dropout:
        ones = map(torch.ones_like, (query, key, value))
        compare("attention", plain_attention(*ones, documents, window, dropout, *more))
    return plain_attention(query, key, value, documents, window, dropout, *more)


def padded(batch, multiple):
    if (result := plain_padded(batch, multiple)) is not batch:
        print("padded", flush=True)
    return result


if __name__ == "__main__":
    nn.Dropout.forward, attention.causal_attention, engine.padded = (
        dropout,
        causal_attention,
        padded,
    )
    run_jobs()
