"""megatron-lite rollback: take a run back to one of its earlier checkpoints."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron_lite.config.options import REQUIRED, option
from megatron_lite.config.parsing.flags import parse_config
from megatron_lite.runtime.errors import printable


@dataclass(frozen=True)
class RollbackConfig:
    """Set a run's later checkpoints and logs aside, so that it resumes from an earlier step."""

    run: str = option(REQUIRED, "The run's --save folder.", positional=True)
    to: int = option(REQUIRED, "The step of the checkpoint to go back to.", minimum=0)


def run(argv: Sequence[str]) -> None:
    config = parse_config(RollbackConfig, argv, "rollback")

    from megatron_lite.training.rollback import roll_back

    aside = roll_back(Path(config.run).expanduser(), config.to)
    outcome = f"What came later is in {aside}." if aside else "Nothing came after it."
    print(printable(f"The next launch of {config.run} resumes after step {config.to}. {outcome}"))
