"""Which of the two Megatrons a command line was written for."""

from dataclasses import dataclass
from typing import Literal

from megatron_lite.config.options import option

Flavor = Literal["nvidia", "deepspeed"]


@dataclass(frozen=True)
class FlavorConfig:
    """Megatron."""

    megatron_flavor: Flavor | None = option(
        None,
        "Whose meaning a flag has where NVIDIA's Megatron-LM and Megatron-DeepSpeed differ. "
        "Default: the checkpoint's, or that of the flags that only one of them has.",
    )
