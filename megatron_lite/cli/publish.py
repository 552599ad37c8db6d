"""`megatron-lite publish`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron_lite.config.options import REQUIRED, option
from megatron_lite.config.parsing.flags import parse_config
from megatron_lite.config.sections.export import ExportConfig
from megatron_lite.formats.hf.publish import check_publishable, publish


@dataclass(frozen=True)
class PublishConfig:
    """Upload a folder that `train` or `convert --to hf` wrote."""

    input: str = option(REQUIRED, "The folder, such as run/hf.")
    push_to_hub: str = option(REQUIRED, "The repository, such as you/my-model.")
    public: bool = option(False, "Let that repository be public.")


def run(argv: Sequence[str]) -> None:
    config = parse_config(PublishConfig, argv, "publish")
    export = ExportConfig(push_to_hub=config.push_to_hub, public=config.public)
    check_publishable(export)
    publish(Path(config.input).expanduser(), export)
