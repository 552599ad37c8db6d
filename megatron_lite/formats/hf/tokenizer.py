"""Whether a run's tokenizer can go into the Hugging Face folder of its model."""

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.families.registry import check_tokenizer, write_config
from megatron_lite.formats.source import ModelSource
from megatron_lite.tokenizer import Tokenizer


def check_tokenizer_export(
    tokenizer: Tokenizer, model: ModelConfig, origin: ModelSource | None
) -> None:
    """`origin` has the weights that the run starts from."""
    model_type = None
    if origin is None or origin.native:
        family = origin.hub_details().family if origin else None
        model_type = write_config(model, family)["model_type"]
    check_tokenizer(tokenizer, model_type)
