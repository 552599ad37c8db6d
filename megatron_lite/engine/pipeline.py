"""Running a step's micro-batches through a pipeline, on `torch.distributed.pipelining`'s schedules.

Every stage reads the step's data itself, so only activations travel between stages. DeepSpeed's
hooks add up the gradients, which are reduced once, after the last backward pass.
"""

from collections.abc import Mapping
from typing import Any

import torch
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from torch import Tensor, nn
from torch.distributed.pipelining import Schedule1F1B, ScheduleGPipe

from megatron_lite.engine.forward_backward import ForwardBackward, detached
from megatron_lite.engine.patching import patch
from megatron_lite.engine.pipeline_stage import LeanStage
from megatron_lite.model.micro_batch import MicroBatch
from megatron_lite.model.objective import Output
from megatron_lite.model.trainable import TrainableModel
from megatron_lite.parallel.mesh import Mesh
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


class _StageOfStep(nn.Module):
    """The model as the schedule calls it: once for each micro-batch, in their order."""

    def __init__(
        self, model: TrainableModel, batches: list[MicroBatch], factors: Mapping[str, float]
    ) -> None:
        super().__init__()
        self.model, self.batches, self.factors = model, iter(batches), factors
        self.outputs: list[Output] = []

    def forward(self, inputs: Tensor) -> Tensor:
        output = self.model(next(self.batches), inputs if inputs.is_floating_point() else None)
        self.outputs.append(detached(output))
        loss = output.weighted_sum(self.factors)
        if output.hidden is None:
            return torch.zeros(()) if loss is None else loss
        return output.hidden if loss is None else _WithLoss.apply(output.hidden, loss)


class PipelineForwardBackward(ForwardBackward):
    def __init__(self, engine: Any, tracer: PerformanceTracer, mesh: Mesh, width: int) -> None:
        super().__init__(engine, tracer)
        self.model: TrainableModel = engine.module[0]  # beside its placeholders
        self.mesh, self.width = mesh, width
        self._rehearsed: set[bool] = set()
        # NCCL needs all of a group's ranks for its first operation, and a schedule pairs them.
        mesh.total([0], mesh.pipeline)

    def train(self, batches: list[MicroBatch], factors: Mapping[str, float]) -> list[Output]:
        engine = self.engine
        self._begin_step(len(batches))
        # The schedule goes past `engine.backward`, which would apply fp16's loss scale.
        scale = engine.dp_world_size * (engine.optimizer.loss_scale if engine.fp16_enabled() else 1)
        engine.set_gradient_accumulation_boundary(False)
        patch(engine, _running_engine_backward=True)  # So its hooks leave the reduction to us.
        outputs = self._run(batches, {name: factor * scale for name, factor in factors.items()})
        patch(engine, _running_engine_backward=False)
        with self.tracer.span("backward"):
            self._sum_tied_gradients()
            engine.set_gradient_accumulation_boundary(True)
            engine.allreduce_gradients()
        with self.tracer.span("optimizer"):
            engine.step()
        return outputs

    @torch.no_grad()
    def evaluate(self, batches: list[MicroBatch]) -> list[Output]:
        self.engine.eval()
        return self._run(batches, {})

    def _run(self, batches: list[MicroBatch], factors: Mapping[str, float]) -> list[Output]:
        """The schedule is made anew, since the count and length of micro-batches can change."""
        mesh, count, training = self.mesh, len(batches), bool(factors)
        shape, dtype = (*batches[0].tokens.shape, self.width), next(self.model.parameters()).dtype
        hidden = torch.empty(shape, dtype=dtype, device="meta", requires_grad=training)
        unused = torch.zeros(count, dtype=torch.long)  # as the first inputs, and as the targets
        inputs = unused[:1] if mesh.is_first_stage else hidden
        if self.model.is_compiled and training not in self._rehearsed:
            self._rehearsed.add(training)
            self._rehearse(_StageOfStep(self.model, batches, factors), inputs)

        module = _StageOfStep(self.model, batches, factors)
        output = torch.empty((), device="meta") if mesh.is_last_stage else hidden
        stage = LeanStage(module, inputs, output, mesh, self.tracer)
        # With fewer micro-batches than stages, 1F1B would never reach its steady state.
        kind = Schedule1F1B if count >= mesh.pipeline.size else ScheduleGPipe
        loss_of = (lambda loss, _: loss) if training else None
        schedule = kind(stage, count, loss_of, scale_grads=False)
        with stage.running():
            schedule.step(*[unused] * mesh.is_first_stage, target=unused, return_outputs=False)
        return module.outputs

    def _rehearse(self, module: _StageOfStep, like: Tensor) -> None:
        """Run the stage alone on zeros, changing nothing. Otherwise each stage would compile only
        once the one before it had, and the last could keep the first waiting past the timeout.
        """
        device = self.mesh.device
        inputs = torch.zeros_like(like, device=device, requires_grad=like.requires_grad)
        with torch.random.fork_rng([device] * (device.type != "cpu"), device_type=device.type):
            output = module(inputs)
            if output.requires_grad:  # Unlike `backward`, this reaches none of ZeRO's hooks.
                first = inputs if inputs.requires_grad else next(self.model.parameters())
                torch.autograd.grad(output, first, torch.zeros_like(output))

    def _sum_tied_gradients(self) -> None:
        if not self.model.tied_across_stages:
            return
        weight, zero = (
            self.model.trained_tensors()[self.model.tied_across_stages[0]],
            self.engine.optimizer,
        )
        if isinstance(zero, BF16_Optimizer):
            for members, sums in zip(zero.bf16_groups, zero.fp32_groups_gradients, strict=True):
                for member, total in zip(members, sums, strict=True):
                    if member is weight:
                        self.mesh.ends.sum_(total)
        else:
            self.mesh.ends.sum_(zero.get_gradient_for_reduction(weight))
