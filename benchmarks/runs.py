"""What the training benchmarks share: data, real launches, and reading their metrics."""

import io
import json
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from megatron_lite.data.indexed.file import IndexedWriter
from megatron_lite.runtime.launch import LOOPBACK, free_port

ROOT = Path(__file__).resolve().parents[1]
TRAIN = [sys.executable, "-m", "megatron_lite", "train"]
VOCAB_SIZE = 32000
LLAMA = {
    "swiglu": True,
    "normalization": "rmsnorm",
    "use_rotary_position_embeddings": True,
    "disable_bias_linear": True,
    "untie_embeddings_and_output_weights": True,
    "hidden_dropout": 0,
    "attention_dropout": 0,
}
_SIZE_OPTIONS = (
    "num_layers",
    "hidden_size",
    "ffn_hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
)
SIZES = {
    "20m": dict(zip(_SIZE_OPTIONS, (4, 512, 1408, 8, 4), strict=True)),
    "56m": dict(zip(_SIZE_OPTIONS, (8, 512, 1408, 8, 4), strict=True)),
    "1b": dict(zip(_SIZE_OPTIONS, (24, 2048, 5504, 16, 4), strict=True)),
    "llama3-8b": dict(zip(_SIZE_OPTIONS, (32, 4096, 14336, 32, 8), strict=True)),
    "tiny": dict(zip(_SIZE_OPTIONS, (2, 32, 64, 4, 2), strict=True)),
}
VOCAB_SIZES = {"20m": 8192, "56m": VOCAB_SIZE, "1b": VOCAB_SIZE, "llama3-8b": 128256, "tiny": 512}


def flags(**options: Any) -> list[str]:
    words = []
    for name, value in options.items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        else:
            words += [f"--{name}", str(value)]
    return words


def checkout(revision: str, folder: Path) -> Path:
    """A folder with the package of that git revision. `revision` may also be such a folder."""
    if (Path(revision) / "megatron_lite").is_dir():
        return Path(revision).resolve()
    archive = ["git", "-C", ROOT, "archive", "--end-of-options", revision, "megatron_lite"]
    found = subprocess.run(archive, stdout=subprocess.PIPE)
    if found.returncode:
        sys.exit(f"{revision} is neither a git revision nor a folder that holds megatron_lite.")
    with tarfile.open(fileobj=io.BytesIO(found.stdout)) as files:
        files.extractall(folder / "checkout", filter="data")
    return folder / "checkout"


def random_corpus(folder: Path, size: str) -> Path:
    """Documents of 500 tokens on average. The vocabulary's last token ends each."""
    corpus, end = folder / f"corpus-{size}", VOCAB_SIZES[size] - 1
    if not corpus.with_suffix(".idx").exists():
        random = np.random.default_rng(0)
        with IndexedWriter(corpus, np.dtype(np.uint16 if end < 2**16 else np.int32)) as writer:
            for length in random.integers(1, 1000, size=2000):
                writer.add_document(np.append(random.integers(end, size=length), end))
    return corpus


def timed_llama(folder: Path, size: str, **options: Any) -> list[str]:
    """The flags of a run on random documents, which logs every step."""
    corpus, end = random_corpus(folder, size), VOCAB_SIZES[size] - 1
    data = {"data_path": corpus, "split": "1,0,0", "tokenizer_type": "NullTokenizer"}
    loop = {"lr": 3e-4, "log_interval": 1, "eval_iters": 0}
    return flags(**LLAMA | SIZES[size] | data | loop | {"vocab_size": end} | options)


class Ranks:
    """A process for each rank, meeting on loopback. Their output is shown only if one fails."""

    def __init__(self, command: Sequence[Any], count: int, environment: Mapping[str, str]) -> None:
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115  (closed on exit)
        shared = {**os.environ, "MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(free_port())}
        shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), **environment}
        places = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
        self.processes = [
            subprocess.Popen(command, env=own, stdout=self.log, stderr=self.log) for own in places
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.send(signal.SIGKILL)
        self.wait()
        self.log.close()

    def send(self, number: int) -> None:
        for process in self.processes:
            process.send_signal(number)

    def wait(self) -> None:
        for process in self.processes:
            process.wait()

    def exit_if_failed(self) -> None:
        if any(process.poll() for process in self.processes):
            sys.exit(self.output())

    def output(self) -> str:
        return os.pread(self.log.fileno(), 2**24, 0).decode(errors="replace")


def launch(command: Sequence[Any], count: int, environment: Mapping[str, str] = {}) -> None:
    with Ranks(command, count, environment) as ranks:
        ranks.wait()
        ranks.exit_if_failed()


def train(
    arguments: Sequence[str], run: Path, ranks: int = 1, threads: int | None = None
) -> list[dict[str, Any]]:
    """The lines of the run's metrics.jsonl."""
    environment = {"OMP_NUM_THREADS": str(threads)} if threads else {}
    launch([*TRAIN, *arguments, "--save", run], ranks, environment)
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
