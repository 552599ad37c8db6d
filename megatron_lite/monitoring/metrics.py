"""One call records a value everywhere: console, JSON Lines, TensorBoard and Weights & Biases."""

import functools
import logging
import math
import os
import re
import sys
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Literal, Self

from megatron_lite.config.options import build
from megatron_lite.config.train import TrainConfig
from megatron_lite.formats.metrics_file import METRICS_FILE
from megatron_lite.formats.source import Progress
from megatron_lite.monitoring.flops import flops_per_token, gpu_of_device
from megatron_lite.monitoring.reports import Evaluation, Interval, StepReport
from megatron_lite.monitoring.sinks.console import LogSink, TerminalSink
from megatron_lite.monitoring.sinks.entry import LogEntry, Sink
from megatron_lite.monitoring.sinks.jsonl import JsonLinesSink
from megatron_lite.monitoring.sinks.wandb import WandbSink
from megatron_lite.monitoring.stragglers import Stragglers
from megatron_lite.runtime.atomic import write_text
from megatron_lite.runtime.errors import UserError, describe_os_error

logger = logging.getLogger(__name__)

RUN_ID_FILE = "run_id.txt"
LOAD_SNAPSHOTS = 200
_CONSOLE = "the console"


class TrainingMetrics(AbstractContextManager["TrainingMetrics"]):
    """A context manager for rank 0. A logger that fails is reported once, and ends nothing."""

    def __init__(
        self,
        config: TrainConfig,
        start: Progress,
        total_iterations: int,
        world_size: int = 1,
        device_name: str = "",
        token_work: tuple[float, ...] = (),
        hosts: Sequence[str] = (),  # by rank
    ) -> None:
        """What earlier launches logged after `start` is dropped.

        In fine-tuning, `token_work` holds the further arguments of `flops_per_token`.
        """
        self._token_work, self._total = token_work, total_iterations
        self._config, self._world_size = config, world_size
        self._position = (start.iteration, start.consumed_samples, start.consumed_tokens)
        gpu = gpu_of_device(device_name)
        self._peak_tflops = config.logging.peak_tflops or (gpu and gpu.peak_tflops(config))
        self._stragglers = Stragglers(config, hosts)
        self._recorded: dict[str, float] = {}
        self._failed: set[str] = set()
        self._sinks: dict[str, Sink] = {}
        self._open_sinks(start.iteration, total_iterations)
        self._interval = Interval()

    @classmethod
    def in_folder(cls, folder: Path | str, *, resume_after: int = 0, **options: Any) -> Self:
        """For a loop of your own. `options` are those of `train`, such as wandb_project."""
        if not resume_after and Path(folder, METRICS_FILE).exists():
            raise UserError(
                f"{folder} holds metrics. Pass resume_after with the last step to keep, which is "
                "1 or more, or choose another folder."
            )
        config = build(TrainConfig, options | {"save": str(folder)})
        return cls(config, Progress(resume_after), config.batch.train_iters or 0)

    def __exit__(self, error_type: type | None, *details: object) -> None:
        self._failed &= {_CONSOLE}  # What a file still lacks is lost from here on: say so.
        for name, sink in self._sinks.items():
            with self._surviving(name, "Its last entries may be missing."):
                sink.close(failed=error_type is not None)

    def record(self, name: str, value: float) -> None:
        """Add a value of your own to the next logged step."""
        self._recorded[name] = float(value)

    def log(self, iteration: int, **values: float) -> None:
        """Write these values, and those recorded, as a step of a loop of your own."""
        extras = self._recorded | {name: float(value) for name, value in values.items()}
        self._recorded = {}
        samples, tokens = (int(extras.pop(f"consumed_{unit}", 0)) for unit in ("samples", "tokens"))
        self._write(LogEntry("step", iteration, samples, tokens, {}, extras))

    def step(self, report: StepReport) -> None:
        """Call after every step. It is logged if the report has the ranks' usage."""
        self._interval.add(report, report.consumed_tokens - self._position[2])
        self._position = (report.iteration, report.consumed_samples, report.consumed_tokens)
        self._recorded |= report.extras
        values: dict[str, Any] = {
            "loss": report.loss,
            "lr": report.next_lr,
            "update_lr": report.lr,
            "grad_norm": report.grad_norm,
            "batch_size": report.batch_size,
        }
        optional = {"loss_scale": report.loss_scale, "examples": report.examples}
        values |= {key: value for key, value in optional.items() if value is not None}
        if report.usage:
            values |= self._interval.summary(report.usage, self._stragglers)
            values |= self._efficiency(values["tokens_per_second_per_rank"])
            values |= {"seq_length": self._config.batch.seq_length, "world_size": self._world_size}
            values |= self._expert_values(report) | _layer_values(report)
            self._interval = Interval()
            extras, self._recorded = self._recorded, {}
            self._write(LogEntry("step", *self._position, values, extras))
        else:
            self._write(LogEntry("tick", *self._position, values))

    def evaluation(
        self, iteration: int, split: Literal["valid", "test"], result: Evaluation
    ) -> None:
        self._write(LogEntry(split, iteration, *self._position[1:], result.values(split)))
        self._interval.leave_out(result.seconds)

    def callback(self, values: dict[str, float]) -> None:
        """What callbacks log after an evaluation or a save, as a line of its own."""
        self._write(LogEntry("callback", *self._position, {}, values))

    def flush(self) -> None:
        for name, sink in self._sinks.items():
            with self._surviving(name):
                sink.flush()

    def _expert_values(self, report: StepReport) -> dict[str, Any]:
        """Every expert's load can take 60 kB, so a run logs that about `LOAD_SNAPSHOTS` times."""
        if not report.expert_loads:
            return {}
        relative = {  # to the layer's mean
            str(layer): [load * len(loads) / max(sum(loads), 1) for load in loads]
            for layer, loads in report.expert_loads.items()
        }
        busiest = {layer: round(max(loads), 3) for layer, loads in relative.items()}
        idle = {layer: loads.count(0) for layer, loads in relative.items()}
        values: dict[str, Any] = {
            "max_expert_load": max(busiest.values()),
            "idle_experts": sum(idle.values()),
            "max_expert_load_by_layer": busiest,
            "idle_experts_by_layer": idle,
        }
        period = max(1, -(-self._total // LOAD_SNAPSHOTS))
        is_due = report.iteration % period < self._config.logging.log_interval
        if is_due or report.iteration == self._total:
            values["expert_load_percent"] = {
                layer: [round(100 * load) for load in loads] for layer, loads in relative.items()
            }
        return values

    def _efficiency(self, tokens_per_second_per_rank: float) -> dict[str, float]:
        flops = flops_per_token(self._config, *self._token_work)
        if flops is None:
            return {}
        tflops = flops * tokens_per_second_per_rank / 1e12
        return {"tflops": tflops} | (
            {"mfu": tflops / self._peak_tflops} if self._peak_tflops else {}
        )

    def _write(self, entry: LogEntry) -> None:
        for name, sink in self._sinks.items():
            with self._surviving(name):
                sink.write(entry)

    @contextmanager
    def _surviving(self, name: str, outcome: str = "Training goes on.") -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # Whatever a logger raises, the run is worth more than the log.
            if name not in self._failed:
                self._failed.add(name)
                cause = describe_os_error(error) if isinstance(error, OSError) else repr(error)
                logger.warning("Logging to %s failed: %s. %s", name, cause.rstrip("."), outcome)

    def _open_sinks(self, start: int, total: int) -> None:
        config, options, sinks = self._config, self._config.logging, self._sinks
        save = Path(config.checkpoint.save) if config.checkpoint.save else None
        run_id = functools.cache(lambda: _run_id(save))
        if save:
            with self._surviving(METRICS_FILE):
                sinks[METRICS_FILE] = JsonLinesSink(save, start)
        if folder := options.tensorboard_dir or (save and save / "tensorboard"):
            with self._surviving("TensorBoard"):
                # Here, since a dry run should not wait for tensorboard's import.
                from megatron_lite.monitoring.sinks.tensorboard import TensorBoardSink

                sinks["TensorBoard"] = TensorBoardSink(config, Path(folder), run_id(), start)
        if options.wandb_project:
            with self._surviving("W&B"):
                sinks["W&B"] = WandbSink(config, run_id(), start)
        # Open MPI gives every rank a terminal, wherever its own output goes.
        on_terminal = sys.stdout.isatty() and "OMPI_COMM_WORLD_RANK" not in os.environ
        with self._surviving(_CONSOLE):
            sinks[_CONSOLE] = TerminalSink(start, total) if on_terminal else LogSink(total)


def _layer_values(report: StepReport) -> dict[str, Any]:
    values: dict[str, Any] = {f"{name}_by_layer": each for name, each in report.layer_stats.items()}
    if logits := report.layer_stats.get("max_attention_logit"):
        values["max_attention_logit"] = max(logits.values(), key=lambda x: (math.isnan(x), x))
    return values


def read_run_id(path: Path) -> str | None:
    saved = path.read_text(errors="replace").strip()
    return saved if re.fullmatch(r"[\w-]+", saved) else None


def read_run_id_in(folder: Path) -> str | None:
    path = folder / RUN_ID_FILE
    return read_run_id(path) if os.access(path, os.R_OK) else None


def _run_id(save: Path | None) -> str:
    """The name by which dashboards know a run, across its launches."""
    path = save / RUN_ID_FILE if save else None
    if path and path.exists() and (saved := read_run_id(path)):
        return saved
    run_id = uuid.uuid4().hex[:12]
    if path:
        write_text(path, run_id + "\n")
    return run_id
