"""torch's pipeline stage, with our timing and errors, and memory only for what is in flight."""

from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import P2POp, Work
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import _batch_p2p

from megatron_lite.parallel.mesh import Mesh
from megatron_lite.runtime.tracer import PerformanceTracer

SENDS_IN_FLIGHT = 4


class BetweenPasses:
    """What a rank's stages share: their sends, and the time that they wait for other ranks."""

    def __init__(self, tracer: PerformanceTracer) -> None:
        self._tracer, self._waiting = tracer, ExitStack()
        self._sends: deque[Work] = deque()

    @contextmanager
    def step(self) -> Iterator[None]:
        with self._waiting:
            self._waiting.enter_context(self._tracer.span("pipeline"))
            yield
            self._finish_sends(0)

    @contextmanager
    def computing(self, span: str) -> Iterator[None]:
        self._waiting.close()
        try:
            with self._tracer.span(span):
                yield
        except RuntimeError as error:  # torch wraps every error, also a lack of memory.
            raise error.__cause__ or error from None
        self._waiting.enter_context(self._tracer.span("pipeline"))

    def send(self, operations: list[P2POp]) -> None:
        """Waiting for an earlier send cannot deadlock: its receipt depends on nothing later."""
        self._sends += _batch_p2p(operations)
        self._finish_sends(SENDS_IN_FLIGHT)

    def _finish_sends(self, left: int) -> None:
        while len(self._sends) > left:
            self._sends.popleft().wait()


class LeanStage(PipelineStage):
    """torch would allocate two receive buffers for each of a step's micro-batches at once. Here
    they rest on `meta`, and have memory from their receipt to their backward pass. Its interleaved
    schedule would also keep all that it sends until the step ends, so there the stage sends.
    """

    def __init__(
        self,
        module: nn.Module,
        index: int,
        count: int,
        inputs: Tensor,
        output: Tensor,
        mesh: Mesh,
        between: BetweenPasses,
    ) -> None:
        group = mesh.pipeline.process_group
        super().__init__(module, index, count, mesh.device, inputs, output, group=group)
        self._between, self._is_interleaved = between, count > mesh.pipeline.size
        self._received: dict[int, list[tuple[Any, Tensor]]] = defaultdict(list)

    def forward_one_chunk(self, *arguments: Any, **options: Any) -> Any:
        with self._between.computing("forward"):
            return super().forward_one_chunk(*arguments, **options)

    def backward_one_chunk(self, bwd_chunk_id: int, *arguments: Any, **options: Any) -> None:
        with self._between.computing("backward"):
            super().backward_one_chunk(bwd_chunk_id, *arguments, **options)
        self.fwd_cache.pop(bwd_chunk_id, None)  # which an evaluation would keep
        for receipt, resting in self._received.pop(bwd_chunk_id, ()):
            receipt.buffer.data = receipt.buffer.new_empty(
                0
            )  # The loss's graph still refers to it.
            receipt.buffer = resting

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[P2POp]:
        if not self.is_first:
            self._give_memory(self.args_recv_info, fwd_chunk_id)
        return super().get_fwd_recv_ops(fwd_chunk_id)

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[P2POp]:
        if self.has_backward:
            self._give_memory(self.grad_recv_info, bwd_chunk_id)
        return super().get_bwd_recv_ops(bwd_chunk_id)

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[P2POp]:
        return self._left_to_send(super().get_fwd_send_ops(fwd_chunk_id))

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[P2POp]:
        return self._left_to_send(super().get_bwd_send_ops(bwd_chunk_id))

    def _prepare_forward_infra(self, *arguments: Any, **options: Any) -> Any:
        with self._on_meta():
            return super()._prepare_forward_infra(*arguments, **options)

    def _prepare_backward_infra(self, *arguments: Any, **options: Any) -> Any:
        with self._on_meta():
            return super()._prepare_backward_infra(*arguments, **options)

    def _give_memory(self, receipts: dict[int, Any], micro_batch: int) -> None:
        for receipt in receipts[micro_batch]:
            resting = receipt.buffer
            receipt.buffer = torch.empty_like(resting, device=self.device)
            receipt.buffer.requires_grad_(resting.requires_grad)
            self._received[micro_batch].append((receipt, resting))

    def _left_to_send(self, operations: list[P2POp]) -> list[P2POp]:
        if not self._is_interleaved:
            return operations
        self._between.send(operations)
        return []

    @contextmanager
    def _on_meta(self) -> Iterator[None]:
        device, self.device = self.device, torch.device("meta")
        yield
        self.device = device
