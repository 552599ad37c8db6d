"""What options need besides other options: a package, a registration or a kind of model."""

from collections.abc import Iterator

from megatron_lite.config.train import TrainConfig
from megatron_lite.formats.hf.publish import check_publishable
from megatron_lite.optim.factories import OPTIMIZER_FACTORIES
from megatron_lite.runtime.errors import Problems, require, suggest
from megatron_lite.training.determinism import environment_faults
from megatron_lite.training.plan.start import Start


def check_requirements(config: TrainConfig, start: Start | None, problems: Problems) -> None:
    name = config.optimizer.optimizer
    if name not in OPTIMIZER_FACTORIES:
        problems.add(
            f"Unknown --optimizer {name}.{suggest(name, OPTIMIZER_FACTORIES)} The choices are "
            f"{', '.join(OPTIMIZER_FACTORIES)}, and what you add to OPTIMIZER_FACTORIES."
        )
    with problems.collect():
        if name == "adamw8bit":
            require("bitsandbytes", extra="finetune", needed_for="--optimizer adamw8bit")
    for fault in environment_faults() if config.parallel.deterministic_mode else ():
        problems.add(fault)
    with problems.collect():
        check_publishable(config.export)
    with problems.collect():
        if config.logging.wandb_project:
            require("wandb", extra="wandb", needed_for="--wandb-project")
    for fault in _optimizer_faults(config, start):
        problems.add(fault)


def _optimizer_faults(config: TrainConfig, start: Start | None) -> Iterator[str]:
    flags, model = config.optimizer, config.model
    is_ours = start is None or start.backend.has_our_tensor_names
    has_qk_norms = is_ours and (model.qk_layernorm or model.qk_layernorm_all_heads)
    if flags.apply_wd_to_qk_layernorm and start and not has_qk_norms:
        yield (
            "--apply-wd-to-qk-layernorm needs our decoder with --qk-layernorm, and no LoRA. "
            "Drop the flag."
        )
    if flags.optimizer != "muon":
        return
    if flags.muon_coefficient_type == "cubic5" and flags.muon_ns_steps != 5:
        yield "--muon-coefficient-type cubic5 is made for 5 iterations. Pass --muon-ns-steps 5."
    is_fused = not (flags.muon_split_qkv and flags.muon_split_gate_up)
    if is_fused and not is_ours:
        yield (
            "Muon cannot join the matrices of a transformers model or of LoRA adapters. Pass "
            "--muon-split-qkv --muon-split-gate-up."
        )
