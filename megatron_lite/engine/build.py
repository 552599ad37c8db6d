"""From a model without memory to a DeepSpeed engine."""

import gc
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.utils import is_model_parallel_parameter
from deepspeed.utils.z3_leaf_module import set_z3_leaf_module
from torch import nn

from megatron_lite.config.train import TrainConfig
from megatron_lite.engine.gradient_sums import GradientSums
from megatron_lite.engine.parameter_groups import group_of, group_settings
from megatron_lite.engine.patching import patch
from megatron_lite.engine.settings import deepspeed_settings
from megatron_lite.model.trainable import TrainableModel
from megatron_lite.optim.factories import OPTIMIZER_FACTORIES
from megatron_lite.parallel.mesh import Mesh


class _ParallelUnit:
    """The mesh under the method names that DeepSpeed calls."""

    def __init__(self, mesh: Mesh) -> None:
        kinds = {"model": mesh.model, "tensor_model": mesh.tensor, "data": mesh.shards}
        for kind, ranks in (kinds | {"pipeline_model": mesh.pipeline}).items():
            answers = {"group": ranks.process_group, "rank": ranks.rank, "world_size": ranks.size}
            for question, answer in answers.items():
                setattr(self, f"get_{kind}_parallel_{question}", lambda answer=answer: answer)


def start_deepspeed(
    model: TrainableModel, config: TrainConfig, dtype: torch.dtype, mesh: Mesh
) -> tuple[Any, torch.optim.Optimizer]:
    """Parameters that were on `meta` hold no meaningful values afterwards: load them next."""
    settings = deepspeed_settings(config, dtype, mesh.device)
    unit = _ParallelUnit(mesh)
    for part in [*model.blocks(), model]:
        _allocate(part, dtype, mesh.device)
        if config.parallel.zero_stage == 3:  # Sharded now, before the next layer takes memory.
            set_z3_leaf_module(part, part is not model)
            deepspeed.zero.Init(
                part, mesh.shards.process_group, config_dict_or_path=settings, dtype=dtype, mpu=unit
            )

    tensors = model.trained_tensors()
    groups: dict[str, list[nn.Parameter]] = {name: [] for name in group_settings(config)}
    # The tensors that share a parameter are of one kind, so any of their names speaks for it.
    names = {piece.parameter: name for name, piece in model.pieces().items()}
    for parameter in tensors.values():
        name = names[parameter]
        groups[group_of(model, name, groups)].append(parameter)
        # The gradient norm counts a tensor on the first tensor rank alone, unless it is split.
        is_split = bool(model.specs[name].split)
        patch(parameter, tensor_model_parallel=is_split, read_by=is_model_parallel_parameter)
    tied = tensors.pop(model.tied_across_stages[0]) if model.tied_across_stages else None
    if tied is not None:  # and a tied one on the first stage alone
        is_copy = not mesh.is_first_stage
        patch(tied, ds_pipe_replicated=is_copy, read_by=BF16_Optimizer.get_grads_for_norm)
    module: nn.Module = model
    if mesh.pipeline.size > 1:  # Stages with different numbers of groups would hang.
        placeholders = nn.ParameterList()
        for members in (members for members in groups.values() if not members):
            placeholders.append(torch.zeros(1, dtype=dtype, device=mesh.device))
            members.append(placeholders[-1])
        module = nn.ModuleList([model, placeholders])

    optimizer = _build_optimizer(groups, config)
    gc.freeze()  # DeepSpeed collects garbage a dozen times while it starts.
    engine = deepspeed.initialize(model=module, optimizer=optimizer, config=settings, mpu=unit)[0]
    if isinstance(
        engine.optimizer, BF16_Optimizer
    ):  # Two stages first add up a tied weight's sums.
        bucket = engine.zero_reduce_bucket_size()
        GradientSums(engine, list(tensors.values()), mesh.gradients, bucket)
    return engine, optimizer


def _allocate(module: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    for parameter in module.parameters():
        if parameter.is_meta:
            real = torch.empty(parameter.shape, dtype=dtype, device=device)
            torch.utils.swap_tensors(parameter, nn.Parameter(real, parameter.requires_grad))
    for buffer in module.buffers():
        if buffer.is_meta:
            torch.utils.swap_tensors(buffer, torch.zeros_like(buffer, device=device))


def _build_optimizer(
    members: dict[str, list[nn.Parameter]], config: TrainConfig
) -> torch.optim.Optimizer:
    settings = group_settings(config)
    groups = [settings[key] | {"params": held} for key, held in members.items() if held]
    return OPTIMIZER_FACTORIES[config.optimizer.optimizer](groups, config.optimizer)
