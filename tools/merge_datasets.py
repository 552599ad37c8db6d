"""The same as `megatron-lite merge`."""

import sys

from megatron_lite.cli import main

if __name__ == "__main__":
    sys.exit(main(["merge", *sys.argv[1:]]))
