"""What Megatron's flags say about the stages of a pipeline.

A pipeline of P ranks with V chunks each has P x V stages, and stage s is on rank s % P.
"""

import functools
import re
from collections.abc import Iterator

from megatron_lite.config.options import as_typed, flag
from megatron_lite.config.train import TrainConfig
from megatron_lite.runtime.errors import UserError

CHUNKS, LAYOUT = "num_virtual_stages_per_pipeline_rank", "pipeline_model_parallel_layout"
_PER_STAGE = "num_layers_per_virtual_pipeline_stage"
_GROUP = "microbatch_group_size_per_virtual_pipeline_stage"
_ENDS = ("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers")
_ACCOUNTED = ("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split")
STAGE_OPTIONS = (CHUNKS, _PER_STAGE, LAYOUT, *_ENDS, *_ACCOUNTED, _GROUP)
_EXCLUDED = {
    LAYOUT: (CHUNKS, _PER_STAGE, *_ENDS, *_ACCOUNTED),
    _PER_STAGE: (CHUNKS, *_ENDS),
    **dict.fromkeys(_ENDS, _ACCOUNTED),
}
ALTERNATIVES = [(name, other) for name, others in _EXCLUDED.items() for other in others]
LONGEST_LAYOUT = 100_000  # characters, once its repetitions are written out


def given_stage_options(config: TrainConfig) -> list[str]:
    values = vars(config.parallel)
    return [
        name for name in STAGE_OPTIONS if values[name] is not None and values[name] is not False
    ]


def chunk_count(config: TrainConfig) -> int:
    """The stages on each pipeline rank. With more than one, the schedule is interleaved."""
    layout = config.parallel
    ranks = layout.pipeline_model_parallel_size
    if layout.pipeline_model_parallel_layout is not None:
        return len(parse_layout(layout.pipeline_model_parallel_layout)) // ranks
    if layout.num_layers_per_virtual_pipeline_stage:
        return _units(config) // (ranks * layout.num_layers_per_virtual_pipeline_stage)
    return layout.num_virtual_stages_per_pipeline_rank or 1


