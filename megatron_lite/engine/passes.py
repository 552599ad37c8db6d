"""Running a step's micro-batches through DeepSpeed's plain engine."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from megatron_lite.engine.patching import patch
from megatron_lite.model.micro_batch import MicroBatch
from megatron_lite.runtime.tracer import PerformanceTracer


class Passes(ABC):
    """Both methods return each micro-batch's token losses; nothing before the last stage."""

    engine: Any

    @abstractmethod
    def train(self, batches: list[MicroBatch], weight: float) -> list[Tensor]:
        """Step the optimizer on the gradient of `weight` times the sum of all ranks' losses."""

    @abstractmethod
    def evaluate(self, batches: list[MicroBatch]) -> list[Tensor]: ...

    def _begin_step(self, micro_batches: int) -> int:
        """Size the step, and return the count by which DeepSpeed will divide its gradients."""
        engine = self.engine
        passes = micro_batches * engine.dp_world_size
        if micro_batches != engine.gradient_accumulation_steps():
            engine.set_train_batch_size(passes * engine.train_micro_batch_size_per_gpu())
            patch(engine, micro_steps=0)  # or it would step at the wrong micro-batch
        return passes


class PlainPasses(Passes):
    def __init__(self, engine: Any, tracer: PerformanceTracer) -> None:
        self.engine, self.tracer = engine, tracer

    def train(self, batches: list[MicroBatch], weight: float) -> list[Tensor]:
        weight *= self._begin_step(len(batches))
        if not self.engine.module.training:
            self.engine.train()
        losses = []
        for batch in batches:
            with self.tracer.span("forward"):
                total, by_token = self.engine(batch)
            with self.tracer.span("backward"):
                self.engine.backward(total * weight)
            with self.tracer.span("optimizer"):
                self.engine.step()  # It only counts, until the last micro-batch.
            losses.append(by_token)
        return losses

    @torch.no_grad()
    def evaluate(self, batches: list[MicroBatch]) -> list[Tensor]:
        self.engine.eval()
        return [self.engine(batch)[1] for batch in batches]
