"""A rank that runs each `train` command line of a JSON file in turn."""

import importlib
import json
import sys
from pathlib import Path

from megatron_lite import main


def run_jobs():
    for arguments in json.loads(Path(sys.argv[1]).read_text()):
        if "--compile" in arguments:  # Each job has other shapes, and recompiles are limited.
            importlib.import_module("torch").compiler.reset()
        print("job:", *arguments, flush=True)
        if status := main(["train", *arguments]):
            sys.exit(status)


if __name__ == "__main__":
    run_jobs()
