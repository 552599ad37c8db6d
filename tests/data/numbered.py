"""Indexed files whose every token says where it is, so that a batch shows what was read."""

import json

import numpy as np

from megatron_lite.config.options import build
from megatron_lite.config.train import TrainConfig
from megatron_lite.data.batch import IGNORED
from megatron_lite.data.indexed.file import IndexedWriter
from megatron_lite.datasets import open_datasets

FILE_STRIDE = 1_000_000


def write_numbered(prefix, number, lengths):
    """Token k of the file is number * FILE_STRIDE + k. `lengths` are its documents'."""
    with IndexedWriter(prefix, "<i4") as writer:
        writer.add_tokens(number * FILE_STRIDE + np.arange(sum(lengths)))
        writer.add_index(np.array(lengths), np.arange(len(lengths) + 1))
    return prefix


def open_flags(tokenizer=None, listing=None, **values):
    defaults = {"seq_length": 4, "global_batch_size": 4, "eval_iters": 1000}
    if isinstance(values.get("data_path"), str):
        values["data_path"] = values["data_path"].split()
    config = build(TrainConfig, defaults | values)
    return open_datasets(config, tokenizer, tokens_needed=None, listing=listing)


def places(stream, samples):
    """(file number, offset) of each sample."""
    return [divmod(int(token), FILE_STRIDE) for token in stream.batch(samples).tokens[:, 0]]


def scored_places(held_out):
    return {each.name: places(each.stream, range(each.samples)) for each in held_out}


def all_tokens(stream):
    """Every token that one epoch shows the model, as an input or as a label."""
    if isinstance(stream, tuple):  # the corpora of a validation
        return set().union(*(all_tokens(each.stream) for each in stream))
    batch = stream.batch(range(stream.samples_per_epoch))
    used = batch.labels != IGNORED
    return set(batch.tokens[used].tolist()) | set(batch.labels[used].tolist())


def saved(stream, consumed):
    return json.loads(json.dumps(stream.state(consumed), sort_keys=True))
