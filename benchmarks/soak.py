"""Kill a job at random moments, relaunch it each time, and compare it with an unbroken run.

    python benchmarks/soak.py --kills 200
    python benchmarks/soak.py --kills 30 --layout expert-context-pipeline

Each kill is aimed at the start-up, at a step or at a save, and is reported by what it hit. One rank
dies first, and the others a moment later, as under a launcher. Further flags go to `train`.
"""

import argparse
import json
import multiprocessing
import os
import random
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import megatron_lite
from megatron_lite.formats.checkpoint.store import checkpoint_folders, find_checkpoint
from megatron_lite.formats.tensor_files.stored import raw_bytes
from megatron_lite.runtime.launch import LOOPBACK, free_port

# It has dropout, and saves and deletes at every fifth step, so that a resume has much to get wrong.
JOB = """
--num-layers 2 --hidden-size 32 --num-attention-heads 4 --ffn-hidden-size 40 --swiglu
--normalization rmsnorm --use-rotary-position-embeddings --disable-bias-linear --no-compile
--mock-data --tokenizer-type NullTokenizer --vocab-size 500 --seq-length 16
--micro-batch-size 4 --global-batch-size 8 --lr 3e-3 --lr-decay-style cosine
--hidden-dropout 0.1 --attention-dropout 0.1 --log-interval 1 --eval-interval 7 --eval-iters 1
--save-interval 5 --keep-last 2 --distributed-timeout-minutes 5
"""
LAYOUTS = {  # ranks, and flags
    "data": (2, ""),
    "zero3": (2, "--zero-stage 3"),
    "tensor": (2, "--tensor-model-parallel-size 2 --sequence-parallel"),
    "expert-context-pipeline": (
        4,
        "--num-experts 4 --moe-router-score-function sigmoid --moe-router-enable-expert-bias "
        "--expert-model-parallel-size 2 --context-parallel-size 2 --pipeline-model-parallel-size 2",
    ),
}
PHASES = ("step", "save", "start-up")
MOST_STEPS = 10  # of a launch before its kill is due
PATIENCE_SECONDS = 600  # for a launch's next step
# Importing is most of a rank's start-up, so ranks are forked from a server that has done it.
PRELOADED = ["megatron_lite.training.job", "megatron_lite.cli.train", "torch._dynamo"]


class SoakFailure(Exception):
    pass


class Kill(NamedTuple):
    phase: str  # that it hit
    resumed_from: int  # the step of the newest checkpoint at the launch
    steps: int  # that the launch had logged


def be_rank(arguments: list[str], environment: dict[str, str], log: Path) -> None:
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    os.environ.update(environment)
    sys.exit(megatron_lite.main(["train", *arguments]))


class Launch:
    """A process for each rank, meeting on loopback."""

    def __init__(self, arguments: list[str], count: int, run: Path) -> None:
        self.run, self.log = run, run.with_suffix(".log")
        self.log.write_text("")
        self.resumed_from, self.leftovers = newest_step(run), set(run.glob(".iter_*"))
        server = multiprocessing.get_context("forkserver")
        server.set_forkserver_preload(PRELOADED)
        shared = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(free_port())}
        shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
        places = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
        words = [*arguments, "--save", str(run)]
        self.ranks = [server.Process(target=be_rank, args=(words, p, self.log)) for p in places]

    def __enter__(self) -> Self:
        for rank in self.ranks:
            rank.start()
        return self

    def __exit__(self, *_: object) -> None:
        for rank in self.ranks:
            rank.kill()
        for rank in self.ranks:
            rank.join()

    def steps(self) -> int:
        return self.log.read_bytes().count(b"elapsed_time")

    def is_saving(self) -> bool:
        """A checkpoint has a hidden name while it is written, as an older one has while it goes."""
        hidden = set(self.run.glob(".iter_*")) - self.leftovers
        return any(int(re.findall(r"\d+", p.name)[0]) > newest_step(self.run) for p in hidden)

    def wait_for(self, condition: Callable[[], bool], pause: float = 0.003) -> None:
        steps, since = 0, time.monotonic()
        while not condition():
            if self.steps() > steps:
                steps, since = self.steps(), time.monotonic()
            statuses = [rank.exitcode for rank in self.ranks]
            is_over = any(statuses) or None not in statuses
            if (is_over or time.monotonic() - since > PATIENCE_SECONDS) and not condition():
                output = self.log.read_text()[-6000:]
                raise SoakFailure(f"A launch ended or hung, with statuses {statuses}:\n{output}")
            time.sleep(pause)

    def finish(self) -> None:
        self.wait_for(lambda: all(rank.exitcode == 0 for rank in self.ranks), pause=0.2)


