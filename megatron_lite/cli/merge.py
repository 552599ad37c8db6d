"""megatron-lite merge: several indexed files as one."""

import glob
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron_lite.config.flags import parse_config
from megatron_lite.config.options import REQUIRED, option
from megatron_lite.data.indexed import IndexedFile, as_prefix, beside
from megatron_lite.data.indexed_tools import merge
from megatron_lite.preprocess import outputs
from megatron_lite.runtime.errors import UserError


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
    prefixes = _each_once([prefix for name in config.input for prefix in _expand(name, output)])
    with outputs.writing([output]):
        if not config.overwrite:
            outputs.refuse_replacing(output)
        merge(prefixes, output)
    with IndexedFile(output) as file:
        counts = f"{file.document_count:,} documents, {file.token_count:,} tokens"
        print(f"{output}: {counts}, from {len(prefixes):,} files")


def _expand(name: str, output: Path) -> list[Path]:
    path = Path(name).expanduser()
    if beside(prefix := as_prefix(path.absolute()), ".idx").exists():
        if prefix.resolve() == output.resolve():
            raise UserError(f"{name} is both input and output. Choose another --output-prefix.")
        return [prefix]
    matches = path.iterdir() if path.is_dir() else map(Path, glob.glob(str(path), recursive=True))
    found = {match.with_suffix("") for match in matches if match.suffix in (".bin", ".idx")}
    # An earlier run's output may lie among the inputs.
    found = {each for each in found if each.resolve() != output.resolve()}
    prefixes = sorted((each for each in found if not each.name.startswith(".")), key=str)
    if not prefixes:
        raise UserError(f"--input {name} names no indexed files (a .bin with its .idx).")
    return prefixes


def _each_once(prefixes: list[Path]) -> list[Path]:
    """A shell turns data/* into both files of each pair."""
    return list({prefix.resolve(): prefix for prefix in prefixes}.values())
