"""Scoring held-out samples and multiple-choice tasks in the training layout."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Literal

import numpy as np

from megatron_lite.data.batch import IGNORED, Batch
from megatron_lite.data.loader import prefetch
from megatron_lite.datasets.held_out import HeldOut, ScoredCorpus
from megatron_lite.engine.engine import Engine
from megatron_lite.evaluation.multiple_choice import Scores
from megatron_lite.monitoring.reports import Evaluation
from megatron_lite.tokenizer.simple import NullTokenizer
from megatron_lite.tokenizer.text_bytes import TextBytes
from megatron_lite.training.plan.prepare import RunPlan


class Validation:
    """All ranks call `run` together, and get the same result."""

    def __init__(self, plan: RunPlan, engine: Engine) -> None:
        self._plan, self._engine, self._mesh = plan, engine, engine.mesh
        sizes = plan.config.batch
        self._micro = sizes.eval_micro_batch_size or sizes.micro_batch_size
        # Of a rank, in one call of the engine. Rows that only fill up a micro-batch do not count.
        self._micro_batches = -(-sizes.eval_batch_size // (self._micro * self._mesh.batch.size))

    def run(self, split: Literal["valid", "test"]) -> Evaluation | None:
        began = time.perf_counter()
        corpora: HeldOut = getattr(self._plan.datasets, split)
        tasks = self._task_scores() if split == "valid" else {}
        if not corpora:
            return Evaluation(None, {}, time.perf_counter() - began, None, tasks) if tasks else None
        mesh = self._mesh
        own_losses, own_tokens, own_bytes = map(list, zip(*map(self._totals, corpora), strict=True))
        losses = np.array(mesh.total(own_losses, mesh.world))
        tokens, sizes = (np.array(mesh.total(own, mesh.batch)) for own in (own_tokens, own_bytes))

        def mean(counts: np.ndarray) -> float | None:
            """Of each corpus's loss over its count, weighted by the mix."""
            has = counts > 0
            weights = np.array([corpus.weight for corpus in corpora])[has]
            return (
                float(weights / weights.sum() @ (losses[has] / counts[has])) if any(has) else None
            )

        by_corpus = zip(corpora, losses, tokens, strict=True)
        return Evaluation(
            loss=mean(tokens),
            loss_by_corpus={corpus.name: float(loss / n) for corpus, loss, n in by_corpus if n},
            seconds=time.perf_counter() - began,
            bits_per_byte=mean(sizes * math.log(2)),
            tasks=tasks,
        )

    def _totals(self, corpus: ScoredCorpus) -> tuple[float, int, int]:
        """This rank's share of the summed loss, of the scored tokens and of their bytes."""
        loss, tokens, size = 0.0, 0, 0
        shares = list(self._own_samples(corpus.samples))
        is_usual = self._micro == self._plan.config.batch.micro_batch_size
        with prefetch(corpus.stream, shares) as batches:
            for samples, batch in zip(shares, batches, strict=True):
                is_scored = (np.array(samples) < corpus.samples)[:, None]
                batch = replace(batch, labels=np.where(is_scored, batch.labels, IGNORED))
                loss += float(self._engine.evaluate(batch, None if is_usual else self._micro).sum())
                tokens += int((batch.labels != IGNORED).sum())
                size += self._bytes_of(batch)
        return loss, tokens, size

    def _own_samples(self, count: int) -> Iterator[range]:
        ranks, start = self._mesh.batch, 0
        while start < count:
            left = -(-(count - start) // (self._micro * ranks.size))
            each = self._micro * min(left, self._micro_batches)
            yield range(start + ranks.rank * each, start + (ranks.rank + 1) * each)
            start += ranks.size * each

    def _bytes_of(self, batch: Batch) -> int:
        tokenizer = self._plan.tokenizer
        if tokenizer is None or isinstance(tokenizer, NullTokenizer):  # There is no text.
            return 0
        previous, counted = batch.tokens.copy(), batch.labels != IGNORED
        if batch.source_tokens is not None:  # An encoder-decoder's target is a text of its own.
            previous[:, 0] = tokenizer.eod_id
        return self._text_bytes.count(batch.labels[counted], previous[counted])

    @cached_property
    def _text_bytes(self) -> TextBytes:
        assert self._plan.tokenizer is not None
        return TextBytes(self._plan.tokenizer)

    def _task_scores(self) -> Scores:
        if (tasks := self._plan.tasks) is None:
            return {}
        mesh, tokens = self._mesh, self._micro * self._plan.config.batch.seq_length
        own = tasks.losses(
            self._engine.evaluate, tokens, self._micro_batches, mesh.batch.rank, mesh.batch.size
        )
        return tasks.scores(np.array(mesh.total(own.tolist(), mesh.world)))
