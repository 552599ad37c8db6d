"""Made-up steps for the loggers, and readers of what they wrote."""

import json

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron_lite import TrainingMetrics
from megatron_lite.formats.source import Progress
from megatron_lite.monitoring.reports import Evaluation, RankUsage, StepReport
from tests.config.requests import resolved

LOSS = "lm-loss-training/lm loss"
USAGE = (
    RankUsage({"forward": 1.0, "backward": 5.0}, 1.5),
    RankUsage({"forward": 3.0, "backward": 3.0}, 2.5),
)
RESULT = Evaluation(2.0, {"web": 1.0, "[b]code": 3.0}, seconds=0)


def open_metrics(folder, flags="", start=0, device="cpu"):
    return TrainingMetrics(
        resolved(f"--save {folder} {flags}", world_size=2),
        start=Progress(start, 4 * start, 64 * start),
        total_iterations=100,
        world_size=2,
        device_name=device,
    )


def report(step, loss=None, **changes):
    values = {
        "loss": loss or float(step),
        "lr": 0.25,
        "next_lr": 0.5,
        "grad_norm": 2.0,
        "skipped": False,
        "batch_size": 4,
        "consumed_samples": 4 * step,
        "consumed_tokens": 64 * step,
        "usage": USAGE,
    }
    return StepReport(step, **values | changes)


def run(folder, steps, flags="", loss=None):
    with open_metrics(folder, flags, steps.start - 1) as metrics:
        if steps.start > 1:
            metrics.evaluation(steps.start - 1, "valid", RESULT)
        for step in steps:
            metrics.record("mine", 10 * step)
            metrics.step(report(step, loss))
            if step % 2 == 0:
                metrics.evaluation(step, "valid", RESULT)


def rows(folder):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=refuse) for line in lines]


def scalars(folder, tag):
    return [
        (point.step, point.value) for point in EventAccumulator(str(folder)).Reload().Scalars(tag)
    ]
