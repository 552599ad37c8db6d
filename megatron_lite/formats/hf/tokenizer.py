"""Whether a run's tokenizer can go into the Hugging Face folder of its model."""

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.families.registry import write_config
from megatron_lite.formats.source import ModelSource
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.hf_export import check_exportable


def check_tokenizer_export(
    tokenizer: Tokenizer, model: ModelConfig, origin: ModelSource | None
) -> None:
    """`origin` has the weights that the run starts from."""
    model_type = None
    if origin is None or origin.native:
        family = origin.hub_details().family if origin else None
        model_type = write_config(model, family)["model_type"]
    check_exportable(tokenizer, model_type)
