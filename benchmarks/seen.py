"""How long `seen` takes, against the first batch of the same run and against preprocessing.

    python benchmarks/seen.py LIST --tokenizer-model tokenizer.model

One document: the sparse files of blend.py, and a checkpoint after --run-tokens with a change of mix
and an overflow in every thousand steps. Texts: the generated corpus of preprocess.py, searched for
--texts passages, half of them its own; then --scale times as much, for the memory. All times are
whole processes, start-up included.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import blend
import preprocess


def write_run(
    folder: Path, mixes: list[dict[str, Any]], steps: int, values: dict[str, Any]
) -> None:
    """A checkpoint without weights, of a run that gave each mix an equal part of its steps."""
    from megatron_lite.config.options import build, flatten
    from megatron_lite.config.train import TrainConfig
    from megatron_lite.data.history import StepHistory
    from megatron_lite.datasets import open_datasets
    from megatron_lite.formats.checkpoint.format import Manifest
    from megatron_lite.formats.checkpoint.writer import CheckpointDraft
    from megatron_lite.formats.source import Progress

    size, state = values["global_batch_size"], None
    for number, mix in enumerate(mixes):
        config = build(TrainConfig, values | mix | {"eval_iters": 0})
        stream = open_datasets(config, None, tokens_needed=None).train
        start = number * steps // len(mixes) * size
        state = (stream.resume(state, start) if state else stream).state(start)
    text = f"999x{size}t 1x{size}c " * ((steps - 1) // 1000) + f"{(steps - 1) % 1000 + 1}x{size}t"
    history = StepHistory.parse(text, steps, steps * size)
    progress = Progress(steps, steps * size, data=state, history=history)
    with CheckpointDraft.begin(folder, steps) as draft:
        draft.commit(Manifest(flatten(config), progress))


def run_seen(*words: object) -> tuple[float, float, list[dict[str, Any]]]:
    """Seconds, peak megabytes and the records."""
    command = [sys.executable, "-m", "megatron_lite", "seen", *map(str, words), "--json"]
    with tempfile.TemporaryFile() as output:
        started = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=output).pid, 0)
        seconds = time.perf_counter() - started
        if status:
            sys.exit("seen failed")
        output.seek(0)
        return seconds, usage.ru_maxrss * 1024 / 1e6, list(map(json.loads, output))


def one_document(args: argparse.Namespace, folder: Path) -> None:
    preprocess.in_child(blend.generate, args, folder)
    lines = (folder / "list.txt").read_text().splitlines()
    weight, name, corpus = lines[0].split(" ", 2)
    (folder / "anneal.txt").write_text(
        "\n".join([f"{2 * float(weight)} {name} {corpus}", *lines[1:]])
    )
    mixes = [{"data_file_list": str(folder / each)} for each in ("list.txt", "anneal.txt")]
    values = {"seq_length": args.seq_length, "global_batch_size": 1024}
    steps = int(args.run_tokens) // args.seq_length // 1024
    preprocess.in_child(write_run, folder / "run", mixes, steps, values)

    first = [sys.executable, blend.__file__, str(args.list), "--measure", "first", "--steps", "1"]
    first += ["--folder", str(folder), "--run-tokens", str(args.run_tokens)]
    first += ["--seq-length", str(args.seq_length)]
    peers, ours = [], []
    for _ in range(args.repeats):
        result = subprocess.check_output([*first, "--launched", str(time.time())])
        peers.append(json.loads(result)["ready"])
        seconds, _, [record] = run_seen(folder / "run", "--document", folder / name, 0)
        ours.append(seconds)
    print(
        f"{len(lines):,} files, {steps:,} steps: a document's {len(record['steps']):,} steps take "
        f"{min(ours):.2f} s, and the first batch {min(peers):.2f} s: {min(ours) / min(peers):.2f}x"
    )


def write_texts(folder: Path, count: int) -> None:
    """Passages of 5 to 60 words. Those on odd lines are in the corpus; the others are shuffled."""
    chance, passages = random.Random(0), []
    rows = (folder / "000.jsonl").read_bytes().splitlines()
    for number, row in enumerate(chance.choices(rows, k=count)):
        words = json.loads(row)["text"].split()
        start = chance.randrange(len(words) - 4)
        passage = words[start : start + chance.randint(5, 60)]
        passages.append(" ".join(chance.sample(passage, len(passage)) if number % 2 else passage))
    (folder / "texts.txt").write_text("\n".join(passages))


def texts(args: argparse.Namespace, folder: Path) -> None:
    shards = [folder / f"{number:03}.jsonl" for number in range(args.scale)]
    preprocess.in_child(preprocess.generate, shards, args.megabytes)
    preprocess.in_child(write_texts, folder, args.texts)
    os.sync()
    for count in sorted({1, args.scale}):
        run, prefix, peers, ours = folder / f"run{count}", folder / f"data{count}", [], []
        for repeat in range(args.repeats if count == 1 else 1):
            peers.append(preprocess.run_ours(args, shards[:count], prefix)[0])
            if not repeat:
                mix = {"data_path": [f"{prefix}_text_document"]}
                values = {"seq_length": args.seq_length, "global_batch_size": 8}
                preprocess.in_child(write_run, run, [mix], 1000 * count, values)
            flags = ["--text", folder / "texts.txt", "--tokenizer-model", args.tokenizer_model]
            seconds, peak, records = run_seen(run, *flags)
            ours.append(seconds)
        found = {text for record in records for text in record["contains"]}
        if not found >= set(range(1, args.texts + 1, 2)):
            sys.exit("a passage of the corpus was not found")
        print(
            f"{args.texts:,} texts in {args.megabytes * count:g} MB: {min(ours):.1f} s in "
            f"{peak:.0f} MB, and preprocessing {min(peers):.1f} s: {min(ours) / min(peers):.2f}x"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("list", type=Path, help="a data list; its files need not exist")
    parser.add_argument("--tokenizer-model", required=True)
    parser.add_argument("--run-tokens", type=float, default=4e12)
    parser.add_argument("--data-tokens", type=float, default=1.7e12, help="in all files together")
    parser.add_argument("--seq-length", type=int, default=4096)
    parser.add_argument("--texts", type=int, default=1000)
    parser.add_argument("--megabytes", type=float, default=100)
    parser.add_argument("--scale", type=int, default=4, help="1 leaves out the larger file")
    parser.add_argument("--workers", type=int, default=2, help="of preprocess; seen has one")
    parser.add_argument("--repeats", type=int, default=2, help="the best of each side counts")
    parser.add_argument("--folder", type=Path, help="for scratch files; needs sparse files")
    args = parser.parse_args()
    for measure in (one_document, texts):
        with tempfile.TemporaryDirectory(dir=args.folder) as name:
            measure(args, Path(name))


if __name__ == "__main__":
    main()
