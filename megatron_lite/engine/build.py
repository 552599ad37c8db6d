"""From a model without memory to one whose state ZeRO shards."""

import torch
from torch import nn

from megatron_lite.config.train import TrainConfig
from megatron_lite.engine.bucketed_zero import BucketedZero
from megatron_lite.engine.deepspeed_zero import DeepSpeedZero, deepspeed_settings, shard_parameters
from megatron_lite.engine.loss_scaling import LossScaler
from megatron_lite.engine.parameter_groups import build_optimizer, tensor_multipliers
from megatron_lite.engine.zero import Zero
from megatron_lite.model.pieces import unfuse
from megatron_lite.model.trainable import TrainableModel
from megatron_lite.parallel.mesh import Mesh


def start_zero(model: TrainableModel, config: TrainConfig, dtype: torch.dtype, mesh: Mesh) -> Zero:
    """Parameters that are trained, or were on `meta`, have no values afterwards: load them next."""
    scaler = LossScaler(config.precision, dtype)
    multipliers = tensor_multipliers(model, config, mesh)
    unfuse(model, model.pieces(), multipliers)
    if config.parallel.zero_stage < 3:
        _allocate(model, dtype, mesh.device)
        model.to(mesh.device)
        optimizer = build_optimizer(model, config, multipliers, mesh.device)
        return BucketedZero(model, optimizer, scaler, config.parallel, mesh)
    settings = deepspeed_settings(model, config, dtype, mesh)
    for part in [*model.blocks(), model]:  # Each is sharded before the next takes memory.
        _allocate(part, dtype, mesh.device)
        shard_parameters(part, settings, dtype, mesh, is_block=part is not model)
    optimizer = build_optimizer(model, config, multipliers, mesh.device)
    return DeepSpeedZero(model, optimizer, scaler, settings, mesh)


def _allocate(module: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    for parameter in module.parameters():
        if parameter.is_meta:
            real = torch.empty(parameter.shape, dtype=dtype, device=device)
            torch.utils.swap_tensors(parameter, nn.Parameter(real, parameter.requires_grad))
    for buffer in module.buffers():
        if buffer.is_meta:
            torch.utils.swap_tensors(buffer, torch.zeros_like(buffer, device=device))
