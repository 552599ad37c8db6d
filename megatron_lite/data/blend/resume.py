"""Saving a sample order, and going on from it with today's files and weights."""

import itertools
import logging
from collections import deque
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron_lite.data.blend.order import Mix, Phase, SampleOrder
from megatron_lite.data.blend.parts import FilePart
from megatron_lite.runtime.errors import Problems, UserError, counted
from megatron_lite.runtime.table import cut_short

logger = logging.getLogger(__name__)
STATE_VERSION = 2  # Version 1 has no file sizes, and nothing on what is held out.
START_AFRESH = "To start a new run from these weights, pass --finetune and another --save."


def order_state(order: SampleOrder) -> dict[str, Any]:
    """Each file's position follows from the phases, so the state is the same at every step."""
    numbers = {key: number for number, key in enumerate(order.parts)}
    return {
        "kind": "blend",
        "version": STATE_VERSION,
        "seq_length": order.seq_length,
        "seed": order.seed,
        # A string for each file or corpus keeps indented JSON short.
        "files": [f"{key} {part.tokens.stop} {part.prefix}" for key, part in order.parts.items()],
        "sizes": " ".join("{}:{}".format(*part.file_size) for part in order.parts.values()),
        "phases": [
            {
                "start": phase.start,
                "seq_length": phase.seq_length,
                "block": phase.block,
                "mix": {
                    corpus: " ".join(f"{numbers[key]}:{weight}" for key, weight in files.items())
                    for corpus, files in phase.mix.items()
                },
            }
            for phase in order.phases
        ],
    }


def read_state(state: dict[str, Any]) -> SampleOrder:
    if state.get("kind") != "blend":
        raise UserError(f"The checkpoint was trained on examples, not on text. {START_AFRESH}")
    if state["version"] > STATE_VERSION:
        raise UserError(
            f"The checkpoint's data position has version {state['version']}, and this "
            f"megatron_lite reads up to {STATE_VERSION}. Upgrade it."
        )
    fields = [line.split(" ", 2) for line in state["files"]]
    sizes = state["sizes"].split() if "sizes" in state else ["0:0"] * len(fields)
    parts = {}
    for (key, stop, prefix), size in zip(fields, sizes, strict=True):
        tokens, sequences = map(int, size.split(":"))
        parts[key] = FilePart(key, Path(prefix), range(int(stop)), (tokens, sequences))
    keys = list(parts)

    def weights(text: str) -> dict[str, int]:
        pairs = (pair.split(":") for pair in text.split())
        return {keys[int(number)]: int(weight) for number, weight in pairs}

    phases = tuple(
        Phase(
            phase["start"],
            {corpus: weights(text) for corpus, text in phase["mix"].items()},
            phase.get("seq_length", 0),
            phase.get("block", 0),
        )
        for phase in state["phases"]
    )
    return SampleOrder(state["seq_length"], state["seed"], parts, phases)


def continue_order(
    saved: SampleOrder, today: SampleOrder, consumed: int, *, starts_stage: bool = False
) -> SampleOrder:
    """`saved` for the first `consumed` samples, then today's mix from each file's position.

    Only the start of a recipe's stage may change the sequence length.
    """
    past = [phase for phase in saved.phases if phase.start < consumed]
    if not past:
        return replace(today, phases=(replace(today.phases[-1], start=consumed),))
    keys = _recognize(list(saved.parts.values()), list(today.parts.values()))
    parts = {keys[key]: replace(part, key=keys[key]) for key, part in today.parts.items()}
    mix = {
        corpus: {keys[key]: weight for key, weight in files.items()}
        for corpus, files in today.phases[-1].mix.items()
    }
    is_new_length = starts_stage and today.seq_length != saved.seq_length
    if is_new_length:
        past = [replace(phase, seq_length=saved.length_of(phase.start)) for phase in past]
        saved = replace(saved, seq_length=today.seq_length)
    _check_continuation(saved, replace(today, parts=parts))
    if _without_names(mix) == _without_names(past[-1].mix) and not is_new_length:
        past[-1] = replace(past[-1], mix=mix)
    else:
        past.append(Phase(consumed, mix, block=today.phases[-1].block))
    return replace(saved, parts=saved.parts | parts, phases=tuple(past))


