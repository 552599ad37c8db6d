"""Preprocessing against the tokenizer's library in a process pool, as in Megatron's tool.

    python benchmarks/preprocess.py --tokenizer-model tokenizer.model  # or a tokenizer.json

The text is generated and never repeats. Its words follow Zipf's law over two million types: real
English words at the head, and at the tail new ones spelled like them, so that fresh words keep
missing our word cache as in a real corpus. Times are whole commands, start-up included. Then we
alone read --scale times as much, to show how time and memory grow.

With --shuffle-deduplicate, the comparison is instead between `--shuffle --deduplicate` and plain
preprocessing, at both sizes. One document in twenty is then a repeat of another in its file.
"""

import argparse
import filecmp
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from array import array
from collections import Counter
from pathlib import Path

WORD_TYPES = 2_000_000
ENDINGS = {" ": 0.85, ", ": 0.07, ". ": 0.055, ".\n\n": 0.015, "; ": 0.005, " \u2014 ": 0.005}


def generate(paths: list[Path], megabytes: float, has_repeats: bool = False) -> None:
    from pydoc_data.topics import topics

    import numpy as np

    chance = np.random.default_rng(0)
    counted = Counter(re.findall(r"[A-Za-z]+", " ".join(topics.values())))
    real = [word for word, _ in counted.most_common()]
    pairs = chance.integers(0, len(real), (WORD_TYPES - len(real), 2)).tolist()
    invented = [real[head][:5] + real[tail][-4:].lower() for head, tail in pairs]
    invented[::20] = map(str, chance.integers(0, 10**6, len(invented[::20])))
    invented[7::50] = [word.replace("e", "\u00e9") for word in invented[7::50]]
    words, endings = np.array(real + invented, object), np.array(list(ENDINGS), object)
    cumulative = np.cumsum((np.arange(WORD_TYPES) + 2.7) ** -1.15)
    for path in paths:
        with path.open("wb") as file:
            while file.tell() < megabytes * 1e6:
                sizes = chance.lognormal(5.5, 1.0, 100).astype(int) + 5  # words a document
                ranks = np.searchsorted(cumulative, chance.random(sizes.sum()) * cumulative[-1])
                after = chance.choice(endings, sizes.sum(), p=list(ENDINGS.values()))
                documents = np.split(words[ranks] + after, np.cumsum(sizes)[:-1])
                if has_repeats:
                    documents[-5:] = documents[:5]
                for document in documents:
                    row = json.dumps({"text": "".join(document)}, ensure_ascii=False)
                    file.write(row.encode() + b"\n")


def start_worker(model: str) -> None:
    global encode, typecode
    if model.endswith(".json"):
        import tokenizers

        backend = tokenizers.Tokenizer.from_file(model)
        size = backend.get_vocab_size()

        def encode(text: str) -> list[int]:
            return backend.encode(text, add_special_tokens=False).ids
    else:
        import sentencepiece

        processor = sentencepiece.SentencePieceProcessor(model)
        size, encode = processor.vocab_size(), processor.encode
    typecode = "H" if size < 65500 else "i"


def encode_line(line: bytes) -> bytes:
    return array(typecode, encode(json.loads(line)["text"])).tobytes()


def run_pool(model: str, workers: int, source: Path, output: Path) -> None:
    with (
        multiprocessing.Pool(workers, start_worker, (model,)) as pool,
        source.open("rb") as lines,
        output.open("wb") as file,
    ):
        file.writelines(pool.imap(encode_line, lines, 32))


def in_child(target, *arguments) -> float:
    """Seconds taken. This process stays small, since a child's peak memory starts from its own."""
    started = time.perf_counter()
    child = multiprocessing.Process(target=target, args=arguments)
    child.start()
    child.join()
    if child.exitcode:
        sys.exit(f"{target.__name__} failed")
    return time.perf_counter() - started


