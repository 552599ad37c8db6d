"""Measure and test megatron_lite on this machine's GPUs, the most valuable part first.

A part that fails or overruns does not stop the others. The exit status is 1 if any did.
"""

import argparse
import json
import os
import sys
import tempfile
import time
import traceback
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gpu_parts import PARTS, Check, Part, find_machine

from megatron_lite.runtime.atomic import write_json
from megatron_lite.runtime.errors import UserError
from megatron_lite.runtime.output_guard import check_output

FORMAT_VERSION = 1
MINUTES_ON_ONE_GPU, MINUTES_OTHERWISE = 8.5, 16.0  # the rest of 9 is for installing wheels
LEAST_SECONDS = 20  # with less left, no part could finish
LOG_TAIL = 3000


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/gpu_check.sh", None, __doc__, allow_abbrev=False)
    parser.add_argument("--output", type=Path, help="a JSON file, rewritten after each part")
    parser.add_argument("--rehearse", action="store_true", help="at a tiny size, on the CPU")
    parser.add_argument(
        "--parts", nargs="+", choices=PARTS, default=PARTS, metavar="PART", help=", ".join(PARTS)
    )
    parser.add_argument(
        "--minutes",
        type=float,
        help=f"the time limit (default: {MINUTES_ON_ONE_GPU:g} on one GPU, else "
        f"{MINUTES_OTHERWISE:g}); the parts' own limits grow with it",
    )
    return parser.parse_args()


def is_report(path: Path) -> bool:
    try:
        return json.loads(path.read_bytes()).get("kind") == "gpu_check"
    except (OSError, ValueError, AttributeError):
        return False


def run_part(part: Part, check: Check, seconds: float) -> dict[str, Any]:
    if lacking := [name for name in part.packages if find_spec(name) is None]:
        return {"status": "skipped", "reason": f"needs {', '.join(lacking)}"}
    if check.machine.devices < part.devices:
        return {"status": "skipped", "reason": f"needs {part.devices} GPUs"}
    if seconds < LEAST_SECONDS:
        status = "skipped" if part.is_extra else "failed"
        return {"status": status, "reason": "no time was left; run it alone with --parts"}
    began = time.monotonic()
    check.deadline = began + seconds
    try:
        result = {"status": "ok", **part.run(check)}
    except TimeoutError as error:
        reason = f"not done in {seconds:.0f} s; raise --minutes.\n{str(error)[-LOG_TAIL:]}"
        result = {"status": "skipped" if part.is_extra else "failed", "reason": reason}
    except SystemExit as error:  # with the output of a job that failed
        result = {"status": "failed", "reason": str(error)[-LOG_TAIL:]}
    except Exception:
        result = {"status": "failed", "reason": traceback.format_exc()[-LOG_TAIL:]}
    return result | {"seconds": round(time.monotonic() - began, 1)}


def show(name: str, result: dict[str, Any]) -> None:
    print(f"{name}: {result['status']}")
    for key, value in result.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            print(*(f"    {json.dumps(row)}" for row in value), sep="\n")
        elif key != "status" and not isinstance(value, list):
            print(f"    {key}: {f'{value:.6g}' if isinstance(value, float) else value}")
    sys.stdout.flush()


def main() -> int:
    began, options = time.monotonic(), read_options()
    if options.output:
        check_output(
            options.output,
            flag="--output",
            inputs=[],
            kind="a report of gpu_check.sh",
            is_ours=is_report,
            overwrite=True,
        )
    os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="disabled")
    machine = find_machine(options.rehearse)
    usual = MINUTES_ON_ONE_GPU if machine.devices == 1 else MINUTES_OTHERWISE
    minutes = options.minutes or usual
    report = {
        "kind": "gpu_check",
        "format_version": FORMAT_VERSION,
        "rehearsal": options.rehearse,
        "device": machine.name,
        "devices": machine.devices,
        "versions": {
            name: metadata.version(name) for name in ("torch", "deepspeed", "transformers")
        },
    }
    print(json.dumps(report), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        check = Check(machine, Path(folder))
        for name in (name for name in PARTS if name in options.parts):
            left = 60 * minutes - (time.monotonic() - began)
            limit = min(left, PARTS[name].seconds * max(1, minutes / MINUTES_ON_ONE_GPU))
            check.results[name] = run_part(PARTS[name], check, limit)
            show(name, check.results[name])
            if options.output:
                write_json(options.output, report | {"parts": check.results})
    return any(result["status"] == "failed" for result in check.results.values())


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
