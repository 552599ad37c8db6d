"""The optimizer's parameter groups: which there are, and which of them a tensor joins."""

from collections.abc import Collection
from typing import Any

from megatron_lite.config.train import TrainConfig
from megatron_lite.model.trainable import TrainableModel


def group_settings(config: TrainConfig) -> dict[str, dict[str, Any]]:
    """All of a group but its "params", by a key of ours. Every pipeline stage gets the same."""
    decay, decoupled_lr = config.optimizer.weight_decay, config.schedule.decoupled_lr
    groups = {
        name: {"name": name, "lr": config.schedule.lr, "weight_decay": decay}
        for name in ("matrices", "embeddings", "vectors")
    }
    groups["vectors"]["weight_decay"] = 0.0
    if decoupled_lr is not None:
        for role in ("input", "output"):
            groups[role] = groups["embeddings"] | {"lr": decoupled_lr, "is_decoupled_lr": True}
    if not config.optimizer.embedding_weight_decay:
        groups["input"] = groups.get("input", groups["embeddings"]) | {"weight_decay": 0.0}
    return groups


def group_of(model: TrainableModel, name: str, keys: Collection[str]) -> str:
    if len(model.specs[name].shape) < 2:
        return "vectors"
    if (role := model.vocabulary_role(name)) and role in keys:
        return role
    return "embeddings" if model.is_embedding(name) else "matrices"
