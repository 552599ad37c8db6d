"""megatron-lite repair: a usable copy of an indexed file that Megatron wrote."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron_lite.config.options import REQUIRED, option
from megatron_lite.config.parsing.flags import parse_config
from megatron_lite.data.indexed.file import as_prefix
from megatron_lite.data.indexed.tools import check_output_prefix, files_of, repair
from megatron_lite.preprocess import outputs


@dataclass(frozen=True)
class RepairConfig:
    """Copy an indexed file whose index leaves out the EOD tokens, or has the older format."""

    input: str = option(REQUIRED, "Prefix of the file to mend. It is left as it is.")
    output_prefix: str = option(REQUIRED, "Writes PREFIX.bin and PREFIX.idx.")
    overwrite: bool = option(False, "Replace the output if it exists.")


def run(argv: Sequence[str]) -> None:
    config = parse_config(RepairConfig, argv, "repair")
    prefix = as_prefix(Path(config.input).expanduser())
    with outputs.writing_one(config.output_prefix) as output:
        check_output_prefix(output, files_of([prefix]), overwrite=config.overwrite)
        repair(prefix, output)
    print(outputs.describe(output))
