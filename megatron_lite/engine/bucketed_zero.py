"""ZeRO-1 and ZeRO-2, in every precision, a bucket at a time.

A bucket's fp32 gradients are reduce-scattered as soon as they are final, while earlier layers still
compute. After the step its weights are all-gathered, and a layer waits only for its own buckets.
ZeRO-1 keeps all the sums for the whole step. ZeRO-2 reduces them in every backward pass, and keeps
only this rank's run.
"""

import functools
import math
import sys
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from megatron_lite.config.buffers import bucket_elements
from megatron_lite.config.sections.parallel import ParallelConfig
from megatron_lite.engine.buckets import ALIGNMENT, Bucket, Kind, Wait, cut_into_buckets
from megatron_lite.engine.distributed import is_lost_contact
from megatron_lite.engine.loss_scaling import LossScaler
from megatron_lite.engine.zero import Place, Zero, names_of_parameters, outside_blocks
from megatron_lite.model.kernels.main_grad import give_main_grad
from megatron_lite.model.trainable import TrainableModel
from megatron_lite.parallel.mesh import Mesh
from megatron_lite.runtime.errors import RunFailure


class BucketedZero(Zero):
    def __init__(
        self,
        model: TrainableModel,
        optimizer: torch.optim.Optimizer,
        scaler: LossScaler,
        layout: ParallelConfig,
        mesh: Mesh,
    ) -> None:
        super().__init__(model, optimizer, scaler)
        self._mesh = mesh
        self._keeps_sums, self._offloads = layout.zero_stage == 1, layout.offload_optimizer
        self._buckets = self._take_over_optimizer(layout)  # in the order of their first use
        self._bucket_of = {member: bucket for bucket in self._buckets for member in bucket.starts}
        self._gradients = {bucket: self._gradient_for(bucket) for bucket in self._buckets}

        # Every replica reduces the buckets in one order, whichever gradients its data gave it.
        self._unsent: deque[Bucket] = deque()
        self._passes_left: dict[nn.Parameter, int] = {}  # until the gradient is final
        self._reducing: deque[tuple[Bucket, Tensor, Wait]] = deque()
        # A reduction holds memory of its own, but for ZeRO-1 on a GPU.
        in_place = self._keeps_sums and mesh.device.type != "cpu"
        most = len(self._buckets) if in_place else 1
        self._most_in_flight = most if layout.tuning.get("overlap_comm", True) else 0
        # Autograd runs this node after all of a parameter's uses in a pass, even if they added
        # their gradients to `main_grad` themselves. It lives only while something refers to it.
        self._nodes = {member: get_gradient_edge(member).node for member in self._bucket_of}
        self._hooks = [
            node.register_hook(functools.partial(self._on_gradient, member))
            for member, node in self._nodes.items()
        ]

        # Weights may arrive late only in a block that the model has been seen to call.
        self._gathering: dict[Bucket, Wait] = {}
        self._unguarded = {block: self._holding(block.parameters()) for block in model.blocks()}
        for block, needed in self._unguarded.items():
            wait = functools.partial(self._before_block, needed)
            self._hooks.append(block.register_forward_pre_hook(wait, prepend=True))
        self._unguarded[model] = self._holding(outside_blocks(model))

    def _holding(self, parameters: Iterable[nn.Parameter]) -> set[Bucket]:
        return {self._bucket_of[p] for p in parameters if p in self._bucket_of}

    def _take_over_optimizer(self, layout: ParallelConfig) -> list[Bucket]:
        """Replace each group's parameters by this rank's partitions of their buckets."""
        mesh, model = self._mesh, self.model
        names = names_of_parameters(model)

        def kind_of(parameter: nn.Parameter) -> Kind:
            name = names[parameter]
            spec, tied = model.specs[name], name if name in model.tied_across_stages else None
            is_copy = (tied and mesh.ends.rank) or (mesh.tensor.rank and not spec.split)
            replicas = mesh.expert_shards if spec.is_expert else mesh.shards
            return Kind(replicas, bool(spec.split), not is_copy, tied)

        default = bucket_elements(on_cpu=mesh.device.type == "cpu")
        limit, buckets = layout.tuning.get("reduce_bucket_size", default), []
        self.partitions = []
        for group in self.optimizer.param_groups:
            cuts = cut_into_buckets((p for p in group["params"] if p in names), kind_of, limit)
            made = [Bucket(*cut, offload=self._offloads) for cut in cuts]
            group["params"] = [bucket.partition for bucket in made]
            self.partitions += [(group, bucket.partition) for bucket in made]
            buckets += made
        self.optimizer.state.clear()

        position = {parameter: place for place, parameter in enumerate(model.parameters())}
        # Tied buckets come first, by name, so that all of their stages sum them in one order.
        return sorted(
            buckets,
            key=lambda b: (not b.kind.tied, b.kind.tied, min(position[p] for p in b.starts)),
        )

    def _gradient_for(self, bucket: Bucket) -> Tensor:
        """Where the optimizer reads the partition's gradient."""
        if self._keeps_sums:
            sums = bucket.open_sums()
            for member in bucket.starts:
                give_main_grad(member, bucket.view(member, sums))
            if not self._offloads:
                return sums[bucket.own]
        is_apart = bucket.partition.device != bucket.weights.device
        return torch.zeros_like(bucket.partition, pin_memory=is_apart)

    def begin_step(self, micro_batches: int) -> float:
        for bucket, gradient in self._gradients.items():
            (gradient if bucket.sums is None else bucket.sums).zero_()
        if self._keeps_sums:
            self._expect(micro_batches)
        return self.scaler.scale

    def backward(self, loss: Any) -> None:
        if self._keeps_sums:
            loss.backward()
        else:
            self._expect(1)
            loss.backward()
            self._reduce_while(lambda _: True)

    def finish_backward(self) -> None:
        self._reduce_while(lambda _: True)
        while self._reducing:
            self._collect(*self._reducing.popleft())
        if self._offloads and self._mesh.device.type != "cpu":
            get_accelerator().synchronize()  # The host reads the gradients next.

    def _expect(self, passes: int) -> None:
        self._unsent = deque(reversed(self._buckets))
        self._passes_left = dict.fromkeys(self._bucket_of, passes)

    @torch.no_grad()
    def _on_gradient(self, parameter: nn.Parameter, *_: Any) -> None:
        bucket = self._bucket_of[parameter]
        if self._passes_left[parameter] <= 0 and bucket not in self._unsent:
            raise RunFailure("A gradient arrived twice in one backward pass, after its reduction.")
        if parameter.grad is not None:
            bucket.view(parameter, bucket.open_sums()).add_(parameter.grad)
            parameter.grad = None
        self._passes_left[parameter] -= 1
        self._reduce_while(self._is_final)

    def _is_final(self, bucket: Bucket) -> bool:
        """A tied tensor may serve several chunks of layers, so it waits for the end."""
        return not bucket.kind.tied and all(self._passes_left[p] <= 0 for p in bucket.starts)

    def _reduce_while(self, is_ready: Callable[[Bucket], bool]) -> None:
        while self._unsent and is_ready(self._unsent[0]):
            bucket = self._unsent.popleft()
            sums = bucket.open_sums()
            self._reducing.append((bucket, sums, bucket.reduce_scatter(sums)))
            if not self._keeps_sums:
                bucket.sums = None
            while len(self._reducing) > self._most_in_flight:
                self._collect(*self._reducing.popleft())

    def _collect(self, bucket: Bucket, sums: Tensor, wait: Wait) -> None:
        wait()
        own, gradient = sums[bucket.own], self._gradients[bucket]
        if bucket.kind.tied:
            self._mesh.ends.sum_(own)
        if self._offloads:  # Added up on the device, so that the host waits for no copy.
            if not self._keeps_sums:
                own.add_(gradient.to(own.device, non_blocking=True))
            gradient.copy_(own, non_blocking=True)
        elif not self._keeps_sums:
            gradient.add_(own)

    def gradient_of(self, parameter: nn.Parameter, in_partition: slice) -> Tensor:
        return self._gradients[self._bucket_of[parameter]][in_partition]

    def step(self, clip: float, norm_limit: float) -> float:
        self._wait_for_weights(self._buckets)
        scale = self.scaler.scale
        norm = self._gradient_norm() / scale
        if not math.isfinite(norm):
            return math.inf
        if norm <= norm_limit:
            factor = (min(1.0, clip / (norm + 1e-6)) if clip else 1.0) / scale
            for bucket, gradient in self._gradients.items():
                bucket.partition.grad = gradient if factor == 1 else gradient.mul_(factor)
            self.optimizer.step()
            self.refresh_model()
        return norm

    def _gradient_norm(self) -> float:
        """A copy counts 0 times, which still lets a NaN through. On a CPU the norm of millions of
        fp32 values is wrong in the fourth digit, so those of short rows are added up in fp64."""
        here = sum(
            gradient.view(-1, ALIGNMENT).norm(dim=1).double().square_().sum() * bucket.kind.in_norm
            for bucket, gradient in self._gradients.items()
        )
        return math.sqrt(self._mesh.total([float(here)], self._mesh.world)[0])

    def finish_gathering(self) -> None:
        self._wait_for_weights(self._buckets)

    def refresh_model(self) -> None:
        self.finish_gathering()
        at_once = {bucket for needed in self._unguarded.values() for bucket in needed}
        for bucket in sorted(self._buckets, key=lambda bucket: bucket not in at_once):
            self._gathering[bucket] = bucket.all_gather()
        self._wait_for_weights(at_once if self._most_in_flight else self._buckets)

    def _before_block(self, needed: set[Bucket], block: nn.Module, _: Any) -> None:
        self._unguarded.pop(block, None)
        self._wait_for_weights(needed)

    def _wait_for_weights(self, buckets: Iterable[Bucket]) -> None:
        for bucket in buckets:
            if wait := self._gathering.pop(bucket, None):
                wait()

    def place_of(self, parameter: nn.Parameter) -> Place:
        bucket = self._bucket_of[parameter]
        start = bucket.own.start - bucket.starts[parameter]
        return Place(bucket.partition, 0, start, len(bucket.partition))

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        if (error := sys.exception()) and is_lost_contact(error):
            return  # gloo would wait for a dead rank's messages until the timeout.
        with suppress(RuntimeError):  # Nothing reads them, and a failed run has a better error.
            self.finish_gathering()
