"""The small files that tell other programs and later launches how a run's folder stands."""

from pathlib import Path

import yaml

from megatron_lite.formats.megatron.source import find_megatron
from megatron_lite.runtime.atomic import write_text

# Tells a launch script not to requeue. Unlike the last checkpoint, it follows the closing
# evaluation and the export.
FINISHED_FILE = "finished"
LOCK_FILE = ".lock"
LR_STATE_FILE = "lr_state_dict.yaml"


def write_lr_state(folder: Path, iteration: int, lr: float | None) -> None:
    """As in Megatron-DeepSpeed, `lr` is the --lr flag. Nothing reads it back."""
    if not find_megatron(folder):  # There the file is Megatron's.
        write_text(folder / LR_STATE_FILE, yaml.safe_dump({"iteration": iteration, "lr": lr}))
