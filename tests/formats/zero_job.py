"""Real DeepSpeed loads an export of ours, trains, and saves as Megatron-DeepSpeed does.

Run on each rank with a folder that holds `start`, written by `convert --to megatron`.
"""

import sys
from pathlib import Path

import deepspeed
import torch

from tests.formats import megatron_files as files

CASES = {
    "stage 1": {"zero_optimization": {"stage": 1}},
    "stage 2, bf16": {"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}},
    "stage 2, round robin": {"zero_optimization": {"stage": 2, "round_robin_gradients": True}},
    "BF16_Optimizer": {
        "zero_optimization": {"stage": 1},
        "bf16": {"enabled": True},
        "data_types": {"grad_accum_dtype": "fp32"},
    },
    "stage 3": {"zero_optimization": {"stage": 3, "sub_group_size": 5000}},
}


class Parameters(torch.nn.Module):
    """Has Megatron's parameter names, and a gradient for each."""

    def __init__(self, tensors):
        super().__init__()
        for name, tensor in tensors.items():
            *path, last = name.split(".")
            module = self
            for step in path:
                if not hasattr(module, step):
                    module.add_module(step, Parameters({}))
                module = getattr(module, step)
            module.register_parameter(last, torch.nn.Parameter(tensor.clone()))

    def forward(self):
        own = sum(parameter.float().sin().sum() for parameter in self.parameters(recurse=False))
        return own + sum(child() for child in self.children())

    def load_state_dict(self, saved, strict=True):
        return super().load_state_dict(files.flatten(saved), strict)


def main(folder):
    deepspeed.init_distributed()
    start = files.load(folder / "start/global_step0/mp_rank_00_model_states.pt")
    start["args"].optimizer = "adamw"
    tensors = files.flatten(start["module"])
    for case, settings in CASES.items():
        loads = case == "stage 1"
        model = Parameters({name: t * (not loads) for name, t in tensors.items()})
        groups = [{"params": [p for p in model.parameters() if p.ndim == n]} for n in (2, 1)]
        config = {"train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True}
        config["gradient_clipping"] = 0
        engine, *_ = deepspeed.initialize(
            model=model, optimizer=torch.optim.AdamW(groups, lr=0.01), config=config | settings
        )
        if loads:
            engine.load_checkpoint(folder / "start", load_module_only=True)
            assert all(p.equal(tensors[name]) for name, p in model.named_parameters())
        for _ in range(3):
            engine.backward(engine())
            engine.step()
        kept = ("args", "checkpoint_version", "universal_checkpoint_info")
        engine.save_checkpoint(folder / case, client_state={key: start[key] for key in kept})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