def newest_step(run: Path) -> int:
    return max(checkpoint_folders(run), default=0) if run.exists() else 0


def kill_repeatedly(launch: Callable[[], Launch], count: int, seed: int) -> list[Kill]:
    draw, kills = random.Random(seed), list[Kill]()
    start_up = 0.0  # the seconds to the first step of the latest launch that got there
    for number in range(count):
        aim = PHASES[number] if number < len(PHASES) else draw.choice(PHASES)
        share, steps = draw.random(), draw.randint(2, MOST_STEPS)
        with launch() as job:
            began = time.monotonic()
            if aim == "start-up":
                time.sleep(share * start_up)
            else:
                job.wait_for(lambda: job.steps() > 0)
                start_up = time.monotonic() - began
                job.wait_for(lambda: job.steps() >= steps)  # noqa: B023  (called at once)
                step = (time.monotonic() - began - start_up) / (steps - 1)
                if aim == "save":
                    job.wait_for(job.is_saving)
                time.sleep(share * step)
            draw.choice(job.ranks).kill()
            time.sleep(draw.uniform(0, 0.02))
        if any(rank.exitcode != -9 for rank in job.ranks):
            raise SoakFailure(f"A rank ended before its kill:\n{job.log.read_text()[-6000:]}")
        phase = "save" if job.is_saving() else "step" if job.steps() else "start-up"
        kills.append(kill := Kill(phase, job.resumed_from, job.steps()))
        print(
            f"Kill {number + 1}: {phase}, {kill.steps} steps after step {kill.resumed_from}",
            flush=True,
        )
    return kills


def differences(run: Path, unbroken: Path) -> list[str]:
    ours, theirs = find_checkpoint(run), find_checkpoint(unbroken)
    assert ours is not None and theirs is not None
    found = [
        f"the weights {name}"
        for name in theirs.names
        if bytes(raw_bytes(ours.weight(name))) != bytes(raw_bytes(theirs.weight(name)))
    ]
    if ours.manifest.files != theirs.manifest.files:
        found.append("the checksums of the checkpoint's files, which hold the optimizer's state")
    found += [key for key in ("loss", "valid_loss") if logged(run, key) != logged(unbroken, key)]
    return found + [path.name for path in run.glob("*damaged*")]


def logged(run: Path, key: str) -> list[tuple[int, float]]:
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [(record["iteration"], record[key]) for record in records if key in record]


def soak(folder: Path, count: int, layout: str, seed: int, more: Sequence[str] = ()) -> list[Kill]:
    """The kills. Raises SoakFailure unless the run ends as if there had been none."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    ranks, flags = LAYOUTS[layout]
    run, unbroken = folder / "killed", folder / "unbroken"
    # The run's length is out of reach, so that no kill comes too late.
    arguments = [*JOB.split(), *flags.split(), "--train-iters", str(100 * count + 100)]
    arguments += ["--seed", str(seed), "--data-cache-path", str(folder / "cache"), *more]
    kills = kill_repeatedly(lambda: Launch(arguments, ranks, run), count, seed)

    last = newest_step(run) + MOST_STEPS
    for each in (run, unbroken):
        with Launch([*arguments, "--exit-interval", str(last)], ranks, each) as job:
            job.finish()
    if found := differences(run, unbroken):
        raise SoakFailure(f"The killed run differs from the unbroken one in {', '.join(found)}.")
    phases = Counter(kill.phase for kill in kills)
    print(
        f"{count} kills on {ranks} ranks ({layout}): {phases['start-up']} in the start-up, "
        f"{phases['step']} in steps and {phases['save']} inside saves. The launches began from "
        f"{len({kill.resumed_from for kill in kills})} different steps.\nAfter step {last}, the "
        "weights, the optimizer's state and every logged loss are those of an unbroken run, bit "
        "for bit."
    )
    return kills


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--layout", choices=LAYOUTS, default="data")
    parser.add_argument("--seed", type=int, default=0, help="of the kills and of the run")
    parser.add_argument("--folder", type=Path, help="a new folder that keeps the runs and logs")
    options, more = parser.parse_known_args()
    if options.folder and options.folder.exists():
        parser.error(f"--folder {options.folder} exists. Name a new one.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            soak(folder, options.kills, options.layout, options.seed, more)
        except SoakFailure as failure:
            sys.exit(str(failure))


if __name__ == "__main__":
    main()
