"""Where a step of benchmarks/trainer.py's Llama goes: by the loop's phases, and by operator.

python benchmarks/step_profile.py
"""

import argparse
import json
import tempfile
from collections import Counter
from pathlib import Path

import runs

JOB = {"seq_length": 512, "micro_batch_size": 4, "global_batch_size": 16, "auto_precision": True}
# An operator belongs to the first kind that has a part of its name.
KINDS = {
    "attention": ("attention",),
    "matrix products": ("aten::mm", "aten::addmm"),
    "casts and copies": ("copy",),
    "compiled element-wise kernels": ("CompiledFxGraph",),
    "sums of gradients": ("aten::add_", "aten::fill_", "aten::mul_"),
    "optimizer and norm": ("adamw", "norm"),
    "the rest, with Python": ("",),
}


def own_seconds(trace: Path) -> Counter[str]:
    """Each operator's time, less that of the operators that it called."""
    events = json.loads(trace.read_text())["traceEvents"]
    calls = [event for event in events if event.get("cat") in ("cpu_op", "user_annotation")]
    seconds: Counter[str] = Counter()
    callers: list[dict] = []
    for call in sorted(calls, key=lambda event: (event["ts"], -event["dur"])):
        while callers and callers[-1]["ts"] + callers[-1]["dur"] <= call["ts"]:
            callers.pop()
        if callers:
            seconds[callers[-1]["name"]] -= call["dur"] / 1e6
        seconds[call["name"]] += call["dur"] / 1e6
        callers.append(call)
    return seconds


def print_shares(title: str, seconds: Counter[str]) -> None:
    print(title)
    for name, value in seconds.most_common():
        print(f"  {name:32}{value:8.3f} s{value / seconds.total():8.2%}")


def main() -> None:
    argparse.ArgumentParser(description=__doc__, allow_abbrev=False).parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # A profile of the last step would take in the end of the run.
        job = JOB | {"train_iters": 5, "compile": True, "no_save_optim": True, "trace_dir": folder}
        arguments = [*runs.timed_llama(folder, "56m", **job), "--profile-steps", "4", "4"]
        *_, plain, profiled, _ = runs.train(arguments, folder / "run")
        by_operator = own_seconds(next(folder.glob("*.torch-*.json")))

    phases = Counter(plain["seconds"])
    phases["logging and the loop's Python"] = plain["seconds_per_step"] - phases.total()
    print_shares("Step 3, by phase", phases)
    kinds: Counter[str] = Counter()
    for operator, seconds in by_operator.items():
        kind = next(kind for kind, parts in KINDS.items() if any(p in operator for p in parts))
        kinds[kind] += seconds
    kinds["the rest, with Python"] += profiled["seconds_per_step"] - kinds.total()
    print_shares("Step 4, by operator", kinds)


if __name__ == "__main__":
    main()
