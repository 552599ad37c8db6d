"""TensorBoard events under Megatron's tag names, against steps, samples and tokens.

The records are framed here: TensorBoard's own writer takes a quarter of a second to import, cannot
take back the steps after a checkpoint, and reports a failed write only from its thread.
"""

import functools
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from tensorboard.compat.proto.event_pb2 import Event

from megatron_lite.monitoring.sinks.append import AppendFile
from megatron_lite.monitoring.sinks.entry import LogEntry, Sink
from megatron_lite.runtime.errors import printable

TAGS = {
    "loss": "lm-loss-training/lm loss",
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
    "seconds": "timers",
    "slowest_rank": "timers/slowest_rank",
    "valid_loss": "lm-loss-validation/lm loss validation",
    "valid_ppl": "lm-loss-validation/lm loss validation ppl",
    "valid_loss_by_corpus": "lm-loss-validation-by-corpus",
    "test_loss": "lm-loss-validation/lm loss test",
    "test_ppl": "lm-loss-validation/lm loss test ppl",
    "test_loss_by_corpus": "lm-loss-test-by-corpus",
}
_ITERATION_TAG = "steps-vs-samples/y=samples,x=steps"


class TensorBoardSink(Sink):
    def __init__(
        self, folder: Path, run_id: str, start_iteration: int, interval: int, settings: str
    ) -> None:
        self._interval = interval
        # The id keeps a resume from touching the files of other runs in the same folder.
        suffix = f".megatron_lite.{run_id}"
        self._written: set[tuple[int, str]] = set()
        for path in folder.glob(f"events.out.tfevents.*{suffix}"):
            self._take_back(path, start_iteration)
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        self._file = AppendFile(folder / f"events.out.tfevents.{seconds}.{nanoseconds:09}{suffix}")
        version = Event(wall_time=time.time(), file_version="brain.Event:2")
        preamble = _frame(version) + _frame(_text("arguments", settings, start_iteration))
        with suppress(OSError):  # The first entry writes it, or reports why it cannot.
            self._file.append(preamble)

    def write(self, entry: LogEntry) -> None:
        if entry.kind == "tick" and entry.iteration % self._interval:
            return
        scalars = {}
        for key, value in entry.numbers().items():
            head, slash, rest = key.partition("/")
            if head in TAGS:
                scalars[TAGS[head] + slash + rest] = value
        scalars |= {TAGS.get(name, name): value for name, value in entry.extras.items()}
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
            events = (_scalars(*pair) for pair in [(by_step, step), (by_samples, samples)])
            self._file.append(b"".join(map(_frame, [*events, _scalars(by_tokens, tokens)])))

    def flush(self) -> None:
        self._file.sync()

    def close(self, failed: bool) -> None:
        self._file.close()

    def _take_back(self, path: Path, start_iteration: int) -> None:
        """Cut the file after that step. After two records of preamble, each entry has three."""
        keep_bytes = 0
        with path.open("r+b") as file:
            for index, record in enumerate(_records(file), -2):
                if index >= 0 and index % 3 == 0:
                    event = Event.FromString(record)
                    if event.step > start_iteration or start_iteration == 0:
                        break
                    if event.step == start_iteration:
                        self._written |= {(event.step, value.tag) for value in event.summary.value}
                elif index >= 0 and index % 3 == 2:
                    keep_bytes = file.tell()
            file.truncate(keep_bytes)
        if not keep_bytes:
            path.unlink()


def _scalars(values: dict[str, float], step: int) -> Event:
    event = Event(wall_time=time.time(), step=step)
    for tag, value in values.items():
        event.summary.value.add(tag=printable(tag), simple_value=value)
    return event


def _text(tag: str, text: str, step: int) -> Event:
    event = Event(wall_time=time.time(), step=step)
    value = event.summary.value.add(tag=tag)
    value.metadata.plugin_data.plugin_name = "text"
    value.tensor.dtype = "DT_STRING"
    # Indented, so that TensorBoard's Markdown shows it as it is.
    value.tensor.string_val.append("".join(f"    {line}\n" for line in text.splitlines()).encode())
    return event


def _records(file: IO[bytes]) -> Iterator[bytes]:
    """Each whole record, up to one that a kill tore or a crash left as zeros."""
    while len(header := file.read(12)) == 12 and _checksum(header[:8]) == header[8:]:
        (length,) = struct.unpack("<Q", header[:8])
        body = file.read(length + 4)
        if len(body) < length + 4:
            return
        yield body[:length]


def _frame(event: Event) -> bytes:
    body = event.SerializeToString()
    length = struct.pack("<Q", len(body))
    return length + _checksum(length) + body + _checksum(body)


def _checksum(content: bytes) -> bytes:
    """TFRecord's masked CRC-32C."""
    table, crc = _crc_table(), 0xFFFFFFFF
    for byte in content:
        crc = table[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


@functools.cache
def _crc_table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [(crc >> 1) ^ (0x82F63B78 if crc & 1 else 0) for crc in table]
    return table
