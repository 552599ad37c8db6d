"""`megatron-lite average`."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from megatron_lite.config.options import REQUIRED, option
from megatron_lite.config.parsing.flags import parse_config
from megatron_lite.formats.checkpoint.average import Average
from megatron_lite.formats.checkpoint.store import (
    Checkpoint,
    find_checkpoint,
    pinned,
    write_checkpoint,
)
from megatron_lite.formats.exporting import verify_checksums
from megatron_lite.formats.output_folder import check_folder, writing_folder
from megatron_lite.runtime.errors import Problems, UserError, counted


@dataclass(frozen=True)
class AverageConfig:
    """Write the mean of checkpoints' weights as a checkpoint without optimizer state."""

    checkpoints: tuple[str, ...] = option(
        REQUIRED, "Checkpoints of one model. A run folder stands for its newest.", positional=True
    )
    output: str = option(REQUIRED, "Folder to write.")
    weights: tuple[float, ...] = option(
        (),
        "One for each checkpoint, in their order. They are divided by their sum. Default: equal.",
    )
    overwrite: bool = option(False, "Replace an earlier average or conversion in --output.")


def run(argv: Sequence[str]) -> None:
    config = parse_config(AverageConfig, argv, "average")
    output = Path(config.output).expanduser()
    found = _checked_inputs(config, output)
    with ExitStack() as stack:
        inputs = [stack.enter_context(pinned(checkpoint)) for checkpoint in found]
        average = Average(inputs, config.weights or [1] * len(inputs))
        for checkpoint in inputs:
            if not checkpoint.manifest.has_index:  # Others are checked tensor by tensor.
                verify_checksums(checkpoint)
        with writing_folder(output, "native", config.overwrite) as folder:
            path = write_checkpoint(average, folder, average.tokenizer())
    for checkpoint, entry in zip(found, average.progress.averaged, strict=True):
        print(f"{entry['share']:7.2%}  {checkpoint.path}")
    print(f"Wrote {output / path.name}, without optimizer state.")


def _checked_inputs(config: AverageConfig, output: Path) -> list[Checkpoint]:
    problems, count = Problems(), len(config.checkpoints)
    if count < 2:
        problems.add("An average needs at least two checkpoints, such as run/iter_*.")
    if config.weights and len(config.weights) != count:
        problems.add(
            f"--weights needs one number for each checkpoint, and has {len(config.weights)} for "
            f"{counted(count, 'checkpoint')}."
        )
    if (least := min(config.weights, default=1)) <= 0:
        problems.add(f"--weights must be above 0, not {least:g}. Leave that checkpoint out.")
    found: dict[Path, Checkpoint] = {}
    for name in config.checkpoints:
        with problems.collect():
            checkpoint = _open(Path(name).expanduser())
            if found.setdefault(checkpoint.path.resolve(), checkpoint) is not checkpoint:
                problems.add(f"{checkpoint.path} is named twice. Give it more with --weights.")
    with problems.collect():
        check_folder(output, config.checkpoints, overwrite=config.overwrite)
    problems.raise_if_any()
    return list(found.values())


def _open(path: Path) -> Checkpoint:
    if checkpoint := find_checkpoint(path):
        return checkpoint
    raise UserError(
        f"{path} {'is no checkpoint of ours' if path.exists() else 'does not exist'}. Convert a "
        "model of Hugging Face's or Megatron's with --to native first."
    )
