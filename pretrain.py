"""The same as `megatron-lite train`."""

import sys

from megatron_lite.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
