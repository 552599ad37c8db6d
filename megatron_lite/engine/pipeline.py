"""Running a step's micro-batches through DeepSpeed's pipeline engine.

Every stage reads the step's data itself, so only activations travel between stages, and DeepSpeed
sees each stage as a single layer.
"""

from collections import deque
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from torch import Tensor, nn

from megatron_lite.engine.passes import Passes
from megatron_lite.engine.patching import patch
from megatron_lite.model.decoder import Decoder
from megatron_lite.model.micro_batch import MicroBatch
from megatron_lite.model.tensors import WORD_EMBEDDING
from megatron_lite.parallel.mesh import Mesh
from megatron_lite.runtime.tracer import PerformanceTracer

_SPAN_OF_INSTRUCTION = {
    "ForwardPass": "forward",
    "BackwardPass": "backward",
    "OptimizerStep": "optimizer",
    "ReduceGrads": "backward",
    "ReduceTiedGrads": "backward",
}


class Stage(nn.Module):
    def __init__(self, model: Decoder) -> None:
        super().__init__()
        self.model = model
        self.placeholders = nn.ParameterList()
        self.waiting: deque[MicroBatch] = deque()  # A stage sees its micro-batches in order.
        self.weight = 1.0
        self.losses: list[Tensor] = []

    @property
    def word_embedding(self) -> nn.Parameter:
        return self.model.trained_tensors()[WORD_EMBEDDING]

    def add_placeholder(self, dtype: torch.dtype, device: torch.device) -> nn.Parameter:
        self.placeholders.append(nn.Parameter(torch.zeros(1, dtype=dtype, device=device)))
        return self.placeholders[-1]

    def forward(self, inputs: Tensor) -> Tensor:
        batch = self.waiting.popleft()
        hidden = self.model.transform(inputs, batch.positions, batch.documents)
        if self.model.head is None:
            return hidden
        total, by_token = self.model.loss(hidden, batch)
        self.losses.append(by_token)
        return total * self.weight

    def rehearse(self, batch: MicroBatch, *, training: bool) -> None:
        """Run the stage alone on zeros, changing nothing. Otherwise each stage would compile only
        once the one before it had, and the last could keep the first waiting past the timeout.
        """
        inputs, weight = batch.tokens, next(self.parameters())
        if self.model.embedding is None:
            shape = (*inputs.shape, self.model.config.hidden_size)
            inputs = weight.new_zeros(shape, requires_grad=training)
        self.train(training)
        self.waiting.append(batch)
        devices = [] if weight.is_cpu else [weight.device]
        with torch.random.fork_rng(devices, device_type=weight.device.type):
            with torch.set_grad_enabled(training):
                output = self(inputs)
            if training:  # Unlike `backward`, this reaches neither `.grad` nor ZeRO's hooks.
                first = inputs if self.model.embedding is None else self.word_embedding
                torch.autograd.grad(output, first, torch.zeros_like(output))

    def as_pipeline(self, mesh: Mesh) -> PipelineModule:
        specs = [LayerSpec(nn.Identity) for _ in range(mesh.pipeline.size)]
        if self.model.config.tied:
            for end in (0, -1):
                specs[end] = TiedLayerSpec("words", nn.Identity, tied_weight_attr="word_embedding")
        patch(specs[mesh.pipeline.rank], build=lambda: self)
        topology = PipeModelDataParallelTopology(
            num_pp=mesh.pipeline.size, num_mp=mesh.tensor.size, num_dp=mesh.data.size
        )
        with torch.no_grad():  # It broadcasts the tied weight in place.
            pipeline = PipelineModule(specs, topology=topology, partition_method="uniform")
        # DeepSpeed left the whole of the second tied layer out of the gradient norm.
        for parameter in self.parameters():
            patch(parameter, ds_pipe_replicated=False)
        if self.model.config.tied and mesh.is_last_stage:
            patch(self.word_embedding, ds_pipe_replicated=True)
        return pipeline


class PipelinePasses(Passes):
    def __init__(self, engine: Any, stage: Stage, tracer: PerformanceTracer) -> None:
        self.engine, self.stage = engine, stage
        self._shape: torch.Size | None = None
        self._rehearsed: set[bool] = set()
        traced = {
            kind: _traced(run, tracer, _SPAN_OF_INSTRUCTION.get(kind.__name__, "pipeline"))
            for kind, run in engine._INSTRUCTION_MAP.items()
        }
        patch(engine, _INSTRUCTION_MAP=traced)
        if not engine.using_bf16_optimizer:
            _sum_tied_gradients_where_they_are(engine)

    def train(self, batches: list[MicroBatch], weight: float) -> list[Tensor]:
        self.stage.weight = weight * self._begin_step(len(batches))
        self.engine.train_batch(self._feed(batches, training=True))
        return self.stage.losses

    def evaluate(self, batches: list[MicroBatch]) -> list[Tensor]:
        inputs = self._feed(batches, training=False)
        self.engine.eval_batch(inputs, num_micro_batches=len(batches))
        return self.stage.losses

    def _feed(self, batches: list[MicroBatch], training: bool) -> Iterator[tuple[Tensor, Tensor]]:
        if self.stage.model.is_compiled and training not in self._rehearsed:
            self._rehearsed.add(training)
            self.stage.rehearse(batches[0], training=training)
        if batches[0].tokens.shape != self._shape:  # The engine remembers the first shape it sent.
            self._shape = batches[0].tokens.shape
            self.engine.reset_activation_shape()
        self.stage.waiting, self.stage.losses = deque(batches), []
        return ((batch.tokens, batch.labels) for batch in batches)


def _traced(run: Callable[..., None], tracer: PerformanceTracer, span: str) -> Callable[..., None]:
    def traced(*arguments: Any, **keywords: Any) -> None:
        with tracer.span(span):
            run(*arguments, **keywords)

    return traced


def _sum_tied_gradients_where_they_are(engine: Any) -> None:
    """DeepSpeed sums `.grad` of the tied copies. With 16-bit weights its ZeRO-1 wrapper has moved
    the gradient to an fp32 buffer by then, so nothing is summed and the copies drift apart."""
    tied = engine.module.get_tied_weights_and_groups()
    gradient_of = engine.optimizer.get_gradient_for_reduction

    def with_gradients() -> list[tuple[Any, Any]]:
        return [(SimpleNamespace(grad=gradient_of(weight)), group) for weight, group in tied]

    patch(engine.module, get_tied_weights_and_groups=with_gradients)
