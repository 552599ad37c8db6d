"""Running a step's micro-batches through DeepSpeed's engine, without a pipeline."""

from collections.abc import Mapping
from typing import Any

import torch

from megatron_lite.engine.patching import patch
from megatron_lite.model.micro_batch import MicroBatch
from megatron_lite.model.objective import Output
from megatron_lite.runtime.tracer import PerformanceTracer


class ForwardBackward:
    """Both methods return each micro-batch's output on this rank, detached."""

    def __init__(self, engine: Any, tracer: PerformanceTracer) -> None:
        self.engine, self.tracer = engine, tracer

    def train(self, batches: list[MicroBatch], factors: Mapping[str, float]) -> list[Output]:
        """Step the optimizer on the gradient of all ranks' sums, each term's times its factor."""
        self._begin_step(len(batches))
        divisor = len(batches) * self.engine.dp_world_size  # of DeepSpeed's mean
        factors = {name: factor * divisor for name, factor in factors.items()}
        outputs = []
        for batch in batches:
            with self.tracer.span("forward"):
                output = self.engine(batch)
            with self.tracer.span("backward"):
                self.engine.backward(output.weighted_sum(factors))
            with self.tracer.span("optimizer"):
                self.engine.step()  # It only counts, until the last micro-batch.
            outputs.append(detached(output))
        return outputs

    @torch.no_grad()
    def evaluate(self, batches: list[MicroBatch]) -> list[Output]:
        self.engine.eval()
        return [self.engine(batch) for batch in batches]

    def _begin_step(self, micro_batches: int) -> None:
        engine = self.engine
        if not engine.module.training:
            engine.train()
        if micro_batches != engine.gradient_accumulation_steps():
            rows = engine.dp_world_size * engine.train_micro_batch_size_per_gpu()
            engine.set_train_batch_size(micro_batches * rows)
            patch(engine, micro_steps=0)  # or it would step at the wrong micro-batch


def detached(output: Output) -> Output:
    return Output(
        {name: total.detach() for name, total in output.sums.items()}, output.token_losses
    )
