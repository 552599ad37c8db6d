"""A rank that runs each `train` command line of a JSON file in turn."""

import json
import sys
from pathlib import Path

from megatron_lite import main


def run_jobs():
    for arguments in json.loads(Path(sys.argv[1]).read_text()):
        print("job:", *arguments, flush=True)
        if status := main(["train", *arguments]):
            sys.exit(status)


if __name__ == "__main__":
    run_jobs()