def refuse_restarted_epochs(order: SampleOrder) -> None:
    """Of the files that the last phase reads at a length that their shuffle did not foresee."""
    today = order.phases[-1].corpus_of
    positions = {key: at for key, at in order.positions_at_starts[-1].items() if key in today}
    if cut := [key for key, at in positions.items() if at.block % order.seq_length]:
        block, others = positions[cut[0]].block, f" (as with {counted(len(cut) - 1, 'more file')})"
        raise UserError(
            f"{order.parts[cut[0]].prefix} was shuffled in blocks of {block:,} tokens before a "
            f"--seq-length of {order.seq_length:,} was planned{others * (len(cut) > 1)}. Its epoch "
            f"would restart and repeat text. Choose a length that divides {block:,}, or files that "
            "the run has not read, or give the stage `accept_changed_data: true`."
        )


def relocate(saved: SampleOrder, today: SampleOrder) -> SampleOrder:
    """`saved`, with today's paths for the files that today's order has too."""
    keys = _recognize(list(saved.parts.values()), list(today.parts.values()))
    paths = {keys[key]: part.prefix for key, part in today.parts.items()}
    parts = {key: replace(p, prefix=paths.get(key, p.prefix)) for key, p in saved.parts.items()}
    return replace(saved, parts=parts)


def _recognize(saved: list[FilePart], today: list[FilePart]) -> dict[str, str]:
    """For each of today's keys, the run's key of that file.

    Content decides. Among files of equal content, the longest common end of the paths does.
    """
    keys: dict[str, str] = {}
    unclaimed = {part.key: part for part in saved}
    for depth in range(max(len(part.prefix.parts) for part in today), -1, -1):
        candidates: dict[tuple[str, ...], deque[str]] = {}
        for part in unclaimed.values():
            candidates.setdefault(_signature(part, depth), deque()).append(part.key)
        for part in today:
            if part.key not in keys and (found := candidates.get(_signature(part, depth))):
                keys[part.key] = unclaimed.pop(found.popleft()).key
    taken = {part.key for part in saved}
    numbers = {part.content: itertools.count() for part in today}
    for part in today:
        if part.key not in keys:
            fresh = (f"{part.content}-{number}" for number in numbers[part.content])
            keys[part.key] = next(key for key in fresh if key not in taken)
    return keys


def _signature(part: FilePart, depth: int) -> tuple[str, ...]:
    return (part.content, *part.prefix.parts[::-1][:depth])


def _without_names(mix: Mix) -> list[list[tuple[str, int]]]:
    return sorted(sorted(files.items()) for files in mix.values())


def _check_continuation(saved: SampleOrder, today: SampleOrder) -> None:
    problems = Problems()
    for flag, was, now in (
        ("--seq-length", saved.seq_length, today.seq_length),
        ("--seed", saved.seed, today.seed),
    ):
        if was != now:
            problems.add(
                f"{flag} is {now}, but the run's data order was made with {was}: samples would be "
                f"repeated and skipped. Pass {flag} {was}. {START_AFRESH}"
            )
    known = [(saved.parts[key], part) for key, part in today.parts.items() if key in saved.parts]
    if recut := [(old, new) for old, new in known if old.tokens != new.tokens]:
        old, new = recut[0]
        problems.add(
            f"--split, or a separate validation set, now trains on {len(new.tokens)} tokens of "
            f"{new.prefix}, but the run trained on {len(old.tokens)}: samples would be repeated, "
            f"or held-out tokens trained on. Split the data as before. {START_AFRESH}"
        )
    problems.raise_if_any()


def changes_mix(order: SampleOrder, consumed: int) -> bool:
    *before, last = order.phases
    return bool(before) and last.start == consumed and last.mix != before[-1].mix


def log_mix_change(saved: SampleOrder, order: SampleOrder, consumed: int) -> None:
    if not changes_mix(order, consumed):
        return
    before, after = order.phases[-2:]
    was, now = before.shares, after.shares
    lines = [
        f"  {corpus}: {was.get(corpus, 0):.2%} -> {now.get(corpus, 0):.2%}"
        for corpus in was | now
        if before.mix.get(corpus) != after.mix.get(corpus)
    ]
    continued = len(after.corpus_of.keys() & saved.parts.keys())
    dropped = len(before.corpus_of.keys() - after.corpus_of.keys())
    files = f"{continued} continued, {len(after.corpus_of) - continued} new, {dropped} dropped"
    title = f"The data mix changes at sample {after.start:,} (files: {files})."
    logger.info("\n".join([title, *cut_short(lines)]))
