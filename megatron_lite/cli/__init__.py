"""The commands. Only this package turns an error into a message and an exit status."""

from megatron_lite.cli.dispatch import main

__all__ = ["main"]
