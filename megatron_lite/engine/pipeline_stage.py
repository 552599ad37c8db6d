"""torch's pipeline stage, with our timing and errors, and memory only for what is in flight."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import P2POp
from torch.distributed.pipelining import PipelineStage

from megatron_lite.parallel.mesh import Mesh
from megatron_lite.runtime.tracer import PerformanceTracer


class LeanStage(PipelineStage):
    """For one step. torch would allocate two receive buffers for each of the step's micro-batches
    at once. Here they start on `meta`, and have memory from their receipt to their backward pass.
    """

    def __init__(
        self,
        module: nn.Module,
        inputs: Tensor,
        output: Tensor,
        mesh: Mesh,
        tracer: PerformanceTracer,
    ) -> None:
        ranks = mesh.pipeline
        super().__init__(
            module, ranks.rank, ranks.size, mesh.device, inputs, output, group=ranks.process_group
        )
        self._tracer, self._waiting = tracer, ExitStack()
        self._received: dict[int, list[Tensor]] = defaultdict(list)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around the schedule's step. What is not a pass counts as waiting for other stages."""
        with self._waiting:
            self._waiting.enter_context(self._tracer.span("pipeline"))
            yield

    def forward_one_chunk(self, *arguments: Any, **options: Any) -> Any:
        with self._computing("forward"):
            return super().forward_one_chunk(*arguments, **options)

    def backward_one_chunk(self, bwd_chunk_id: int, *arguments: Any, **options: Any) -> None:
        with self._computing("backward"):
            super().backward_one_chunk(bwd_chunk_id, *arguments, **options)
        self.fwd_cache.pop(bwd_chunk_id, None)  # which an evaluation would keep
        for buffer in self._received.pop(bwd_chunk_id, ()):
            buffer.data = buffer.new_empty(0)

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[P2POp]:
        return self._with_memory(super().get_fwd_recv_ops(fwd_chunk_id), fwd_chunk_id)

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[P2POp]:
        return self._with_memory(super().get_bwd_recv_ops(bwd_chunk_id), bwd_chunk_id)

    def _prepare_forward_infra(self, *arguments: Any, **options: Any) -> Any:
        with self._on_meta():
            return super()._prepare_forward_infra(*arguments, **options)

    def _prepare_backward_infra(self, *arguments: Any, **options: Any) -> Any:
        with self._on_meta():
            return super()._prepare_backward_infra(*arguments, **options)

    def _with_memory(self, receipts: list[P2POp], micro_batch: int) -> list[P2POp]:
        for buffer in (receipt.tensor for receipt in receipts if receipt.tensor.is_meta):
            real = torch.empty_like(buffer, device=self.device, requires_grad=buffer.requires_grad)
            torch.utils.swap_tensors(buffer, real)
            self._received[micro_batch].append(buffer)
        return receipts

    @contextmanager
    def _on_meta(self) -> Iterator[None]:
        device, self.device = self.device, torch.device("meta")
        yield
        self.device = device

    @contextmanager
    def _computing(self, span: str) -> Iterator[None]:
        self._waiting.close()
        try:
            with self._tracer.span(span):
                yield
        except RuntimeError as error:  # torch wraps every error, also a lack of memory.
            raise error.__cause__ or error from None
        self._waiting.enter_context(self._tracer.span("pipeline"))
