"""Generating with a transformers model, or with a peft adapter on its base."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from megatron_lite.backends.interface import LoadOptions
from megatron_lite.backends.language_model import Choose, LanguageModel, end_tokens
from megatron_lite.backends.transformers.export import load_trained
from megatron_lite.backends.transformers.loading import (
    ModelRecord,
    decoder_start_token,
    load_base,
    without_peft,
)
from megatron_lite.backends.transformers.model import TransformersModel
from megatron_lite.backends.transformers.source import (
    TransformersSource,
    find_peft_folder,
    tokenizer_at,
)
from megatron_lite.formats.checkpoint.store import Checkpoint
from megatron_lite.tokenizer import Tokenizer


class TransformersLanguageModel(LanguageModel):
    def logits(self, tokens: Tensor) -> Tensor:
        return self.network(input_ids=tokens, use_cache=False).logits

    def as_trained(self) -> TransformersModel:
        return TransformersModel(self.network, self.network.dtype).eval()

    def extend(self, inputs: list[list[int]], steps: int, choose: Choose) -> None:
        """Only transformers' own loop knows each architecture's cache, so we steer that."""
        tokens, real = self._padded(inputs, left=not self.encoder_decoder)
        rows = list(range(len(inputs)))

        def force_our_choice(_: Tensor, scores: Tensor) -> Tensor:
            forced = torch.zeros_like(scores)
            chosen, going_on = choose(rows, scores[rows])
            forced[rows, chosen] = 1
            rows[:] = going_on
            return forced

        def all_ended(so_far: Tensor, *_: Any, **__: Any) -> Tensor:
            return torch.full((len(so_far),), not rows, device=so_far.device)

        self.network.generate(
            input_ids=tokens,
            attention_mask=real,
            max_new_tokens=steps,
            logits_processor=[force_our_choice],
            stopping_criteria=[all_ended],
        )


def load_network(source: Checkpoint | TransformersSource, options: LoadOptions) -> LanguageModel:
    given, dtype, device = options.tokenizer, options.dtype, options.device
    trust = options.trust_remote_code
    if isinstance(source, Checkpoint):
        tokenizer = options.tokenizer_for(source)
        return _wrap(source.description, load_trained(source, trust, dtype), tokenizer, device)
    name = source.location
    if adapter := find_peft_folder(name, trust):
        tokenizer = given or adapter.tokenizer()
        return _wrap(name, adapter.load(tokenizer, dtype), tokenizer, device)
    network = load_base(ModelRecord(source.files.location), trust, dtype)
    return _wrap(name, network, given or tokenizer_at(name, trust), device)


def _wrap(name: str, network: Any, tokenizer: Tokenizer, device: torch.device) -> LanguageModel:
    base = without_peft(network)
    stated, start = base.generation_config, decoder_start_token(base)
    # A model's own settings, such as a repetition penalty or beams, would change scores unseen.
    base.generation_config = network.generation_config = GenerationConfig(
        decoder_start_token_id=start, bos_token_id=stated.bos_token_id
    )
    return TransformersLanguageModel(
        name,
        network.to(device).eval(),
        tokenizer,
        device,
        network.get_input_embeddings().weight.shape[0],
        getattr(base.config.get_text_config(), "max_position_embeddings", None),
        end_tokens(tokenizer, stated.eos_token_id),
        base.config.is_encoder_decoder,
    )
