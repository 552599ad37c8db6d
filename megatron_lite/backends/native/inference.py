"""Generating with our decoder."""

from dataclasses import replace

import torch
from torch import Tensor

from megatron_lite.backends.interface import LoadOptions
from megatron_lite.backends.language_model import Choose, LanguageModel, end_tokens
from megatron_lite.formats.hf.continued import trained_length
from megatron_lite.formats.source import ModelSource
from megatron_lite.model.blocks.own_spec import differs, fingerprint, probe_blocks
from megatron_lite.model.decoder import Decoder
from megatron_lite.model.kv_cache import KeyValueCache
from megatron_lite.runtime.errors import UserError


class NativeLanguageModel(LanguageModel):
    def logits(self, tokens: Tensor) -> Tensor:
        return self.network.logits(tokens)

    def as_trained(self) -> Decoder:
        return self.network

    def extend(self, inputs: list[list[int]], steps: int, choose: Choose) -> None:
        tokens, real = self._padded(inputs, left=True)
        cache = KeyValueCache((1 - real).sum(-1))
        rows = list(range(len(inputs)))
        for _ in range(steps):
            chosen, going_on = choose(
                rows, self.network.logits(tokens, cache, last_only=True)[:, -1]
            )
            if not going_on:
                return
            if going_on != rows:
                kept = torch.tensor([rows.index(row) for row in going_on], device=self.device)
                cache.keep(kept)
                chosen, rows = chosen[kept], going_on
            tokens = chosen[:, None]


def load_decoder(source: ModelSource, options: LoadOptions) -> LanguageModel:
    # Multi-token prediction's layers only serve training.
    config = replace(options.architecture or source.model_config, mtp_num_layers=0)
    trained_with = source.progress.fingerprints if source.progress else {}
    for block, layers in probe_blocks(source.model_config).items():
        if block in trained_with and differs(trained_with[block], fingerprint(layers)):
            raise UserError(
                f"{block} computes something else than it did when {source.description} was "
                "trained. Restore the script."
            )
    tokenizer = options.tokenizer_for(source)
    details = source.hub_details()
    generation = details.generation_config or details.config or {}  # as transformers
    return NativeLanguageModel(
        source.description,
        Decoder(config).load(source.weight, options.dtype, options.device),
        tokenizer,
        options.device,
        config.vocab_size,
        trained_length(config),
        end_tokens(tokenizer, generation.get("eos_token_id")),
    )
