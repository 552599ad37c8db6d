"""Fine-tuning: which tokens are trained, and which weights."""

from dataclasses import dataclass
from typing import Literal

from megatron_lite.config.options import option


@dataclass(frozen=True)
class FinetuneConfig:
    """Fine-tuning."""

    response_template: str | None = option(
        None, "For rows of plain text: train on what follows the last of this marker."
    )
    chat_template: str | None = option(
        None,
        "'builtin' (ChatML with tools), a Jinja file, or 'none' to join prompt and response as "
        "they are. Default: the model's own, else builtin.",
    )
    drop_fields: tuple[str, ...] = option(
        (), "Fields of rows and messages to leave out on purpose. Unused content is refused."
    )
    template_may_drop: tuple[Literal["reasoning", "system", "tool-call-text"], ...] = option(
        (), "What the chat template may leave out of an example. Otherwise that is refused."
    )
    plain_text: bool = option(
        False, "Read rows as plain text, even if they look like chats. --json-keys implies it."
    )
    no_packing: bool = option(False, "Make each example a row of its own.")
    lora_rank: int | None = option(
        None, "Train LoRA adapters of this rank.", minimum=1, maximum=100_000
    )
    lora_alpha: float | None = option(
        None, "Adapters are scaled by alpha / rank. Default: twice the rank.", minimum=0
    )
    lora_dropout: float = option(0.0, "Dropout on the adapters' input.", minimum=0, maximum=1)
    lora_target_modules: tuple[str, ...] = option(
        (), "Layers to adapt, such as q_proj. Default: all linear layers but the output layer."
    )
    quantize: Literal["4bit", "8bit"] | None = option(None, "Quantize the frozen weights (QLoRA).")
