"""From a model without memory to a DeepSpeed engine."""

import contextlib
import gc
import io
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.utils import is_model_parallel_parameter
from deepspeed.utils.z3_leaf_module import set_z3_leaf_module
from torch import nn

from megatron_lite.config.train import TrainConfig
from megatron_lite.engine.gradient_sums import GradientSums
from megatron_lite.engine.passes import Passes, PlainPasses
from megatron_lite.engine.patching import patch
from megatron_lite.engine.pipeline import PipelinePasses, Stage
from megatron_lite.engine.settings import deepspeed_settings
from megatron_lite.model.decoder import Decoder
from megatron_lite.model.tensors import WORD_EMBEDDING
from megatron_lite.model.trainable import TrainableModel
from megatron_lite.optim.factories import OPTIMIZER_FACTORIES
from megatron_lite.parallel.mesh import Mesh
from megatron_lite.runtime.tracer import PerformanceTracer

GROUPS = ("matrices", "embeddings", "vectors")


class _ParallelUnit:
    """The mesh under the method names that DeepSpeed calls."""

    def __init__(self, mesh: Mesh) -> None:
        for kind, axis in (("model", mesh.tensor), ("data", mesh.data)):
            answers = {"group": axis.group, "rank": axis.rank, "world_size": axis.size}
            for question, answer in answers.items():
                setattr(self, f"get_{kind}_parallel_{question}", lambda answer=answer: answer)


def _group_of(model: TrainableModel, name: str, parameter: nn.Parameter) -> str:
    if len(model.tensor_spec(name, parameter).shape) < 2:
        return "vectors"
    return "embeddings" if model.is_embedding(name) else "matrices"


def start_deepspeed(
    model: TrainableModel,
    config: TrainConfig,
    dtype: torch.dtype,
    mesh: Mesh,
    tracer: PerformanceTracer,
) -> tuple[Passes, torch.optim.Optimizer]:
    """Parameters that were on `meta` hold no meaningful values afterwards: load them next."""
    settings = deepspeed_settings(config, dtype, mesh.device)
    unit = _ParallelUnit(mesh)
    for part in [*model.blocks(), model]:
        _allocate(part, dtype, mesh.device)
        if config.parallel.zero_stage == 3:  # Sharded now, before the next layer takes memory.
            set_z3_leaf_module(part, part is not model)
            deepspeed.zero.Init(
                part, mesh.data.group, config_dict_or_path=settings, dtype=dtype, mpu=unit
            )

    groups: dict[str, list[nn.Parameter]] = {name: [] for name in GROUPS}
    for name, parameter in model.trained_tensors().items():
        groups[_group_of(model, name, parameter)].append(parameter)
        # Without this mark only the first tensor rank's pieces count in the gradient norm.
        is_split = model.tensor_spec(name, parameter).split_axis is not None
        patch(parameter, tensor_model_parallel=is_split, read_by=is_model_parallel_parameter)

    gc.freeze()  # DeepSpeed collects garbage a dozen times while it starts.
    with contextlib.redirect_stdout(io.StringIO()):  # and prints its pipeline's layers
        if mesh.pipeline.size == 1:
            optimizer = _build_optimizer(groups, config)
            passes: Passes = PlainPasses(_initialize(model, optimizer, settings, unit), tracer)
        else:
            assert isinstance(model, Decoder)
            stage = Stage(model)
            for members in groups.values():
                if not members:  # Stages with different numbers of groups would hang.
                    members.append(stage.add_placeholder(dtype, mesh.device))
            optimizer = _build_optimizer(groups, config)
            engine = _initialize(stage.as_pipeline(mesh), optimizer, settings, None)
            passes = PipelinePasses(engine, stage, tracer)
    if isinstance(passes.engine.optimizer, BF16_Optimizer):
        _take_over_gradient_sums(passes.engine, model, mesh)
    return passes, optimizer


def _allocate(module: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    for parameter in module.parameters():
        if parameter.is_meta:
            real = torch.empty(parameter.shape, dtype=dtype, device=device)
            torch.utils.swap_tensors(parameter, nn.Parameter(real, parameter.requires_grad))


def _build_optimizer(
    members: dict[str, list[nn.Parameter]], config: TrainConfig
) -> torch.optim.Optimizer:
    groups = [
        {
            "name": name,
            "params": parameters,
            "lr": config.schedule.lr,
            "weight_decay": 0.0 if name == "vectors" else config.optimizer.weight_decay,
        }
        for name, parameters in members.items()
        if parameters
    ]
    return OPTIMIZER_FACTORIES[config.optimizer.optimizer](groups, config.optimizer)


def _initialize(
    module: nn.Module, optimizer: torch.optim.Optimizer, settings: dict[str, Any], unit: Any
) -> Any:
    return deepspeed.initialize(model=module, optimizer=optimizer, config=settings, mpu=unit)[0]


def _take_over_gradient_sums(engine: Any, model: TrainableModel, mesh: Mesh) -> None:
    by_use = model.trained_tensors()
    if isinstance(model, Decoder) and model.config.tied and mesh.pipeline.size > 1:
        by_use.pop(WORD_EMBEDDING, None)  # Two stages first add their sums of it together.
    bucket = engine.zero_reduce_bucket_size()
    GradientSums(engine, list(by_use.values()), mesh.data, bucket)
