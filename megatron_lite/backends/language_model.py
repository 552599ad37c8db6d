"""A model that is loaded for generation and scoring."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_lite.model.trainable import TrainableModel
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer import Tokenizer

# Takes the numbers of the unfinished rows and their logits, [rows, vocab]. Gives a token for each,
# and the numbers of the rows that still go on.
Choose = Callable[[list[int], Tensor], tuple[Tensor, list[int]]]


@dataclass(frozen=True)
class LanguageModel(ABC):
    name: str
    network: Any
    tokenizer: Tokenizer
    device: torch.device
    vocab_size: int
    context: int | None  # the most tokens that it can read, where there is a limit
    end_tokens: frozenset[int]
    encoder_decoder: bool = False

    @abstractmethod
    def logits(self, tokens: Tensor) -> Tensor:
        """[batch, seq] to [batch, seq, vocab]."""

    @abstractmethod
    def extend(self, inputs: list[list[int]], steps: int, choose: Choose) -> None:
        """Continue the inputs with what `choose` picks, until all have ended or for `steps`."""

    @abstractmethod
    def as_trained(self) -> TrainableModel:
        """The network as it scores a micro-batch in validation. It may then no longer generate."""

    def check_tokens(self, tokens: Iterable[int]) -> None:
        if (highest := max(tokens)) >= self.vocab_size:
            raise UserError(
                f"Token {highest} is beyond the {self.vocab_size} that {self.name} has: the text "
                "was tokenized for another model. Check --tokenizer-model."
            )

    def not_finite(self) -> UserError:
        in_fp16 = any(weight.dtype == torch.float16 for weight in self.network.parameters())
        advice = (
            "They may overflow in fp16: pass --dtype fp32."
            if in_fp16
            else "Its weights have diverged or are damaged: use an earlier checkpoint."
        )
        return UserError(f"{self.name} gives logits that are not finite. {advice}")

    def fingerprint(self) -> str:
        """Of some values from all over each weight, which any training changes."""
        digest = hashlib.sha256()
        for weight in self.network.parameters():
            values = weight.detach().flatten()[:: weight.numel() // 1000 | 1]
            digest.update(values.float().cpu().numpy().tobytes())
        return digest.hexdigest()[:16]

    def _padded(self, inputs: Sequence[list[int]], *, left: bool) -> tuple[Tensor, Tensor]:
        """The tokens, [batch, seq], and which of them are real."""
        width = max(map(len, inputs))
        tokens = torch.full((len(inputs), width), self.tokenizer.eod_id % self.vocab_size)
        real = torch.zeros_like(tokens)
        for row, given in enumerate(inputs):
            columns = slice(width - len(given), None) if left else slice(len(given))
            tokens[row, columns], real[row, columns] = torch.tensor(given), 1
        return tokens.to(self.device), real.to(self.device)


def end_tokens(tokenizer: Tokenizer, stated: int | list[int] | None) -> frozenset[int]:
    return frozenset([tokenizer.eod_id, *([stated] if isinstance(stated, int) else stated or [])])
