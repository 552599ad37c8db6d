"""What leaves a run when it ends."""

from dataclasses import dataclass

from megatron_lite.config.options import option


@dataclass(frozen=True)
class ExportConfig:
    """Export."""

    export_hf: bool | None = option(
        None, "Write <save>/hf when training ends. Default: with --hf-model or --push-to-hub."
    )
    merge_lora: bool = option(False, "Export a LoRA run as a plain model, not as an adapter.")
    push_to_hub: str | None = option(None, "Upload the Hugging Face folder to this repository.")
    public: bool = option(False, "Let the --push-to-hub repository be public.")
