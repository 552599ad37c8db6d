"""megatron-lite merge: several indexed files as one."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron_lite.config.flags import parse_config
from megatron_lite.config.options import REQUIRED, option
from megatron_lite.data.dataset_config import find_prefixes, without_companions
from megatron_lite.data.indexed import IndexedFile, as_prefix, beside
from megatron_lite.data.indexed_tools import merge
from megatron_lite.preprocess import outputs
from megatron_lite.runtime.errors import UserError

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
    output = as_prefix(outputs.output_prefix(config.output_prefix))
    found = [each for name in without_companions(config.input) for each in _expand(name, output)]
    prefixes = list({prefix.resolve(): prefix for prefix in found}.values())
    if repeats := len(found) - len(prefixes):
        logger.warning(f"--input repeats {repeats:,} file(s); each is merged once.")
    with outputs.writing([output]):
        if not config.overwrite:
            outputs.refuse_replacing(output)
        merge(prefixes, output)
    with IndexedFile(output) as file:
        counts = f"{file.document_count:,} documents, {file.token_count:,} tokens"
        print(f"{output}: {counts}, from {len(prefixes):,} files")


def _expand(name: str, output: Path) -> list[Path]:
    path = Path(name).expanduser()
    prefix = as_prefix(path.absolute())
    if prefix.resolve() == output.resolve() and beside(output, ".idx").exists():
        raise UserError(f"{name} is both input and output. Choose another --output-prefix.")
    found = find_prefixes(str(as_prefix(path)), Path()) or find_prefixes("*", path)
    # An earlier run's output may lie among the inputs.
    if prefixes := [each for each in found if each.resolve() != output.resolve()]:
        return prefixes
    raise UserError(f"--input {name} names no indexed files (a .bin with its .idx).")
