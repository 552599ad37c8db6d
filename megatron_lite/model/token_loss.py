"""A user's loss terms. Each gives a value for each token, so no layout can change their mean."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.data.batch import IGNORED
from megatron_lite.model.blocks.own import with_part_of_gradient
from megatron_lite.model.kernels.linear import project
from megatron_lite.model.micro_batch import MicroBatch
from megatron_lite.model.objective import LossTerm, counted_tokens
from megatron_lite.model.probing import is_close, seeded_on_cpu, sketch
from megatron_lite.parallel.collectives import exchange
from megatron_lite.parallel.split import Split
from megatron_lite.runtime.errors import UserError
from megatron_lite.runtime.registry import registered

LOGITS_AT_A_TIME = 2**26
# Our own terms, and what else is logged as <name>_loss.
_TAKEN = ("next_token", "output_z", "router_z", "lm", "train", "valid", "test")


@dataclass(frozen=True)
class TokenLoss:
    """`function` maps fp32 values [tokens, width] and the labels [tokens] to losses [tokens].

    The values are the outputs of `layers`, which count from 0 or back from -1; or else the logits.
    """

    function: Callable[[Tensor, Tensor], Tensor]
    layers: Sequence[int] | None = None


LOSS_TERMS: dict[str, TokenLoss] = {}


class ChosenLoss:
    def __init__(self, text: str, config: ModelConfig) -> None:
        """`text` is a word of --loss-terms."""
        self.config, (self.name, _, number) = config, text.partition("=")
        loss = registered(LOSS_TERMS, "LOSS_TERMS", "--loss-terms", self.name)
        try:
            weight = float(number)
        except ValueError:
            weight = math.nan
        if not math.isfinite(weight):
            raise self._refusal(f"give its weight as a number, such as {self.name}=0.1.")
        is_ours = self.name.startswith("mtp_") or self.name.endswith("load_balancing")
        if is_ours or self.name in _TAKEN or not self.name.isidentifier():
            raise self._refusal("its name must be one word, and none that the log has. Rename it.")
        if not isinstance(loss, TokenLoss):
            raise self._refusal("register it as megatron_lite.TokenLoss(function).")
        count, layers = config.num_layers, loss.layers or ()
        if loss.layers is not None and not (layers and all(-count <= n < count for n in layers)):
            raise self._refusal(f"its layers must be among the model's, 0 to {count - 1}.")
        self.function, self.layers = loss.function, sorted({layer % count for layer in layers})
        uses = len(self.layers) or 1
        self.term = LossTerm(self.name, weight, lambda batch: uses * counted_tokens(batch))

    def probe(self) -> list[float]:
        """Its fingerprint. Refuses a function whose result would depend on how a batch is cut."""
        width = self.config.hidden_size if self.layers else self.config.vocab_size
        with seeded_on_cpu(0), torch.enable_grad():
            values = torch.randn(16, width, requires_grad=True)
            labels = torch.randint(self.config.vocab_size, (16,))
            losses = self.function(values.clone(), labels)
            if losses.shape != labels.shape:
                raise self._refusal(f"it must return [tokens], and returns {[*losses.shape]}.")
            parts = map(self.function, values.clone().split([5, 11]), labels.split([5, 11]))
            if not is_close(torch.cat(list(parts)), losses):
                raise self._refusal("a token's loss must be finite, and depend on it alone.")
        if _reaches_other_weights(losses, values):
            raise self._refusal("it has weights, which would be neither trained nor saved.")
        if self.term.weight and not losses.requires_grad:
            raise self._refusal(f"it has no gradient. To only log it, pass {self.name}=0.")
        return [*sketch(losses), *sketch(torch.tensor(self.layers))]

    def of_hidden(self, hidden: Tensor, batch: MicroBatch, split: Split) -> Tensor:
        """The sum over own tokens [batch, own seq, width], of those that have a label."""
        labels = batch.labels
        if batch.counted is not None:
            places = batch.tokens.numel() // split.context.size
            labels = labels.new_full((places,), IGNORED).index_copy(0, batch.counted, labels)
        labels = labels.view(len(hidden), split.sequence.size, -1)[:, split.sequence.rank].flatten()
        losses = self.function(hidden.flatten(0, 1).to(torch.float32, copy=True), labels.clamp(0))
        return self._trained(losses.float().where(labels != IGNORED, 0).sum())

    def of_logits(self, rows: Tensor, weight: Tensor, labels: Tensor, split: Split) -> Tensor:
        """The sum over [counted, width], a chunk at a time, whose logits are recomputed."""
        config, ranks = self.config, split.tensor

        def of_chunk(rows: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
            own = project(rows, weight)
            logits = exchange(own, ranks, forward="all_gather", backward="reduce_scatter")
            logits = logits[:, : config.vocab_size].float()
            if cap := config.final_logit_softcapping:
                logits = cap * (logits / cap).tanh()
            return with_part_of_gradient(self.function(logits, labels).float().sum(), ranks.size)

        size, total = max(1, LOGITS_AT_A_TIME // config.vocab_size), rows[:0].float().sum()
        for start in range(0, len(labels), size):
            chunk = rows[start : start + size], weight, labels[start : start + size]
            total = total + checkpoint(
                of_chunk, *chunk, use_reentrant=False, determinism_check="none"
            )
        return self._trained(total)

    def _trained(self, total: Tensor) -> Tensor:
        return total if self.term.weight else total.detach()

    def _refusal(self, fault: str) -> UserError:
        return UserError(f"--loss-terms {self.name}: {fault}")


def _reaches_other_weights(losses: Tensor, values: Tensor) -> bool:
    waiting, seen = [losses.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return any(getattr(node, "variable", values) is not values for node in seen)


def chosen_losses(texts: Iterable[str], config: ModelConfig) -> list[ChosenLoss]:
    """Of two weights for one term the later counts, so that a flag overrides a script's."""
    latest = {text.partition("=")[0]: text for text in texts}
    return [ChosenLoss(text, config) for text in latest.values()]
