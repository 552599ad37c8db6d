"""Running a step's micro-batches one after another, without a pipeline."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from megatron_lite.engine.zero import Zero
from megatron_lite.model.micro_batch import MicroBatch
from megatron_lite.model.objective import Output
from megatron_lite.runtime.tracer import PerformanceTracer


class ForwardBackward:
    """Both methods return each micro-batch's output on this rank, detached."""

    def __init__(self, zero: Zero, tracer: PerformanceTracer) -> None:
        self.zero, self.model, self.tracer = zero, zero.model, tracer

    def train(self, batches: list[MicroBatch], factors: Mapping[str, float]) -> list[Output]:
        """Add up the gradient of this rank's sums, each term's times its factor."""
        factors = self._begin_step(len(batches), factors)
        outputs = []
        for batch in batches:
            with self.tracer.span("forward"):
                output = self.zero.forward(replace(batch, factors=factors))
            with self.tracer.span("backward"):
                self.zero.backward(output.weighted_sum(factors))
            outputs.append(detached(output))
        return outputs

    @torch.no_grad()
    def evaluate(self, batches: list[MicroBatch]) -> list[Output]:
        return [self.zero.forward(batch) for batch in batches]

    def _begin_step(self, micro_batches: int, factors: Mapping[str, float]) -> dict[str, float]:
        scale = self.zero.begin_step(micro_batches)
        return {name: factor * scale for name, factor in factors.items()}


def detached(output: Output) -> Output:
    return Output(
        {name: total.detach() for name, total in output.sums.items()}, output.token_losses
    )
