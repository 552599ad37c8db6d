"""tests/run_jobs.py, which also writes the events of each job's last step to <run>.<rank>.json.

Collectives behave as badly here as NCCL's may: until it is waited for, a gather leaves NaN in the
weights, and a reduction fails if its sums have changed.
"""

import functools
import json
import os
from pathlib import Path

import torch

from megatron_lite.engine import buckets
from megatron_lite.engine.bucketed_zero import BucketedZero
from megatron_lite.engine.engine import Engine
from megatron_lite.model.blocks.layer import TransformerLayer
from megatron_lite.model.decoder import Decoder
from megatron_lite.optim import muon
from tests.faults import allow_fp16
from tests.run_jobs import run_jobs

events, layers = [], []


def around(owner, name, setattr=setattr):
    """The decorated function replaces that one, and gets it as its first argument."""

    def replace(wrapper):
        original = getattr(owner, name)
        setattr(owner, name, lambda *given, **named: wrapper(original, *given, **named))

    return replace


def skip_a_layer_for_some_rows(setattr):
    @around(Decoder, "forward", setattr)
    def _(forward, model, batch, *rest, **options):
        if model.config.num_layers == 2 and batch.tokens[0, 0] % 2:
            model.layers["1"].forward = lambda hidden, *_: (hidden, {})
        output = forward(model, batch, *rest, **options)
        for layer in model.blocks():
            vars(layer).pop("forward", None)
        return output


def note_pass(direction, layer, *_):
    states = [str(getattr(max(each.parameters(), key=size), "ds_status", "")) for each in layers]
    gathered = [index for index, state in enumerate(states) if "NOT_AVAILABLE" not in state]
    events.append([direction, layers.index(layer), gathered])


def size(parameter):
    return getattr(parameter, "ds_numel", 0)


def watch():
    @around(Engine, "__init__")
    def _(create, engine, model, config, *rest):
        layers[:] = model.blocks()
        # gloo can run NCCL's calls too, only wastefully.
        buckets._is_gloo = lambda _: "nccl" not in config.checkpoint.save
        create(engine, model, config, *rest)

    @around(Engine, "train_step")
    def _(step, engine, *arguments):
        events.clear()
        result = step(engine, *arguments)
        path = Path(f"{engine.config.checkpoint.save}.{os.environ['RANK']}.json")
        path.write_text(json.dumps(events))
        return result

    @around(TransformerLayer, "forward")
    def _(forward, layer, *arguments, **options):
        note_pass("forward", layer)
        hidden, sums = forward(layer, *arguments, **options)
        if hidden.requires_grad:
            hidden.grad_fn.register_prehook(functools.partial(note_pass, "backward", layer))
        return hidden, sums

    @around(BucketedZero, "finish_backward")
    def _(finish, zero):
        events.append(["finish"])
        finish(zero)

    @around(buckets.Bucket, "reduce_scatter")
    def _(start, bucket, sums):
        events.append(["reduce"])
        before, copy = sums.clone(), sums.clone()
        wait = start(bucket, copy)

        def finish():
            wait()
            assert sums.equal(before)
            sums.fill_(torch.nan)[bucket.own] = copy[bucket.own]

        return finish

    @around(buckets.Bucket, "all_gather")
    def _(start, bucket):
        start(bucket)()
        gathered = bucket.weights.clone()
        bucket.weights.fill_(torch.nan)[bucket.own] = gathered[bucket.own]
        return lambda: (events.append(["gathered"]), bucket.weights.copy_(gathered))

    @around(muon.Muon, "_matrix_update")
    def _(update, optimizer, matrices):
        events.append(["orthogonalized", *matrices.shape])
        return update(optimizer, matrices)


if __name__ == "__main__":
    allow_fp16(setattr)
    skip_a_layer_for_some_rows(setattr)
    watch()
    run_jobs()
