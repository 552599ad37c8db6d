"""`megatron-lite plot`: the metrics of runs in one picture or page."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from megatron_lite.config.options import REQUIRED, option
from megatron_lite.config.parsing.flags import parse_config
from megatron_lite.runtime.atomic import atomic_file
from megatron_lite.runtime.errors import UserError, counted, require
from megatron_lite.runtime.output_guard import check_output

logger = logging.getLogger(__name__)

_SUFFIXES = (".png", ".svg", ".pdf", ".html")


@dataclass(frozen=True)
class PlotConfig:
    """Draw loss, validation by corpus, learning rate, gradient norm, throughput and memory."""

    runs: tuple[str, ...] = option(REQUIRED, "Run folders or metrics.jsonl files.", positional=True)
    output: str = option("plot.png", "A .png, .svg or .pdf picture, or an .html page.")
    x_axis: Literal["steps", "samples", "tokens", "time"] = option("steps", "What runs along.")
    labels: tuple[str, ...] = option((), "A name for each run. Default: its folder's.")
    smooth: int | None = option(
        None, "Logged steps in the moving average; 1 is none. Default: 2% of the run.", minimum=1
    )
    expert_layers: tuple[int, ...] = option(
        (), "Layers, from 0, whose experts' loads to show. Default: six, evenly spread.", minimum=0
    )


def run(argv: Sequence[str]) -> None:
    config = parse_config(PlotConfig, argv, "plot")
    output = Path(config.output)
    if output.suffix.lower() not in _SUFFIXES:
        raise UserError(f"--output {output} must end in one of {', '.join(_SUFFIXES)}.")
    if config.labels and len(config.labels) != len(config.runs):
        raise UserError(
            f"--labels needs one name for each run, and has {len(config.labels)} for "
            f"{counted(len(config.runs), 'run')}."
        )
    require("matplotlib", extra="plot", needed_for="plot")

    from megatron_lite.monitoring.plot import is_our_plot, option_lines, render
    from megatron_lite.monitoring.plot_data import metrics_files, read_runs

    check_output(
        output,
        flag="--output",
        inputs=metrics_files(config.runs),
        kind="a plot that this command made",
        is_ours=is_our_plot,
        overwrite=True,
    )
    runs = read_runs(config.runs, config.labels)
    if unknown := set(config.expert_layers).difference(*(run.expert_loads for run in runs)):
        raise UserError(f"--expert-layers {min(unknown)}: no run has logged experts in that layer.")
    content = render(runs, output, config.x_axis, config.smooth, config.expert_layers)
    with atomic_file(output) as file:
        file.write(content)
    if lines := option_lines(runs):  # Through the log, since scripts read the path from stdout.
        logger.info("The runs differ in these options:\n  %s", "\n  ".join(lines))
    print(output)
