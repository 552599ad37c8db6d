"""TensorBoard events under Megatron's tag names, against steps, samples and tokens.

TensorBoard frames the records, and an AppendFile stores them: TensorBoard's own file writer loses
events to a full disk, and cannot take back the steps after a checkpoint.
"""

import io
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c
from tensorboard.summary.writer.record_writer import RecordWriter

from megatron_lite.config.train import TrainConfig
from megatron_lite.monitoring.sinks.append import AppendFile
from megatron_lite.monitoring.sinks.entry import DIAGNOSTIC_NAMES, LogEntry, Sink, printable_options
from megatron_lite.runtime.errors import printable

TAGS = {
    "loss": "lm-loss-training/lm loss",
    "loss_by_corpus": "lm-loss-training-by-corpus",
    "lr": "learning-rate/learning-rate",
    "batch_size": "batch-size/batch-size",
    "loss_scale": "loss-scale/loss-scale",
    "grad_norm": "grad-norm/grad-norm",
    "params_norm": "params-norm/params-norm",
    "exp_avg_norm": "optimizer/momentum_l2",
    "exp_avg_sq_norm": "optimizer/variance_l2",
    "world_size": "world-size/world-size",
    "seq_length": "seqlen/actual_seq_length",
    "seconds_per_step": "iteration-time/iteration-time",
    "tokens_per_second": "throughput/tokens_per_sec",
    "samples_per_second": "throughput/samples_per_sec",
    "tflops": "throughput/tflops-lm",
    "mfu": "throughput/mfu",
    "peak_memory_gb": "memory/peak_gb",
    "skipped_steps": "training/skipped_steps",
    "examples": "training/examples",
    "max_expert_load": "experts/max_load",
    "idle_experts": "experts/idle",
    "max_expert_load_by_layer": "experts-max-load-by-layer",
    "idle_experts_by_layer": "experts-idle-by-layer",
    **DIAGNOSTIC_NAMES,
    "seconds": "timers",
    "slowest_rank": "timers/slowest_rank",
    "slowest_rank_margin": "timers/slowest_rank_margin",
    "valid_loss": "lm-loss-validation/lm loss validation",
    "valid_ppl": "lm-loss-validation/lm loss validation ppl",
    "valid_loss_by_corpus": "lm-loss-validation-by-corpus",
    "valid_bits_per_byte": "lm-loss-validation/bits per byte validation",
    "tasks": "tasks",
    "test_bits_per_byte": "lm-loss-validation/bits per byte test",
    "test_loss": "lm-loss-validation/lm loss test",
    "test_ppl": "lm-loss-validation/lm loss test ppl",
    "test_loss_by_corpus": "lm-loss-test-by-corpus",
}
_FILE_NAME = "events.out.tfevents.{}.megatron_lite.{}"  # the time, and the run's id
_ITERATION_TAG = "steps-vs-samples/y=samples,x=steps"


class TensorBoardSink(Sink):
    def __init__(self, config: TrainConfig, folder: Path, run_id: str, start: int) -> None:
        self._interval = config.logging.tensorboard_log_interval
        self._written: set[tuple[int, str]] = set()
        for path in event_files(folder, run_id):
            self._written |= take_back(path, start)
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        self._file = AppendFile(folder / _FILE_NAME.format(f"{seconds}.{nanoseconds:09}", run_id))
        version = Event(wall_time=time.time(), file_version="brain.Event:2")
        with suppress(OSError):  # The first entry writes it, or reports why it cannot.
            self._file.append(_framed(version, _arguments(config, start)))

    def write(self, entry: LogEntry) -> None:
        if entry.kind == "tick" and entry.iteration % self._interval:
            return
        scalars = entry.named(TAGS)
        step, samples, tokens = entry.iteration, entry.consumed_samples, entry.consumed_tokens
        scalars = {tag: value for tag, value in scalars.items() if (step, tag) not in self._written}
        by_step = dict(scalars)
        by_samples = {f"{tag} vs samples": value for tag, value in scalars.items()}
        by_tokens = {f"{tag} vs tokens": value for tag, value in scalars.items()}
        if entry.kind == "step":
            by_step |= {_ITERATION_TAG: samples, "steps-vs-tokens/y=tokens,x=steps": tokens}
            by_samples["steps-vs-samples/y=steps,x=samples"] = step
            by_tokens["steps-vs-tokens/y=steps,x=tokens"] = step
        if scalars:
            axes = [(by_step, step), (by_samples, samples), (by_tokens, tokens)]
            self._file.append(_framed(*(_scalars(*axis) for axis in axes)))

    def flush(self) -> None:
        self._file.sync()

    def close(self, failed: bool) -> None:
        self._file.close()


def event_files(folder: Path, run_id: str) -> list[Path]:
    """The id keeps a resume from touching the files of other runs in the same folder."""
    return list(folder.glob(_FILE_NAME.format("*", run_id)))


def take_back(path: Path, iteration: int) -> set[tuple[int, str]]:
    """Cut the file after that step, and return the (step, tag) pairs that it has of that step."""
    keep_bytes, written = 0, set()
    with path.open("r+b") as file:
        # After two records of preamble, each entry has three.
        for index, record in enumerate(_records(file), -2):
            if index >= 0 and index % 3 == 0:
                event = Event.FromString(record)
                if event.step > iteration or iteration == 0:
                    break
                if event.step == iteration:
                    written |= {(event.step, value.tag) for value in event.summary.value}
            elif index >= 0 and index % 3 == 2:
                keep_bytes = file.tell()
        file.truncate(keep_bytes)
    if not keep_bytes:
        path.unlink()
    return written


def _scalars(values: dict[str, float], step: int) -> Event:
    event = Event(wall_time=time.time(), step=step)
    for tag, value in values.items():
        event.summary.value.add(tag=printable(tag), simple_value=value)
    return event


def _arguments(config: TrainConfig, step: int) -> Event:
    event = Event(wall_time=time.time(), step=step)
    value = event.summary.value.add(tag="arguments")
    value.metadata.plugin_data.plugin_name = "text"
    value.tensor.dtype = "DT_STRING"
    # Indented, so that TensorBoard's Markdown shows it as it is.
    lines = (f"    {name}: {option}\n" for name, option in printable_options(config).items())
    value.tensor.string_val.append("".join(lines).encode())
    return event


def _framed(*events: Event) -> bytes:
    records = io.BytesIO()
    for event in events:
        RecordWriter(records).write(event.SerializeToString())
    return records.getvalue()


def _records(file: IO[bytes]) -> Iterator[bytes]:
    """Each complete record, up to one that a kill tore or a crash left as zeros.

    TensorBoard's reader also checks each body in pure Python, which would delay a long run's
    resume by minutes, and does not tell where a record ends.
    """
    while len(header := file.read(12)) == 12:
        length, checksum = struct.unpack("<QI", header)
        if checksum != masked_crc32c(header[:8]) or len(body := file.read(length + 4)) < length + 4:
            return
        yield body[:length]
