"""Choosing the next token from logits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_lite.evaluation.config import SamplingConfig
from megatron_lite.runtime.seeds import derive_seed


def seeded_generator(seed: int, name: str, device: torch.device) -> torch.Generator:
    """A random stream for one sample alone, so that its neighbours in a batch cannot change it."""
    return torch.Generator(device).manual_seed(derive_seed(seed, name))


def choose_tokens(
    logits: Tensor,  # [batch, vocab]
    generators: Sequence[torch.Generator],
    temperature: float,
    config: SamplingConfig,
) -> Tensor:
    if temperature == 0:
        return logits.argmax(-1)
    scores = (logits - logits.amax(-1, keepdim=True)) / temperature
    if config.top_k and config.top_k < scores.shape[-1]:
        lowest_kept = scores.topk(config.top_k).values[:, -1:]
        scores = scores.masked_fill(scores < lowest_kept, -torch.inf)
    if config.top_p < 1:
        ranked = scores.sort(descending=True).values
        last_kept = (ranked.softmax(-1).cumsum(-1) < config.top_p).sum(-1, keepdim=True)
        lowest_kept = ranked.gather(-1, last_kept.clamp(max=scores.shape[-1] - 1))
        scores = scores.masked_fill(scores < lowest_kept, -torch.inf)

    # Gumbel-max. Rounding, which varies with a batch's shape, changes its choice only at a near tie
    # of the top two; a draw from the cumulative sum would be moved by every token's rounding.
    uniform = torch.empty_like(scores)
    for row, generator in zip(uniform, generators, strict=True):
        row.uniform_(generator=generator)
    uniform.clamp_(min=1e-30)  # A draw of 0 would rule out a token, perhaps the only one left.
    return (scores - (-uniform.log()).log()).argmax(-1)
