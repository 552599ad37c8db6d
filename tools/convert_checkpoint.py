"""The same as `megatron-lite convert`."""

import sys

from megatron_lite.cli import main

if __name__ == "__main__":
    sys.exit(main(["convert", *sys.argv[1:]]))
