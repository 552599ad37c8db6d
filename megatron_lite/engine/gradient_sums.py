"""The fp32 gradient sums of bf16 under ZeRO-1, averaged over the replicas as they become final.

DeepSpeed's wrapper for this case widens a copy of each gradient before adding it, and reduces a
copy of all the sums once the backward pass is over. Here both happen in place, and a bucket is on
its way while earlier layers still compute.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatron_lite.engine.patching import patch
from megatron_lite.parallel.mesh import Group


@dataclass(frozen=True)
class _Bucket:
    members: list[nn.Parameter]
    sums: Tensor  # theirs, end to end


class GradientSums:
    def __init__(
        self, engine: Any, by_use: Sequence[nn.Parameter], replicas: Group, bucket_elements: int
    ) -> None:
        """`by_use` is in the forward pass's order. Sums of parameters that it leaves out stay
        untouched until DeepSpeed asks for the reduction."""
        self._engine, self._zero, self._replicas = engine, engine.optimizer, replicas
        self._place = {parameter: place for place, parameter in enumerate(by_use)}
        # Every replica sends them in this order, whichever gradients its own data gave it.
        self._buckets = sorted(
            self._cut_buckets(bucket_elements) if replicas.size > 1 else (),
            key=lambda bucket: -min(self._place.get(member, -1) for member in bucket.members),
        )
        self._additions: Counter[nn.Parameter] = Counter()
        self._sent: list[Any] = []
        patch(self._zero, accumulate_hp_grads_and_remove_lp=self._add)
        patch(engine, buffered_allreduce_fallback=self._finish)

    def _cut_buckets(self, limit: int) -> Iterator[_Bucket]:
        zero = self._zero
        for group, flat in zip(zero.bf16_groups, zero.fp32_groups_gradients_flat, strict=True):
            members, start, stop = [], 0, 0
            for parameter in group:
                members.append(parameter)
                stop += parameter.numel()
                if stop - start >= limit or parameter is group[-1]:
                    yield _Bucket(members, flat[start:stop])
                    members, start = [], stop

    @torch.no_grad()
    def _add(self, parameter: nn.Parameter, group: int, index: int) -> None:
        if parameter.grad is None:
            return
        if self._buckets and self._is_final(parameter):
            raise RuntimeError("a gradient arrived twice in one backward pass, after its reduction")
        total = self._zero.fp32_groups_gradients[group][index]
        total.add_(parameter.grad.reshape(-1), alpha=1 / self._replicas.size)
        parameter.grad = None
        self._zero.fp32_groups_has_gradients[group][index] = True

        self._additions[parameter] += 1
        for bucket in self._buckets[len(self._sent) :]:
            if not all(map(self._is_final, bucket.members)):
                break
            self._send(bucket)

    def _is_final(self, parameter: nn.Parameter) -> bool:
        micro_batches = self._engine.gradient_accumulation_steps()
        return parameter in self._place and self._additions[parameter] == micro_batches

    def _send(self, bucket: _Bucket) -> None:
        self._sent.append(
            dist.all_reduce(bucket.sums, group=self._replicas.process_group, async_op=True)
        )

    def _finish(self, **_: object) -> None:
        for bucket in self._buckets[len(self._sent) :]:
            self._send(bucket)
        for reduction in self._sent:
            reduction.wait()
        self._sent.clear()
        self._additions.clear()
        # The norm leaves out sums without this mark, though another replica may have filled them.
        for marks in self._zero.fp32_groups_has_gradients:
            marks[:] = [True] * len(marks)
