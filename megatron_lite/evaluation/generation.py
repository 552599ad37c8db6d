"""Continue prompts, a batch at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from megatron_lite.backends.language_model import LanguageModel
from megatron_lite.evaluation.config import SamplingConfig
from megatron_lite.evaluation.prompts import Prompt, shared_length
from megatron_lite.runtime.errors import UserError
from megatron_lite.runtime.seeds import derive_seed


@dataclass
class Continuation:
    """One continuation of a prompt."""

    name: str  # with the seed, this decides its random numbers
    prompt: Prompt
    generator: torch.Generator
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    ended_by: Literal["end token", "stop text", "length"] | None = None
    forgotten: int = 0  # tokens at the start that have slid out of the model's context

    def visible_tokens(self, context: int | None) -> list[int]:
        tokens = [*self.prompt.tokens, *self.tokens]
        if context is not None and len(tokens) - self.forgotten > context:
            # A move empties the cache, so it leaves room for more than one further token.
            self.forgotten = len(tokens) - max(1, context * 3 // 4)
        return tokens[self.forgotten :]


@dataclass(frozen=True)
class Generator:
    model: LanguageModel
    config: SamplingConfig
    temperature: float

    def batches(self, prompts: dict[str, Prompt]) -> Iterator[list[Continuation]]:
        """Like lengths share a batch, and the longest go first so that memory fails early."""
        for prompt in prompts.values():
            self.model.check_tokens(prompt.tokens)
        names = sorted(prompts, key=lambda name: -len(prompts[name].tokens))
        for start in range(0, len(names), self.config.batch_size):
            batch = [
                Continuation(
                    name, prompts[name], seeded_generator(self.config.seed, name, self.model.device)
                )
                for name in names[start : start + self.config.batch_size]
            ]
            while unfinished := [sample for sample in batch if sample.ended_by is None]:
                self._extend(unfinished)
            yield batch

    def _extend(self, samples: Sequence[Continuation]) -> None:
        """Add tokens until every sample has ended, or the longest fills the context."""
        context = self.model.context
        steps = self.config.max_new_tokens
        if self.model.encoder_decoder:
            inputs = [list(sample.prompt.tokens) for sample in samples]
            if context is not None and max(steps, *map(len, inputs)) > context:
                raise UserError(
                    f"This model reads and writes at most {context} tokens. "
                    "Shorten the prompt, or lower --max-new-tokens."
                )
        else:
            inputs = [sample.visible_tokens(context) for sample in samples]
            if context is not None:
                steps = min(steps, context - max(map(len, inputs)) + 1)

        def choose(rows: list[int], logits: Tensor) -> tuple[Tensor, list[int]]:
            # Models often have more rows than their tokenizer has tokens.
            logits = logits[:, : self.model.tokenizer.vocab_size].float()
            if not logits.amax(-1).isfinite().all():
                raise self.model.not_finite()
            generators = [samples[row].generator for row in rows]
            tokens = choose_tokens(logits, generators, self.temperature, self.config)
            for row, token in zip(rows, tokens.tolist(), strict=True):
                self._append(samples[row], token)
            return tokens, [row for row in rows if samples[row].ended_by is None]

        with torch.inference_mode():
            self.model.extend(inputs, steps, choose)

    def _append(self, sample: Continuation, token: int) -> None:
        if token in self.model.end_tokens or token in sample.prompt.end_tokens:
            sample.ended_by = "end token"
        else:
            sample.tokens.append(token)
            if len(sample.tokens) == self.config.max_new_tokens:
                sample.ended_by = "length"
        stop_texts = (*sample.prompt.stop_texts, *self.config.stop)
        if sample.ended_by or stop_texts:
            text = self._new_text(sample)
            if found := [text.index(stop) for stop in stop_texts if stop in text]:
                text, sample.ended_by = text[: min(found)], "stop text"
            sample.text = text.removeprefix(sample.prompt.held_back)

    def _new_text(self, sample: Continuation) -> str:
        if sample.prompt.decode_reply:
            return sample.prompt.decode_reply(sample.tokens)
        decode = self.model.tokenizer.decode
        # Decoded alone, the first new token would lose its leading space, and code its indentation.
        whole = decode([*sample.prompt.tokens, *sample.tokens])
        return whole[shared_length(decode(sample.prompt.tokens), whole) :]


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
