"""The console: Megatron's lines in a log, or short lines under a progress bar on a terminal."""

from collections.abc import Iterable

from megatron_lite.monitoring.reports import LAYER_STATS
from megatron_lite.monitoring.sinks.entry import LogEntry, Sink
from megatron_lite.runtime.table import format_table

# Megatron-DeepSpeed's fields, in its order and formats, then ours.
_LOG_FIELDS = {
    "milliseconds": "elapsed_time_per_iteration_ms={:.1f}",
    "lr": "learning_rate={:.6g}",
    "batch_size": "global_batch_size={:5d}",
    "loss_avg": "lm loss={:.6f}",
    "loss_scale": "loss_scale={:.1f}",
    "grad_norm": "grad_norm={:.3f}",
    "params_norm": "params_norm={:.3f}",
    "seq_length": "actual_seqlen={:5d}",
    "skipped_steps": "number_of_skipped_iterations={:3d}",
    "nan_steps": "number_of_nan_iterations={:3d}",
    "samples_per_second": "samples_per_second={:.3f}",
    "tokens_per_second_per_rank": "tokens_per_gpu_per_second_tgs={:.3f}",
    "tflops": "TFLOPs={:.2f}",
    "mfu": "MFU={:.1%}",
    "loss_max": "loss_max={:.6f}",
    "loss_max_step": "loss_max_step={:d}",
    "grad_norm_max": "grad_norm_max={:.3f}",
    "grad_norm_max_step": "grad_norm_max_step={:d}",
    "first_nan_step": "first_nan_step={:d}",
    "examples": "examples={:d}",
    "max_expert_load": "max_expert_load={:.2f}",
    "idle_experts": "idle_experts={:d}",
    "peak_memory_gb": "peak_memory_gb={:.2f}",
    "time_shares": "time={}",
    "slowest_rank": "slowest_rank={:d}",
    "slowest_rank_margin": "slowest_rank_margin={:.0%}",
    "time_left": "time_left={}",
}
_TERMINAL_FIELDS = {
    "loss_avg": "loss {:.4f}",
    "loss_spike": "(max {0[0]:.4f} at {0[1]:d})",
    "lr": "lr {:.2e}",
    "grad_norm": "grad norm {:.3f}",
    "grad_norm_spike": "(max {0[0]:.3f} at {0[1]:d})",
    "first_nan_step": "not finite at {:d}",
    "loss_scale": "loss scale {:g}",
    "skipped": "{:d} skipped",
    "examples": "examples {:d}",
    "max_expert_load": "busiest expert {:.2f}x",
    "tokens_per_second": "{:,.0f} tok/s",
    "mfu": "MFU {:.1%}",
    "peak_memory_gb": "{:.2f} GB",
}


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 1.5 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.0f} s"


class LogSink(Sink):
    def __init__(self, total_iterations: int) -> None:
        self._total = total_iterations

    def write(self, entry: LogEntry) -> None:
        if entry.kind in ("valid", "test"):
            for line in _evaluation_lines(entry):
                self._show(line)
        elif entry.kind == "callback":
            fields = (f" {name}={value:.6g} |" for name, value in entry.extras.items())
            self._show(f" callbacks at iteration {entry.iteration} |{''.join(fields)}")
        elif entry.kind != "tick":
            self._show(self._step_line(entry))
            if LAYER_STATS.keys() & entry.values.keys():
                self._show(_layer_table(entry))

    def _show(self, line: str) -> None:
        print(line, flush=True)

    def _step_line(self, entry: LogEntry) -> str:
        fields = [
            f"iteration={entry.iteration:8d}/{self._total:8d}",
            f"consumed_samples={entry.consumed_samples:12d}",
            f"consumed_tokens={entry.consumed_tokens:12d}",
            *self._fields(entry, _LOG_FIELDS, "{}={:.6g}"),
        ]
        return "".join(f" {field} |" for field in fields)

    def _fields(self, entry: LogEntry, formats: dict[str, str], extra_format: str) -> Iterable[str]:
        values = dict(entry.values)
        # It has a place in Megatron's line.
        values["params_norm"] = entry.extras.get("params_norm")
        for key, shown_as in (("loss", "loss_avg"), ("grad_norm", "grad_norm")):
            if values.get(f"{key}_max") not in (None, values.get(shown_as)):
                values[f"{key}_spike"] = values[f"{key}_max"], values[f"{key}_max_step"]
        if step_seconds := values.get("seconds_per_step"):
            values["milliseconds"] = 1000 * step_seconds
            values["time_left"] = duration((self._total - entry.iteration) * step_seconds)
            values["skipped"] = values["skipped_steps"] or None
            shares = {name: spent / step_seconds for name, spent in values["seconds"].items()}
            shown = [f"{name} {share:.0%}" for name, share in shares.items() if share >= 0.005]
            values["time_shares"] = ", ".join(shown) or None
        for key, form in formats.items():
            if values.get(key) is not None:
                yield form.format(values[key])
        for name, value in entry.extras.items():
            if name not in formats or values.get(name) is None:
                yield extra_format.format(name, value)


class TerminalSink(LogSink):
    def __init__(self, start_iteration: int, total_iterations: int) -> None:
        from rich import progress
        from rich.console import Console

        super().__init__(total_iterations)
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=None),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}", markup=False),
            progress.TimeRemainingColumn(),
            progress.TextColumn("left"),
            console=Console(),  # The shared one keeps what it found when it was first used.
            refresh_per_second=2,
            speed_estimate_period=600,
            transient=True,
        )
        self._task = self._bar.add_task(
            "", total=total_iterations or None, completed=start_iteration
        )
        self._bar.start()

    def write(self, entry: LogEntry) -> None:
        loss = entry.values.get("loss")
        label = None if loss is None else f"loss {loss:.4f}"
        self._bar.update(self._task, completed=entry.iteration, description=label)
        super().write(entry)

    def close(self, failed: bool) -> None:
        self._bar.stop()

    def _show(self, line: str) -> None:
        self._bar.console.print(line, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def _step_line(self, entry: LogEntry) -> str:
        step = f"step {entry.iteration:{len(str(self._total))}d}"
        return "  ".join([step, *self._fields(entry, _TERMINAL_FIELDS, "{} {:.4g}")])


def _layer_table(entry: LogEntry) -> str:
    columns = [entry.values[key] for key in LAYER_STATS]
    rows = [
        [part, *(f"{column[part]:.4g}" if part in column else "-" for column in columns)]
        for part in dict.fromkeys(part for column in columns for part in column)
    ]
    return format_table(["Layer", *LAYER_STATS.values()], rows)


def _evaluation_lines(entry: LogEntry) -> list[str]:
    split, values, lines = entry.kind, entry.values, []
    if f"{split}_loss" in values:
        fields = [
            f"{'validation' if split == 'valid' else split} loss at iteration {entry.iteration}",
            f"lm loss value={values[f'{split}_loss']:.6f}",
            f"lm loss PPL={values[f'{split}_ppl']:.6f}",
        ]
        if (bits := values.get(f"{split}_bits_per_byte")) is not None:
            fields.append(f"bits per byte={bits:.6f}")
        if len(by_corpus := values[f"{split}_loss_by_corpus"]) > 1:
            fields += [f"{corpus}={loss:.6f}" for corpus, loss in by_corpus.items()]
        lines.append(fields)
    for task, scores in values.get("tasks", {}).items():
        fields = [f"{metric}={score:.4f}" for metric, score in scores.items()]
        lines.append([f"task {task} at iteration {entry.iteration}", *fields])
    return ["".join(f" {field} |" for field in fields) for fields in lines]
