"""A Hugging Face model's architecture and tokenizer, for a run that draws its own weights."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megatron_lite.config.options import options_of, override
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.families.multimodal import text_config
from megatron_lite.families.registry import FAMILIES, other_keys, read_config
from megatron_lite.formats.hf.files import ModelFiles
from megatron_lite.formats.source import HubDetails
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.loading import open_huggingface


class HfArchitecture:
    def __init__(self, location: str, *, with_tokenizer: bool) -> None:
        self.description = location
        self._files = ModelFiles(location)
        self._with_tokenizer = with_tokenizer
        self._stated = text_config(self._files.config())
        self._stated.pop("quantization_config", None)  # It describes only the weights.
        read_config(self._stated, location)

    def tokenizer(self) -> Tokenizer | None:
        has_one = self._with_tokenizer and self._files.has_tokenizer()
        return open_huggingface(self.description) if has_one else None

    def model_config(self, flags: Mapping[str, Any], tokenizer: Tokenizer | None) -> ModelConfig:
        """With the model options in `flags` laid over it. There are no weights to fit."""
        given = {name: value for name, value in flags.items() if name in options_of(ModelConfig)}
        stated = dict(self._stated)
        if layers := given.get("num_layers"):  # so that the kinds of layers follow the new depth
            stated["num_hidden_layers"] = layers
            if kinds := stated.get("layer_types"):
                stated["layer_types"] = [kinds[layer % len(kinds)] for layer in range(layers)]
        # A stored model's expert bias has settled. A new one's has to move.
        rate = ModelConfig().moe_router_bias_update_rate
        config = replace(read_config(stated, self.description), moe_router_bias_update_rate=rate)
        if tokenizer is not None:
            spare = config.vocab_size if self._with_tokenizer else 0
            config = replace(config, vocab_size=max(spare, tokenizer.vocab_size))
        return override(config, **given)

    def hub_details(self) -> HubDetails:
        kind = self._stated["model_type"]
        details = HubDetails(family=kind, activation=FAMILIES[kind].activation(self._stated))
        # The other keys hold token ids, which suit only the model's own tokenizer.
        return (
            replace(details, config=other_keys(self._stated)) if self._with_tokenizer else details
        )
