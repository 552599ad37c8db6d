"""Fill-in-the-middle (Bavarian et al., 2022), in the forms and at the rates of Megatron-LM."""

from collections.abc import Iterator
from itertools import chain, pairwise
from random import Random

import numpy as np
from numpy.typing import NDArray

from megatron_lite.config.options import flag
from megatron_lite.config.sections.data import FimConfig
from megatron_lite.data.batch import Integers
from megatron_lite.runtime.errors import Problems
from megatron_lite.tokenizer import Tokenizer

Flags = NDArray[np.bool_]
_TOKEN_OPTIONS = (
    *(f"fim_{role}_token" for role in ("prefix", "middle", "suffix", "pad", "eod")),
    "fim_split_sample",
)


class FillInTheMiddle:
    """It draws only with `Random.random`, whose sequence is the same in every Python."""

    def __init__(self, config: FimConfig, tokenizer: Tokenizer) -> None:
        self._config, self._tokenizer = config, tokenizer
        *marks, self.pad_id, eod, self._separator = _token_ids(config, tokenizer)
        self._prefix, self._middle, self._suffix = marks
        self.eod_id, self._closing = tokenizer.eod_id, (tokenizer.eod_id, eod)
        # SentencePiece starts every text with a space, so parts are encoded behind a newline.
        self._lead = "" if tokenizer.decode(tokenizer.encode("0") * 2) == "00" else "\n"
        self._lead_ids = tokenizer.encode(self._lead)

    def apply(self, ids: Integers, ends: Flags, seed: int) -> tuple[Integers, Flags]:
        """Each document's part of a sample is rearranged on its own. `ends` marks last tokens."""
        random, tokens = Random(seed), ids.tolist()
        stops = np.flatnonzero(ends | np.isin(ids, self._closing)) + 1
        result: list[int] = []
        last_tokens = []
        for start, stop in pairwise(sorted({0, *stops.tolist(), len(tokens)})):
            last = stop - (tokens[stop - 1] in self._closing)
            first = min(last, start + (tokens[start] == self._tokenizer.bos_id))
            result += tokens[start:first]
            result += self._document(tokens[first:last], random)
            result += tokens[last:stop]
            if ends[stop - 1]:
                last_tokens.append(len(result) - 1)
        new_ends = np.zeros(len(result), bool)
        new_ends[last_tokens] = True
        return np.array(result, np.int64), new_ends

    def _document(self, tokens: list[int], random: Random) -> Iterator[int]:
        if random.random() >= self._config.fim_rate:
            yield from tokens
            return
        breaks = [place for place, token in enumerate(tokens) if token == self._separator]
        for before, stop in pairwise([-1, *breaks, len(tokens)]):
            fragment = tokens[before + 1 : stop]
            is_chosen = not breaks or random.random() < (self._config.fim_fragment_rate or 0)
            yield from self._rearranged(fragment, random) if fragment and is_chosen else fragment
            yield from tokens[stop : stop + 1]

    def _rearranged(self, tokens: list[int], random: Random) -> list[int]:
        spared = self._config.fim_no_prefix
        if spared is not None and self._tokenizer.decode(tokens).startswith(spared):
            return tokens
        prefix, middle, suffix = self._cut(tokens, sorted([random.random(), random.random()]))
        if random.random() < self._config.fim_spm_rate:
            return [self._prefix, self._suffix, *suffix, self._middle, *prefix, *middle]
        return [self._prefix, *prefix, self._suffix, *suffix, self._middle, *middle]

    def _cut(self, tokens: list[int], shares: list[float]) -> list[list[int]]:
        """Between characters, so that the model learns to go on from half a word. Where the way
        through text would lose something, such as a control token, between tokens.
        """

        def thirds(length: int) -> list[slice]:
            bounds = [0, *(int(share * (length + 1)) for share in shares), length]
            return [slice(*pair) for pair in pairwise(bounds)]

        tokenizer, skipped = self._tokenizer, len(self._lead_ids)
        text = tokenizer.decode([*self._lead_ids, *tokens]).removeprefix(self._lead)
        texts = [self._lead + text[place] for place in (slice(None), *thirds(len(text)))]
        whole, *parts = (ids[skipped:] for ids in tokenizer.encode_batch(texts))
        if whole == tokens and tokenizer.decode([*self._lead_ids, *chain(*parts)]) == texts[0]:
            return parts
        return [tokens[place] for place in thirds(len(tokens))]


def _token_ids(config: FimConfig, tokenizer: Tokenizer) -> list[int]:
    """Of `_TOKEN_OPTIONS`, with -1 for one that is not given."""
    pieces, problems = tokenizer.pieces(), Problems()
    known = {piece: id_ for id_, piece in enumerate(pieces) if piece is not None}
    tokens = [getattr(config, name) for name in _TOKEN_OPTIONS]
    for name, token in zip(_TOKEN_OPTIONS, tokens, strict=True):
        if token is not None and token not in known:
            fix = "Name one of its tokens, or pass it as --add-tokens to `preprocess` and `train`."
            if name == "fim_eod_token":
                fix = f"Its documents end with {pieces[tokenizer.eod_id]}."
            problems.add(f"{flag(name)} {token} is no token of {tokenizer.name}. {fix}")
    if len({*tokens[:3], config.fim_eod_token}) < 4:
        problems.add("The --fim-*-token of prefix, middle, suffix and EOD must all differ.")
    problems.raise_if_any()
    return [known.get(token, -1) for token in tokens]
