"""ZeRO-3, on DeepSpeed's engine."""

import math
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.utils import is_model_parallel_parameter
from deepspeed.runtime.zero.linear import zero3_linear_wrap
from deepspeed.utils import safe_get_local_grad
from deepspeed.utils.z3_leaf_module import set_z3_leaf_module
from torch import Tensor, nn

from megatron_lite.config.buffers import bucket_elements
from megatron_lite.config.train import TrainConfig
from megatron_lite.engine.loss_scaling import LossScaler
from megatron_lite.engine.patching import patch
from megatron_lite.engine.zero import Place, Zero, names_of_parameters, outside_blocks
from megatron_lite.model.micro_batch import MicroBatch
from megatron_lite.model.objective import Output
from megatron_lite.model.trainable import TrainableModel
from megatron_lite.parallel.mesh import Mesh


class _ParallelUnit:
    """The mesh under the method names that DeepSpeed calls."""

    def __init__(self, mesh: Mesh) -> None:
        kinds = {"model": mesh.model, "tensor_model": mesh.tensor, "data": mesh.shards}
        for kind, ranks in (kinds | {"pipeline_model": mesh.pipeline}).items():
            answers = {"group": ranks.process_group, "rank": ranks.rank, "world_size": ranks.size}
            for question, answer in answers.items():
                setattr(self, f"get_{kind}_parallel_{question}", lambda answer=answer: answer)


def deepspeed_settings(
    model: TrainableModel, config: TrainConfig, dtype: torch.dtype, mesh: Mesh
) -> dict[str, Any]:
    """Call it before any parameter is sharded."""
    layout, on_accelerator = config.parallel, mesh.device.type != "cpu"
    bucket = bucket_elements(on_cpu=not on_accelerator)
    sizes = (sum(p.numel() for p in block.parameters()) for block in model.blocks())
    layer = max(sizes, default=bucket)
    largest = max([layer, *(parameter.numel() for parameter in outside_blocks(model))])
    zero: dict[str, Any] = {
        "stage": 3,
        "reduce_bucket_size": bucket,
        "overlap_comm": on_accelerator,
        # Every module that is entered prefetches this much more, until that much is gathered:
        # the part at work, the next layer, and the last one, which a backward pass frees late.
        "stage3_prefetch_bucket_size": layer,
        "stage3_max_live_parameters": largest + 2 * layer,
        # By default a billion parameters stay gathered between forward and backward.
        "stage3_max_reuse_distance": 0,
        "sub_group_size": 4 * bucket,
    }
    host = {"device": "cpu", "pin_memory": on_accelerator}
    zero |= {name: host for name in ("offload_optimizer", "offload_param") if getattr(layout, name)}
    return {
        "train_micro_batch_size_per_gpu": config.batch.micro_batch_size,
        "gradient_accumulation_steps": 1,  # Each step sets its own.
        "zero_optimization": zero | layout.tuning,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "fp16": {"enabled": dtype == torch.float16, "loss_scale": 1},  # Each step sets its own.
        # Without either of these two, small gradients are rounded away in the sum.
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "timers": {"throughput": {"enabled": False}},  # It waits for the device at every pass.
    }


def shard_parameters(
    part: nn.Module, settings: dict[str, Any], dtype: torch.dtype, mesh: Mesh, *, is_block: bool
) -> None:
    set_z3_leaf_module(part, is_block)  # A block is gathered as a whole.
    group, unit = mesh.shards.process_group, _ParallelUnit(mesh)
    deepspeed.zero.Init(part, group, config_dict_or_path=settings, dtype=dtype, mpu=unit)
    if nn.functional.linear is zero3_linear_wrap:
        patch(nn.functional, linear=_linear_of_rows)


def _linear_of_rows(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Given more than rows, DeepSpeed's F.linear adds the bias to its product in place. Selective
    recomputation keeps that product, and would add the bias to it a second time.
    """
    if bias is None or input.ndim < 3:
        return zero3_linear_wrap(input, weight, bias)
    return zero3_linear_wrap(input.flatten(0, -2), weight, bias).unflatten(0, input.shape[:-1])


class DeepSpeedZero(Zero):
    def __init__(
        self,
        model: TrainableModel,
        optimizer: torch.optim.Optimizer,
        scaler: LossScaler,
        settings: dict[str, Any],
        mesh: Mesh,
    ) -> None:
        super().__init__(model, optimizer, scaler)
        for parameter, name in names_of_parameters(model).items():
            # The gradient norm counts a tensor on the first tensor rank alone, unless it is split.
            split = bool(model.specs[name].split)
            patch(parameter, tensor_model_parallel=split, read_by=is_model_parallel_parameter)
        self._engine = deepspeed.initialize(
            model=model, optimizer=optimizer, config=settings, mpu=_ParallelUnit(mesh)
        )[0]
        self._rank = mesh.shards.rank
        self._zero = zero = self._engine.optimizer
        flats, groups = zero.fp32_partitioned_groups_flat, optimizer.param_groups
        self.partitions = [(groups[zero.sub_group_to_group_id[i]], f) for i, f in enumerate(flats)]

        self._norm_limit, self._ungated_step = math.inf, optimizer.step
        patch(optimizer, step=self._step_unless_spike)
        patch(zero, _update_scale=lambda _: None)  # which would only log an overflow

    def begin_step(self, micro_batches: int) -> float:
        engine = self._engine
        if micro_batches != engine.gradient_accumulation_steps():
            rows = engine.dp_world_size * engine.train_micro_batch_size_per_gpu()
            engine.set_train_batch_size(micro_batches * rows)
            patch(engine, micro_steps=0)  # or it would step at the wrong micro-batch
        patch(self._zero.loss_scaler, cur_scale=self.scaler.scale)  # `backward` applies it.
        return micro_batches * engine.dp_world_size  # DeepSpeed takes the mean.

    def forward(self, batch: MicroBatch) -> Output:
        return self._engine(batch)

    def backward(self, loss: Any) -> None:
        self._engine.backward(loss)
        if not self._engine.is_gradient_accumulation_boundary():
            self._engine.step()  # It only counts.

    def finish_backward(self) -> None:
        """Each backward pass has."""

    def gradient_of(self, parameter: nn.Parameter, in_partition: slice) -> Tensor:
        offset, own = self.place_of(parameter).offset, safe_get_local_grad(parameter)
        return own[in_partition.start - offset : in_partition.stop - offset]

    def step(self, clip: float, norm_limit: float) -> float:
        engine = self._engine
        patch(self._zero, clip_grad=clip)
        self._norm_limit = norm_limit
        engine.step()
        self._norm_limit = math.inf
        return float(engine.get_global_grad_norm()) if engine.was_step_applied() else math.inf

    def _step_unless_spike(self) -> None:
        """DeepSpeed calls this once the norm is known, and never with a non-finite gradient."""
        if self._norm_limit == math.inf or float(self._zero._global_grad_norm) <= self._norm_limit:
            self._ungated_step()

    def place_of(self, parameter: nn.Parameter) -> Place:
        index, offset, count = self._zero.grad_position[self._zero.get_param_id(parameter)]
        return Place(self.partitions[index][1], offset, self._rank * count, count)

    def refresh_model(self) -> None:
        self._zero._partition_all_parameters()
        for index in range(len(self.partitions)):
            self._zero._reassign_or_swap_out_partitioned_parameters(index)
        self._zero._post_step(set())

    def close(self) -> None:
        self._engine.destroy()
