"""How soon a huge blend gives its first batch, and how fast it gives the rest.

    python benchmarks/blend.py LIST

Makes a sparse indexed file for each line of LIST, sized by its weight, and reads them in a fresh
process that may open 1,024 files. Holes cost no disk reads, so this times the loader, not a disk.
The peers: one shuffled index of sample numbers, the least that an index-based loader must build;
and a bare loop that cuts random windows from memory-mapped files.
"""

import argparse
import json
import os
import resource
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

VOCAB_SIZE = 32000
DOCUMENT_TOKENS = 1 << 20  # long, since the index files are not sparse
OPEN_FILES = 1024


def write_sparse_file(prefix: Path, tokens: int, seed: int) -> None:
    documents = max(1, tokens // DOCUMENT_TOKENS)
    lengths = np.full(documents, tokens // documents, "<i4")
    with open(f"{prefix}.idx", "wb") as index:
        index.write(struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, documents, documents + 1))
        index.write(lengths.tobytes())
        index.write((np.arange(documents, dtype="<i8") * 2 * int(lengths[0])).tobytes())
        index.write(np.arange(documents + 1, dtype="<i8").tobytes())
    with open(f"{prefix}.bin", "wb") as data:
        data.write(np.random.default_rng(seed).integers(0, VOCAB_SIZE, 64, np.uint16).tobytes())
        data.truncate(2 * documents * int(lengths[0]))


def generate(args: argparse.Namespace, folder: Path) -> int:
    from megatron_lite.data.blend.list_file import quote, read_list

    entries = read_list(args.list)
    total = sum(entry.weight or 0 for entry in entries)
    lines = []
    for number, entry in enumerate(entries):
        if entry.weight:
            prefix = folder / f"shard-{number:05}"
            tokens = max(int(entry.weight / total * args.data_tokens), 100 * args.seq_length)
            write_sparse_file(prefix, tokens, number)
            lines.append(f"{float(entry.weight)} {prefix.name} {quote(entry.corpus or 'text')}\n")
    (folder / "list.txt").write_text("".join(lines))
    return len(lines)


def peak_mb() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6


def measure_ours(args: argparse.Namespace) -> dict[str, float]:
    from megatron_lite.config.options import build
    from megatron_lite.config.train import TrainConfig
    from megatron_lite.data.loader import prefetch
    from megatron_lite.datasets import open_datasets

    size, total = args.global_batch_size, int(args.run_tokens) // args.seq_length
    values = {
        "data_file_list": str(args.folder / "list.txt"),
        "seq_length": args.seq_length,
        "global_batch_size": size,
        "vocab_size": VOCAB_SIZE,
    }
    stream = open_datasets(build(TrainConfig, values), None, tokens_needed=None).train
    start = 0 if args.measure == "first" else total - size * (args.steps + 1)
    if start:
        stream = stream.resume(json.loads(json.dumps(stream.state(start))), start)
    stream.summary(range(start, total))
    stream.batch(range(start, start + size))
    result = {"ready": time.time() - args.launched, "ready_mb": peak_mb()}

    ranges = [
        range(start + step * size, start + (step + 1) * size) for step in range(args.steps + 1)
    ]
    began = time.perf_counter()
    with prefetch(stream, ranges[1:]) as batches:
        tokens = sum(batch.tokens.size for batch in batches)
    return result | {"rate": tokens / (time.perf_counter() - began), "mb": peak_mb()}


def measure_peers(args: argparse.Namespace) -> dict[str, float]:
    random = np.random.default_rng(0)
    files = [np.memmap(path, "<u2", "r") for path in sorted(args.folder.glob("*.bin"))[:256]]
    began = time.perf_counter()
    for number in random.integers(len(files), size=args.global_batch_size):
        offset = random.integers(len(files[number]) - args.seq_length)
        files[number][offset : offset + args.seq_length + 1].astype(np.int64)
    rate = args.global_batch_size * args.seq_length / (time.perf_counter() - began)

    began = time.perf_counter()
    index = np.arange(int(args.run_tokens * args.index_share) // args.seq_length, dtype=np.uint32)
    random.shuffle(index)
    seconds = (time.perf_counter() - began) / args.index_share
    return {"rate": rate, "ready": seconds, "ready_mb": index.nbytes / args.index_share / 1e6}


def in_fresh_process(what: str, folder: Path) -> dict[str, float]:
    command = [sys.executable, *sys.argv, "--measure", what, "--folder", str(folder)]
    command += ["--launched", str(time.time())]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("list", type=Path, help="a data list; its files need not exist")
    parser.add_argument("--run-tokens", type=float, default=4e12)
    parser.add_argument("--data-tokens", type=float, default=1.7e12, help="in all files together")
    parser.add_argument("--seq-length", type=int, default=4096)
    parser.add_argument("--global-batch-size", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=10, help="batches to time")
    parser.add_argument("--index-share", type=float, default=0.05, help="of the index to build")
    parser.add_argument("--folder", type=Path, help="for scratch files; needs sparse files")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    parser.add_argument("--launched", type=float, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, most))
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        print(json.dumps(measure_peers(args) if args.measure == "peers" else measure_ours(args)))
        return

    with tempfile.TemporaryDirectory(dir=args.folder) as name:
        count = generate(args, Path(name))
        first, late, peer = (in_fresh_process(x, Path(name)) for x in ("first", "late", "peers"))
    print(f"{count:,} files, a run of {args.run_tokens:.3g} tokens, sequence {args.seq_length}")
    for label, ours in (("first step", first), ("resumed near the end", late)):
        print(
            f"{label}: ready {ours['ready']:.2f} s after launch in {ours['ready_mb']:.0f} MB; then "
            f"{ours['rate'] / 1e6:.1f}M tokens/s in {ours['mb']:.0f} MB"
        )
    print(
        f"shuffled index (scaled up from {args.index_share:.1%} of it): {peer['ready']:.1f} s and "
        f"{peer['ready_mb']:.0f} MB, which is {peer['ready'] / first['ready']:.1f}x our time and "
        f"{peer['ready_mb'] / first['ready_mb']:.1f}x our memory"
    )
    print(
        f"bare memory-mapped windows: {peer['rate'] / 1e6:.1f}M tokens/s; "
        f"we give {first['rate'] / peer['rate']:.2f}x that"
    )


if __name__ == "__main__":
    main()
