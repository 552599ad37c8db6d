"""The bytes of weights, gradients and optimizer state. Needs no torch, as the planner reads it."""

from megatron_lite.config.train import TrainConfig

GB = 2**30
# Bytes of state for each parameter. An optimizer that is not listed is taken to be like Adam.
_STATE_BYTES = {"sgd": 4, "lion": 4, "adamw8bit": 2}
_MUON_STATE_BYTES = 4


def optimizer_bytes(config: TrainConfig, size: float, in_layers: float) -> float:
    if config.optimizer.optimizer == "muon":
        others = _STATE_BYTES.get(config.optimizer.muon_scalar_optimizer, 8)
        return others * (size - in_layers) + _MUON_STATE_BYTES * in_layers
    return _STATE_BYTES.get(config.optimizer.optimizer, 8) * size


def least_memory_gb(
    config: TrainConfig, shards: int, width: int, size: float, trained: float
) -> float:
    """What a device must hold of a model known only by its size. `width`: bytes of a weight."""
    layout = config.parallel
    stored = {None: width, "8bit": 1, "4bit": 0.5}[config.finetuning.quantize]
    weights = stored * size + (width * trained if config.finetuning.lora_rank else 0)
    on_device = 0.0
    if not layout.offload_param:
        on_device += weights / (shards if layout.zero_stage == 3 else 1)
    if layout.zero_stage == 1:
        on_device += 4 * trained
    if not layout.offload_optimizer:
        master = 0 if width == 4 and layout.zero_stage < 3 else 4  # or the weights serve as such
        copies = master + (0 if layout.zero_stage == 1 else 4)  # and a share of the gradients
        on_device += (copies * trained + optimizer_bytes(config, trained, trained)) / shards
    return on_device / GB
