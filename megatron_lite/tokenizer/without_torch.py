"""Calling on transformers, which imports torch, from a command that must not import it."""

import importlib
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from megatron_lite.runtime.errors import UserError

_CHILD = (
    "import sys; sys.path[0] = sys.argv.pop(1); sys.modules['torch'] = None; "
    f"from {__name__} import serve; serve(*sys.argv[1:])"
)


def call_in_child(function: Callable[..., object], *arguments: str) -> bool:
    """Whether it ran to its end in a process that cannot see torch. A UserError is passed on."""
    if "torch" in sys.modules or "transformers" in sys.modules:  # There is nothing left to spare.
        return False
    with tempfile.TemporaryDirectory() as folder:
        home, refusal = str(Path(__file__).parents[2]), Path(folder, "refusal")
        words = [home, str(refusal), function.__module__, function.__name__, *arguments]
        command = [sys.executable, "-c", _CHILD, *words]
        child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        if refusal.exists():
            raise UserError(refusal.read_text("utf-8", "surrogateescape"))
    return child.returncode == 0


def serve(refusal: str, module: str, function: str, *arguments: str) -> None:
    try:
        getattr(importlib.import_module(module), function)(*arguments)
    except UserError as error:
        Path(refusal).write_text(str(error), "utf-8", "surrogateescape")
