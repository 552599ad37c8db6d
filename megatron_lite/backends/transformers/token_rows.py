"""The tokens whose embedding rows a LoRA run trains beside its adapters."""

import itertools
import logging
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_lite.parallel.mesh import Mesh
from megatron_lite.runtime.errors import listed
from megatron_lite.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

# Rows that training never reached are zero, or near copies of each other. The bounds are relative
# to the row's norm and to a typical row's. ChatML's rows are 0.02 from another row in SmolLM2's
# base model, and 0.12 in its instruct model.
_SAME_ROW, _ZERO_ROW = 0.05, 1e-4
_ROWS_AT_ONCE = 4096
_ALONE = Mesh()


class Survey(NamedTuple):
    """Of an embedding or output layer. The surveys of the ranks' shares add up to that of all."""

    copies: Tensor  # [tokens asked about]: the rows that are like its own, which is one of them
    norms: Tensor  # [rows]
    mean: Tensor  # [width]


@torch.no_grad()
def survey(
    read: Callable[[slice], Tensor], rows: int, tokens: list[int], mesh: Mesh = _ALONE
) -> Survey:
    """Of this rank's share of a table. `read` gives a run of its rows."""
    first, last = (rows * (mesh.world.rank + n) // mesh.world.size for n in (0, 1))
    asked = torch.cat([read(slice(token, token + 1)).cpu().float() for token in [0, *tokens]])[1:]
    bounds = _SAME_ROW * asked.norm(dim=1, keepdim=True)
    sizes = len(tokens), rows, asked.shape[1]
    copies, norms, total = (torch.zeros(size, dtype=torch.float64) for size in sizes)
    for start in range(first, last, _ROWS_AT_ONCE):
        chunk = read(slice(start, min(start + _ROWS_AT_ONCE, last))).cpu().float()
        copies += (torch.cdist(asked, chunk) <= bounds).sum(dim=1)
        norms[start : start + len(chunk)] = chunk.norm(dim=1)
        total += chunk.sum(dim=0, dtype=torch.float64)
    return Survey(*(part.to(mesh.device) for part in (copies, norms, total / rows)))


class Candidates(NamedTuple):
    tokenizer: Tokenizer
    new: set[int]  # which are trained in any case
    used: list[int]  # Others are if need be: rows slow a step, and some servers refuse them.

    def to_train(self, surveys: Iterable[Survey]) -> list[int]:
        """With those that the model cannot tell from another token, which no adapter could mend."""
        tokens, pieces = set(self.new), self.tokenizer.pieces()
        for copies, norms, _ in surveys:
            is_untrained = (copies > 1) | (norms[self.used] <= _ZERO_ROW * norms.median())
            tokens.update(itertools.compress(self.used, is_untrained.tolist()))
        if tokens:
            logger.info(
                "The base has not learned %s, so those rows train beside the adapters.",
                listed(pieces[index] for index in sorted(tokens)),
            )
        return sorted(tokens)


def candidates(
    original: Tokenizer | None,
    tokenizer: Tokenizer,
    rows: int,
    asked: Collection[str],
    special: Collection[int],
) -> Candidates:
    """New tokens are the added ones, and ChatML's two if the model's own template lacks them."""
    new = set(range(min(original.vocab_size if original else rows, rows), tokenizer.vocab_size))
    old_template = str(original.as_json().hf_form()[1].get("chat_template")) if original else ""
    template = str(tokenizer.as_json().hf_form()[1].get("chat_template"))
    taught = {t for t in ("<|im_start|>", "<|im_end|>") if t in template and t not in old_template}
    pieces = tokenizer.pieces()
    new |= {index for index, piece in enumerate(pieces) if piece in taught}
    used = {*(special or [tokenizer.eod_id]), *(i for i, t in enumerate(pieces) if t in asked)}
    return Candidates(tokenizer, new, sorted(used - new))
