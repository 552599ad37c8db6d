"""megatron-lite merge: several indexed files as one."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron_lite.config.options import REQUIRED, option
from megatron_lite.config.parsing.flags import parse_config
from megatron_lite.data.blend.dataset_config import without_companions
from megatron_lite.data.indexed.file import as_prefix
from megatron_lite.data.indexed.prefixes import find_prefixes
from megatron_lite.data.indexed.tools import merge
from megatron_lite.preprocess import outputs
from megatron_lite.runtime.errors import UserError, counted

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class MergeConfig:
    """Join indexed files."""

    input: tuple[str, ...] = option(
        REQUIRED, "Prefixes, or folders and globs, each taken in name order.", repeatable=True
    )
    output_prefix: str = option(REQUIRED, "Writes PREFIX.bin and PREFIX.idx.")
    overwrite: bool = option(False, "Replace the output if it exists.")
    multimodal: bool = option(False, "Refused: only text data is supported.")


def run(argv: Sequence[str]) -> None:
    config = parse_config(MergeConfig, argv, "merge")
    if config.multimodal:
        raise UserError("--multimodal is not supported: only text data can be merged.")
    found = [each for name in without_companions(config.input) for each in _expand(name)]
    prefixes = list({prefix.resolve(): prefix for prefix in found}.values())
    if repeats := len(found) - len(prefixes):
        logger.warning(f"--input repeats {counted(repeats, 'file')}; each is merged once.")
    with outputs.writing_one(config.output_prefix) as output:
        merged = merge(prefixes, output, overwrite=config.overwrite)
    print(f"{outputs.describe(output)}, from {counted(len(merged), 'file')}")


def _expand(name: str) -> list[Path]:
    path = Path(name).expanduser()
    if prefixes := find_prefixes(str(as_prefix(path)), Path()) or find_prefixes("*", path):
        return prefixes
    raise UserError(
        f"--input {name} names no indexed files (a .bin with its .idx). "
        "For the files in subfolders, pass a glob such as 'data/**/*'."
    )
