"""Scoring held-out samples in the training layout."""

import dataclasses
import time

import numpy as np

from megatron_lite.data.batch import IGNORED, SampleStream
from megatron_lite.data.loader import prefetch
from megatron_lite.engine.engine import Engine
from megatron_lite.monitoring.reports import Evaluation


def validate(engine: Engine, stream: SampleStream) -> Evaluation:
    """Always on the stream's first samples, so that values can be compared across steps."""
    began = time.perf_counter()
    sizes, mesh = engine.config.batch, engine.mesh
    count = min(sizes.eval_iters * sizes.global_batch_size, stream.samples_per_epoch)
    shares = []
    for start in range(0, count, sizes.global_batch_size):
        # Every rank runs whole micro-batches. The rows that fill up the last do not count.
        wanted = min(sizes.global_batch_size, count - start)
        each = -(-wanted // (sizes.micro_batch_size * mesh.batch.size)) * sizes.micro_batch_size
        shares.append(range(start + mesh.batch.rank * each, start + (mesh.batch.rank + 1) * each))

    corpora = len(stream.corpora)
    losses, tokens = np.zeros(corpora), np.zeros(corpora)
    with prefetch(stream, shares) as batches:
        for samples, batch in zip(shares, batches, strict=True):
            labels = np.where((np.array(samples) < count)[:, None], batch.labels, IGNORED)
            by_row = engine.evaluate(dataclasses.replace(batch, labels=labels))
            losses += np.bincount(batch.corpora, by_row, corpora)
            tokens += np.bincount(batch.corpora, (labels != IGNORED).sum(axis=1), corpora)

    loss_sums = mesh.total(losses.tolist(), mesh.world)
    counts = mesh.total(tokens.tolist(), mesh.batch)
    by_corpus = zip(stream.corpora, loss_sums, counts, strict=True)
    return Evaluation(
        loss=sum(loss_sums) / max(1.0, sum(counts)),
        loss_by_corpus={name: loss / n for name, loss, n in by_corpus if n},
        seconds=time.perf_counter() - began,
    )
