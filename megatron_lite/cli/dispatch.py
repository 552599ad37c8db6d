"""Find the command, run it, and report how it ended."""

import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence

from megatron_lite.cli.failures import EXPECTED_ERRORS, SYSTEM_FAULT, message_of, status_of
from megatron_lite.runtime.errors import UserError, printable, suggest

# Each is the module of that name in this package, with a function run(argv).
COMMANDS = {
    "train": "pretrain, continue or fine-tune a model",
    "preprocess": "turn raw text into indexed files",
    "convert": "convert a checkpoint to or from Hugging Face or Megatron",
    "average": "average the weights of checkpoints",
    "publish": "upload an exported model to the Hugging Face hub",
    "generate": "sample text from a model",
    "evaluate": "score a model: perplexity, multiple choice, HumanEval, GSM8K",
    "inspect": "look inside data, a checkpoint or a training step",
    "seen": "find the documents that a run has read, and their steps",
    "plot": "draw the metrics of one or several runs",
    "rollback": "take a run back to an earlier checkpoint, in its own folder",
    "data-list": "write a data list from folders of indexed files",
    "merge": "join indexed files",
    "repair": "copy an indexed file whose index leaves out the EOD tokens, mended",
    "train-tokenizer": "make a SentencePiece or byte-level BPE tokenizer from your text",
}


class _LevelPrefix(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return prefix + printable(super().format(record), keep="\n\t")


class _CurrentStderr(logging.Handler):
    """Looks the stream up for each line, since a progress bar replaces it while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except OSError:  # A closed terminal must not keep a run from saving.
            self.handleError(record)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a `megatron-lite` command line, such as ["train", "--preset", ...]; return its status."""
    words = list(sys.argv[1:] if argv is None else argv)
    if words and words[0].startswith("--local_rank="):  # The deepspeed launcher puts it first.
        words = [*words[1:2], words[0], *words[2:]]
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Its encoding may be ASCII, or a name not UTF-8.
            stream.reconfigure(errors="backslashreplace")
    _log_to_stderr()
    try:
        _dispatch(words)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return SYSTEM_FAULT
    except EXPECTED_ERRORS as error:
        print(f"error: {message_of(error)}", file=sys.stderr)
        return status_of(error)
    return 0


def _dispatch(words: list[str]) -> None:
    if not words or words[0] in ("-h", "--help"):
        rows = [f"  {name:17}{summary}" for name, summary in COMMANDS.items()]
        print("\n".join(["usage: megatron-lite COMMAND [flags]", "", *rows]))
    elif words[0] == "--version":
        print(importlib.import_module("megatron_lite").__version__)
    elif words[0] in COMMANDS:
        importlib.import_module(f"megatron_lite.cli.{words[0].replace('-', '_')}").run(words[1:])
    else:
        raise UserError(f"Unknown command {words[0]}.{suggest(words[0], COMMANDS)} See --help.")


def _log_to_stderr() -> None:
    logger = logging.getLogger("megatron_lite")
    logger.setLevel(logging.INFO)
    if not logger.handlers:
        handler = _CurrentStderr()
        handler.setFormatter(_LevelPrefix())
        logger.addHandler(handler)
        # DeepSpeed chatters on stdout, which would spoil --json. It resets a level on import.
        logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
