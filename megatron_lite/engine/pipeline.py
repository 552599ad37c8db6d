"""Running a step's micro-batches through a pipeline, on `torch.distributed.pipelining`'s schedules.

Every stage reads the step's data itself, so only activations travel between stages. ZeRO's hooks
add up the gradients, and reduce each bucket after its last backward pass.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from megatron_lite.config.pipeline_split import chunk_count, multi_token_stage
from megatron_lite.config.train import TrainConfig
from megatron_lite.engine.forward_backward import ForwardBackward, detached
from megatron_lite.engine.pipeline_schedule import build_schedule
from megatron_lite.engine.pipeline_stage import BetweenPasses, LeanStage
from megatron_lite.engine.zero import Zero
from megatron_lite.model.micro_batch import MicroBatch
from megatron_lite.model.objective import Output
from megatron_lite.model.trainable import TrainableModel
from megatron_lite.parallel.mesh import Mesh
from megatron_lite.parallel.pipeline_order import PipelineOrder
from megatron_lite.runtime.tracer import PerformanceTracer


class _WithLoss(torch.autograd.Function):
    """Passes `hidden` on. The backward pass that returns through it starts at `loss` too."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, loss: Tensor) -> Tensor:
        context.one = torch.ones_like(loss)
        return hidden.view_as(hidden)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, context.one


class _Chunk(nn.Module):
    """A chunk of the model as the schedule calls it: once for each micro-batch, in their order."""

    def __init__(self, model: TrainableModel, index: int) -> None:
        super().__init__()
        self.run = functools.partial(model, chunk=index)
        self.begin((), {})

    def begin(self, batches: Sequence[MicroBatch], factors: Mapping[str, float]) -> None:
        self.batches, self.factors = iter(batches), factors
        self.outputs: list[Output] = []

    def forward(self, inputs: Tensor) -> Tensor:
        batch = replace(next(self.batches), factors=self.factors)
        output = self.run(batch, inputs if inputs.is_floating_point() else None)
        self.outputs.append(detached(output))
        loss = output.weighted_sum(self.factors)
        if output.hidden is None:
            return torch.zeros(()) if loss is None else loss
        # A stage without layers must not send the very buffer that it is about to give up.
        hidden = output.hidden.contiguous().view_as(output.hidden)
        return hidden if loss is None else _WithLoss.apply(hidden, loss)


class PipelineForwardBackward(ForwardBackward):
    def __init__(
        self,
        zero: Zero,
        tracer: PerformanceTracer,
        mesh: Mesh,
        config: TrainConfig,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(zero, tracer)
        self.mesh, self.config, self._dtype = mesh, config, dtype
        self._chunks = [_Chunk(self.model, index) for index in range(chunk_count(config))]
        self._between = BetweenPasses(tracer)
        # A new schedule starts with a handshake. All ranks ask for the same ones, so they agree.
        self._schedule = functools.lru_cache(maxsize=4)(self._new_schedule)
        self._rehearsed: set[bool] = set()
        # NCCL needs all of a group's ranks for its first operation, and a schedule pairs them.
        mesh.total([0], mesh.pipeline)

    def train(self, batches: list[MicroBatch], factors: Mapping[str, float]) -> list[Output]:
        self._rehearse(batches, factors)
        return self._run(batches, self._begin_step(len(batches), factors))

    @torch.no_grad()
    def evaluate(self, batches: list[MicroBatch]) -> list[Output]:
        self._rehearse(batches, {})
        return self._run(batches, {})

    def _run(self, batches: list[MicroBatch], factors: Mapping[str, float]) -> list[Output]:
        schedule = self._schedule(len(batches), batches[0].tokens.shape, bool(factors))
        for chunk in self._chunks:
            chunk.begin(batches, factors)
        unused = torch.zeros(len(batches), dtype=torch.long)  # as the first inputs and the targets
        with self._between.step():
            schedule.step(*[unused] * self.mesh.is_first_stage, target=unused, return_outputs=False)
        by_chunk = [chunk.outputs for chunk in self._chunks]
        return [_joined(outputs) for outputs in zip(*by_chunk, strict=True)]

    def _new_schedule(self, micro_batches: int, tokens: torch.Size, training: bool) -> Any:
        ranks, stages = self.mesh.pipeline, []
        for index, chunk in zip(self._stage_indices(), self._chunks, strict=True):
            given, made = (self._input_of(stage, tokens, training) for stage in (index, index + 1))
            count = ranks.size * len(self._chunks)
            stages.append(LeanStage(chunk, index, count, given, made, self.mesh, self._between))
        group = self.config.parallel.microbatch_group_size_per_virtual_pipeline_stage
        order = PipelineOrder(ranks.size, len(stages), micro_batches, group)
        return build_schedule(stages, order, (lambda loss, _: loss) if training else None)

    def _stage_indices(self) -> range:
        ranks = self.mesh.pipeline
        return range(ranks.rank, ranks.size * len(self._chunks), ranks.size)

    def _input_of(self, stage: int, tokens: torch.Size, training: bool) -> Tensor:
        """Its shape and type. The first stage ignores its input, and the last gives a loss."""
        if stage == 0:
            return torch.zeros(1, dtype=torch.long)
        if stage == self.mesh.pipeline.size * len(self._chunks):
            return torch.empty((), device="meta")
        length = tokens[1] // self.config.parallel.sequence_parts
        model, is_past = self.config.model, training and stage > multi_token_stage(self.config)
        shape = (tokens[0], length, model.hidden_size * (1 + is_past * model.mtp_num_layers))
        return torch.empty(shape, dtype=self._dtype, device="meta", requires_grad=training)

    def _rehearse(self, batches: list[MicroBatch], factors: Mapping[str, float]) -> None:
        """Once, run each chunk alone on zeros, changing nothing. Otherwise a stage would compile
        only after the one before it, and the last could keep the first waiting past the timeout.
        """
        device, training = self.mesh.device, bool(factors)
        if not self.model.is_compiled or training in self._rehearsed:
            return
        self._rehearsed.add(training)
        trained = list(self.model.trained_tensors().values())
        with torch.random.fork_rng([device] * (device.type != "cpu"), device_type=device.type):
            for index, chunk in zip(self._stage_indices(), self._chunks, strict=True):
                like = self._input_of(index, batches[0].tokens.shape, training)
                inputs = torch.zeros_like(like, device=device, requires_grad=like.requires_grad)
                chunk.begin(batches, dict.fromkeys(factors, 0.0))
                output = chunk(inputs)
                if output.requires_grad:  # Unlike `backward`, this reaches none of ZeRO's hooks.
                    first = [inputs] if inputs.requires_grad else trained
                    torch.autograd.grad(output, first, torch.zeros_like(output), allow_unused=True)


def _joined(by_chunk: Sequence[Output]) -> Output:
    sums: dict[str, Tensor] = {}
    for output in by_chunk:
        sums |= {name: sums.get(name, 0.0) + total for name, total in output.sums.items()}
    return Output(sums, by_chunk[-1].token_losses)
