"""Fine-tuning: which tokens are trained, and which weights."""

from dataclasses import dataclass
from typing import Literal

from megatron_lite.config.options import option


@dataclass(frozen=True)
class FinetuneConfig:
    """Fine-tuning."""

    response_template: str | None = option(None, "Train on the text after this marker.")
    chat_template: str | None = option(None, "'builtin' or a Jinja file. Default: the model's.")
    no_packing: bool = option(False, "Make each example a row of its own.")
    lora_rank: int | None = option(None, "Train LoRA adapters of this rank.", minimum=1)
    quantize: Literal["4bit", "8bit"] | None = option(None, "Quantize the frozen weights (QLoRA).")
