"""From a model without memory to one whose state ZeRO shards."""

import torch
from torch import nn

from megatron_lite.config.train import TrainConfig
from megatron_lite.engine.bucketed_zero import BucketedZero
from megatron_lite.engine.deepspeed_zero import DeepSpeedZero, deepspeed_settings, shard_parameters
from megatron_lite.engine.loss_scaling import LossScaler
from megatron_lite.engine.parameter_groups import group_of, group_settings
from megatron_lite.engine.zero import Zero, names_of_parameters
from megatron_lite.model.trainable import TrainableModel
from megatron_lite.optim.factories import OPTIMIZER_FACTORIES
from megatron_lite.parallel.mesh import Mesh


def start_zero(model: TrainableModel, config: TrainConfig, dtype: torch.dtype, mesh: Mesh) -> Zero:
    """Parameters that are trained, or were on `meta`, have no values afterwards: load them next."""
    scaler = LossScaler(config.precision, dtype)
    if config.parallel.zero_stage < 3:
        _allocate(model, dtype, mesh.device)
        model.to(mesh.device)
        optimizer = _build_optimizer(model, config, mesh.device)
        return BucketedZero(model, optimizer, scaler, config.parallel, mesh)
    settings = deepspeed_settings(model, config, dtype, mesh)
    for part in [*model.blocks(), model]:  # Each is sharded before the next takes memory.
        _allocate(part, dtype, mesh.device)
        shard_parameters(part, settings, dtype, mesh, is_block=part is not model)
    optimizer = _build_optimizer(model, config, mesh.device)
    return DeepSpeedZero(model, optimizer, scaler, settings, mesh)


def _allocate(module: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    for parameter in module.parameters():
        if parameter.is_meta:
            real = torch.empty(parameter.shape, dtype=dtype, device=device)
            torch.utils.swap_tensors(parameter, nn.Parameter(real, parameter.requires_grad))
    for buffer in module.buffers():
        if buffer.is_meta:
            torch.utils.swap_tensors(buffer, torch.zeros_like(buffer, device=device))


def _build_optimizer(
    model: TrainableModel, config: TrainConfig, device: torch.device
) -> torch.optim.Optimizer:
    settings = group_settings(config)
    members: dict[str, list[nn.Parameter]] = {key: [] for key in settings}
    names = names_of_parameters(model)
    for parameter in model.trained_tensors().values():
        members[group_of(model, names[parameter], members)].append(parameter)
    if not names:  # A pipeline stage may train nothing, which torch's optimizers refuse.
        members["vectors"].append(nn.Parameter(torch.zeros(1, device=device)))
    groups = [settings[key] | {"params": held} for key, held in members.items() if held]
    return OPTIMIZER_FACTORIES[config.optimizer.optimizer](groups, config.optimizer)