def run_ours(
    args: argparse.Namespace, sources: list[Path], prefix: Path, *flags: str
) -> tuple[float, float]:
    """Seconds and peak megabytes."""
    command = [sys.executable, "-m", "megatron_lite", "preprocess", "--input", *map(str, sources)]
    command += ["--output-prefix", str(prefix), "--no-add-bos", "--overwrite"]
    command += ["--tokenizer-model", args.tokenizer_model, *flags]
    started = time.perf_counter()
    child = subprocess.Popen([*command, "--workers", str(args.workers)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit("preprocess failed")
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6


def document_count(prefix: Path) -> int:
    with open(f"{prefix}_text_document.idx", "rb") as index:
        return int.from_bytes(index.read(26)[18:], "little")


def compare_with_plain(args: argparse.Namespace, shards: list[Path], prefix: Path) -> None:
    """Each side runs once at each size, since the larger size takes most of the time."""
    results = []
    for some in [shards[:1], shards][: len(shards)]:
        plain, plain_peak = run_ours(args, some, prefix)
        count = document_count(prefix)
        seconds, peak = run_ours(args, some, prefix, "--shuffle", "--deduplicate")
        if (dropped := count - document_count(prefix)) < count // 20:
            sys.exit("repeats were kept")
        results.append((seconds, peak))
        size = sum(shard.stat().st_size for shard in some) / 1e6
        print(f"{size:.0f} MB, {args.workers} workers, {dropped:,} of {count:,} documents dropped")
        print(f"plain                    {plain:6.1f} s  {plain_peak:.0f} MB peak")
        print(f"--shuffle --deduplicate  {seconds:6.1f} s  {peak:.0f} MB peak")
        print(f"ratio                    {seconds / plain:6.2f}x", flush=True)
    if args.scale > 1:
        time_ratio, memory_ratio = (large / small for small, large in zip(*results, strict=True))
        print(
            f"{args.scale}x the input: {time_ratio:.1f}x the time, {memory_ratio:.2f}x the memory"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokenizer-model", required=True, help="a .model or a BPE .json")
    parser.add_argument("--megabytes", type=float, default=100)
    parser.add_argument("--scale", type=int, default=10, help="1 leaves out the larger run")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3, help="the best of each side counts")
    parser.add_argument("--shuffle-deduplicate", action="store_true", help="compare with plain")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shards = [folder / f"{number:03}.jsonl" for number in range(args.scale)]
        in_child(generate, shards, args.megabytes, args.shuffle_deduplicate)
        os.sync()  # Otherwise our own syncs would wait for the generated text.
        if args.shuffle_deduplicate:
            compare_with_plain(args, shards, folder / "ours")
            return
        size = shards[0].stat().st_size / 1e6
        pool_runs, our_runs = [], []
        for _ in range(args.repeats):
            arguments = (args.tokenizer_model, args.workers, shards[0], folder / "pool.bin")
            pool_runs.append(in_child(run_pool, *arguments))
            our_runs.append(run_ours(args, shards[:1], folder / "ours"))
        if not filecmp.cmp(folder / "pool.bin", folder / "ours_text_document.bin", shallow=False):
            sys.exit("the ids differ from the library's")
        pool, (ours, peak) = min(pool_runs), min(our_runs)
        print(f"{size:.0f} MB, {args.workers} workers, identical ids")
        print(f"library in a pool   {pool:6.1f} s  {size / pool:5.1f} MB/s")
        print(f"megatron-lite       {ours:6.1f} s  {size / ours:5.1f} MB/s  {peak:.0f} MB peak")
        print(f"speed-up            {pool / ours:6.2f}x")
        if args.scale > 1:
            seconds, large_peak = run_ours(args, shards, folder / "large")
            print(
                f"{args.scale}x the input       {seconds:6.1f} s  "
                f"{size * args.scale / seconds:5.1f} MB/s  {large_peak:.0f} MB peak: "
                f"{seconds / ours:.1f}x the time, {large_peak / peak:.2f}x the memory"
            )


if __name__ == "__main__":
    main()