def given_split(config: TrainConfig) -> list[int] | None:
    """The number of layers in each stage, or None if the flags leave that to us."""
    layout, given = config.parallel, set(given_stage_options(config))
    ranks, chunks = layout.pipeline_model_parallel_size, chunk_count(config)
    if layout.pipeline_model_parallel_layout is not None:
        return [stage.count("t") for stage in parse_layout(layout.pipeline_model_parallel_layout)]
    if given & {*_ENDS}:
        first, last = ([getattr(layout, name)] if name in given else [] for name in _ENDS)
        middle = spread(config.model.num_layers - sum(first + last), ranks - len(first + last))
        by_rank = [spread(layers, chunks) for layers in first + middle + last]
        return [layers[chunk] for chunk in range(chunks) for layers in by_rank]
    if given & {_PER_STAGE, *_ACCOUNTED}:
        counts = [_units(config) // (ranks * chunks)] * (ranks * chunks)
        counts[0] -= layout.account_for_embedding_in_pipeline_split
        counts[-1] -= layout.account_for_loss_in_pipeline_split
        return counts
    return None


def multi_token_stage(config: TrainConfig) -> int:
    """The stage that ends with multi-token prediction's layers: the last, or a layout's choice."""
    text = config.parallel.pipeline_model_parallel_layout or ""
    named = (index for index, stage in enumerate(parse_layout(text)) if "m" in stage)
    return next(named, config.parallel.pipeline_model_parallel_size * chunk_count(config) - 1)


def embedding_ranks(config: TrainConfig) -> list[int]:
    """The pipeline ranks that hold the word embedding, and so add up its gradient."""
    model, ranks = config.model, config.parallel.pipeline_model_parallel_size
    multi_token = multi_token_stage(config) % ranks if model.mtp_num_layers else 0
    return sorted({0, multi_token, ranks - 1 if model.tied else 0})


def spread(total: int, parts: int) -> list[int]:
    """As evenly as can be, with the larger parts last."""
    return [(total + index) // parts for index in range(parts)]


@functools.lru_cache(maxsize=4)
def parse_layout(text: str) -> list[str]:
    """Each stage's letters: `Et*2|(t|)*2,mL` is `["Ett", "t", "t", "mL"]`."""
    room = LONGEST_LAYOUT

    def repeated(match: re.Match[str]) -> str:
        nonlocal room
        room -= len(match[1]) * int(match[2][:9])
        if room < 0:
            raise UserError(f"{flag(LAYOUT)} repeats to more than {LONGEST_LAYOUT:,} characters.")
        return match[1] * int(match[2])

    letters = re.sub(r"[,\s]", "", text)
    for pattern in (r"\(([^()]+)\)\*0*(\d+)", r"([EtmL|])\*0*(\d+)"):
        letters = re.sub(pattern, repeated, letters)
    if stray := re.search(r"[^EtmL|]", letters):
        raise UserError(
            f"{flag(LAYOUT)} has a stray {stray[0]!r}. It takes E (embedding), t (layer), m "
            "(multi-token prediction) and L (loss), | between stages, and repeats such as t*3 "
            "or (tt|)*3."
        )
    return letters.split("|")


def pipeline_faults(config: TrainConfig) -> Iterator[str]:
    layout, layers, given = config.parallel, config.model.num_layers, given_stage_options(config)
    ranks = layout.pipeline_model_parallel_size
    size = as_typed("pipeline_model_parallel_size", ranks)
    if not layers:  # Another check asks for it.
        return
    if fault := next(_flag_faults(config, given, size), None):
        yield fault
        return
    chunks, group = chunk_count(config), layout.microbatch_group_size_per_virtual_pipeline_stage
    if chunks > 1 and ranks == 1:
        yield f"{flag(given[0])} gives {chunks} virtual stages, but {size} is no pipeline."
    elif ranks * chunks > layers + (chunks > 1) and given_split(config) is None:
        each = f" x {as_typed(CHUNKS, chunks)}" * (chunks > 1)
        yield f"{size}{each} is more stages than --num-layers {layers}."
    if group and chunks == 1:
        yield f"{flag(_GROUP)} does nothing with one virtual stage on each rank."
    elif group and group < ranks:
        yield f"{as_typed(_GROUP, group)} must be at least {size}."


def _flag_faults(config: TrainConfig, given: list[str], size: str) -> Iterator[str]:
    """Only the first is sure to be meaningful."""
    layout, layers = config.parallel, config.model.num_layers
    ranks = layout.pipeline_model_parallel_size
    for name in given:
        for other in (other for other in _EXCLUDED.get(name, ()) if other in given):
            yield f"{flag(name)} and {flag(other)} exclude each other."
    if layout.pipeline_model_parallel_layout is not None:
        yield from _layout_faults(config, layout.pipeline_model_parallel_layout, size)
    elif ends := {name: getattr(layout, name) for name in _ENDS if name in given}:
        left, middle = layers - sum(ends.values()), ranks - len(ends)
        if not 0 <= middle <= left or (left and not middle):
            typed = " and ".join(as_typed(*end) for end in ends.items())
            yield (
                f"With {size}, {typed} would leave {left} of --num-layers {layers} to "
                f"{max(middle, 0)} other ranks."
            )
    elif {_PER_STAGE, *_ACCOUNTED} & {*given}:
        name = _PER_STAGE if _PER_STAGE in given else CHUNKS
        factor = getattr(layout, name)
        if _units(config) % (ranks * (factor or 1)):
            added = "".join(f" + 1 for {flag(name)}" for name in _ACCOUNTED if name in given)
            each = f" x {as_typed(name, factor)}" if factor else ""
            yield f"{size}{each} must divide --num-layers {layers}{added}."


def _layout_faults(config: TrainConfig, text: str, size: str) -> Iterator[str]:
    try:
        stages = parse_layout(text)
    except UserError as error:
        yield str(error)
        return
    letters, model = "".join(stages), config.model
    if not (re.fullmatch("Et*m*L", letters) and "E" in stages[0] and "L" in stages[-1]):
        yield f"{flag(LAYOUT)} must have E first, then each t, then each m, and L last."
    for letter, name in (("t", "num_layers"), ("m", "mtp_num_layers")):
        if (found := letters.count(letter)) != (wanted := getattr(model, name) or 0):
            yield f"{flag(LAYOUT)} has {letter} {found} times, not {as_typed(name, wanted)}."
    ranks = config.parallel.pipeline_model_parallel_size
    if sum("m" in stage for stage in stages) > 1 or "m" in "".join(stages[:-ranks]):
        yield f"{flag(LAYOUT)} must have every m in one stage, among the last {ranks}."
    if len(stages) % ranks:
        yield f"{size} must divide the {len(stages)} stages of {flag(LAYOUT)}."


def _units(config: TrainConfig) -> int:
    """The layers, with the embedding and the loss where they are to count as one each."""
    return config.model.num_layers + sum(getattr(config.parallel, name) for name in _ACCOUNTED)
