"""What leaves a run when it ends."""

from dataclasses import dataclass

from megatron_lite.config.options import option


@dataclass(frozen=True)
class ExportConfig:
    """Export."""

    export_hf: bool | None = option(
        None,
        "Write <save>/hf when training ends. Default: with --hf-model, --push-to-hub or --finetune "
        "on chats, or if the run was exported before.",
    )
    merge_lora: bool | None = option(
        None,
        "Export a LoRA run as a plain model, not an adapter. A resumed run keeps this.",
    )
    push_to_hub: str | None = option(None, "Upload the Hugging Face folder to this repository.")
    public: bool = option(False, "Let the --push-to-hub repository be public.")
