"""The optimizer's parameter groups: which there are, and which of them a tensor joins."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from megatron_lite.config.train import TrainConfig
from megatron_lite.engine.zero import names_of_parameters
from megatron_lite.model.multipliers import (
    Multipliers,
    ParameterGroup,
    check_groups,
    is_decayed_norm,
    multipliers_of,
)
from megatron_lite.model.trainable import TrainableModel
from megatron_lite.optim.factories import OPTIMIZER_FACTORIES
from megatron_lite.optim.mup import mup_factors
from megatron_lite.parallel.mesh import Mesh
from megatron_lite.runtime.errors import UserError


def tensor_multipliers(
    model: TrainableModel, config: TrainConfig, mesh: Mesh
) -> dict[str, Multipliers]:
    """Of each tensor that this rank trains."""
    texts, names = config.optimizer.parameter_groups, list(model.pieces())
    if texts:
        everywhere = mesh.world.gather_objects({name: model.specs[name] for name in names})
        specs = {name: spec for part in everywhere for name, spec in part.items()}
        check_groups(config.optimizer, specs)
    groups = [ParameterGroup.parse(text) for text in texts]
    found = {name: multipliers_of(name, groups) for name in names}
    if not config.model.use_mup:
        return found
    return {name: _under_mup(own, model, config, name) for name, own in found.items()}


def _under_mup(
    own: Multipliers, model: TrainableModel, config: TrainConfig, name: str
) -> Multipliers:
    kind = "convolution" if model.is_embedding(name) else "matrix"
    spec = model.specs[name]
    if len(spec.shape) < 2 or spec.has_fixed_fan_in or not name.startswith("layers."):
        kind = "vector"
    lr, eps = mup_factors(config, kind, in_vocabulary=bool(model.vocabulary_role(name)))
    return own._replace(lr_mult=own.lr_mult * lr, eps_mult=eps)


def build_optimizer(
    model: TrainableModel,
    config: TrainConfig,
    multipliers: Mapping[str, Multipliers],
    device: torch.device,
) -> torch.optim.Optimizer:
    """The tensors that share a parameter must have the same multipliers."""
    settings, names = _group_settings(config), names_of_parameters(model)
    members: dict[str, dict[Multipliers, list[nn.Parameter]]] = {key: {} for key in settings}
    for parameter in model.trained_tensors().values():
        key = _group_of(model, config, names[parameter], members)
        members[key].setdefault(multipliers[names[parameter]], []).append(parameter)
    if not names:  # A pipeline stage may train nothing, which torch's optimizers refuse.
        members["vectors"][Multipliers()] = [nn.Parameter(torch.zeros(1, device=device))]
    groups = [settings[key] | {"params": p} for key in settings for p in members[key].values()]
    optimizer = OPTIMIZER_FACTORIES[config.optimizer.optimizer](groups, config.optimizer)

    # Afterwards, so that they also multiply what a factory has set.
    for group in optimizer.param_groups:
        found = {multipliers[names[p]] for p in group["params"] if p in names} or {Multipliers()}
        if len(found) > 1:
            raise UserError(
                f"The optimizer {config.optimizer.optimizer} merges groups that have different "
                "multipliers. Its factory must keep the groups that it is given."
            )
        own = found.pop()
        group["lr"] *= own.lr_mult
        if own.eps_mult != 1:
            group["eps"] *= own.eps_mult
        if "weight_decay" in group:
            group["weight_decay"] *= own.wd_mult
    return optimizer


def _group_settings(config: TrainConfig) -> dict[str, dict[str, Any]]:
    """All of a group but its "params", by a key of ours. Every pipeline stage gets the same."""
    decay, decoupled_lr = config.optimizer.weight_decay, config.schedule.decoupled_lr
    groups = {
        name: {"name": name, "lr": config.schedule.lr, "weight_decay": decay}
        for name in ("matrices", "embeddings", "vectors")
    }
    groups["vectors"]["weight_decay"] = 0.0
    if config.optimizer.apply_wd_to_qk_layernorm:
        groups["qk_norms"] = groups["vectors"] | {"weight_decay": decay}
    if decoupled_lr is not None:
        for role in ("input", "output"):
            groups[role] = groups["embeddings"] | {"lr": decoupled_lr, "is_decoupled_lr": True}
    if not config.optimizer.embedding_weight_decay:
        groups["input"] = groups.get("input", groups["embeddings"]) | {"weight_decay": 0.0}
    return groups


def _group_of(model: TrainableModel, config: TrainConfig, name: str, keys: Collection[str]) -> str:
    spec = model.specs[name]
    # A user's block may give a gain or a bias a shape such as [1, 1, width].
    is_flat = spec.initial_values and sum(side > 1 for side in spec.shape) < 2
    if len(spec.shape) < 2 or (is_flat and model.is_embedding(name)):
        return "qk_norms" if is_decayed_norm(name, config.optimizer) else "vectors"
    if (role := model.vocabulary_role(name)) and role in keys:
        return role
    return "embeddings" if model.is_embedding(name) else "matrices"
