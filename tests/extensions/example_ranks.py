"""A rank that runs each [script, *flags] of a JSON file, as if it had been launched so."""

import json
import runpy
import sys
from pathlib import Path
from unittest.mock import patch


def run_script(script, *words):
    with patch.object(sys, "argv", [str(script), *map(str, words)]):
        try:
            runpy.run_path(str(script), run_name="__main__")
        except SystemExit as end:
            return end.code


if __name__ == "__main__":
    for command in json.loads(Path(sys.argv[1]).read_text()):
        if status := run_script(*command):
            sys.exit(status)
