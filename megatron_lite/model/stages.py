"""Which layers each pipeline stage holds. Needs no torch."""

import bisect
import functools
import itertools

from megatron_lite.config.pipeline_split import chunk_count, given_split
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.config.train import TrainConfig
from megatron_lite.model.blocks.vocabulary_spec import head_spec
from megatron_lite.model.decoder_spec import layer_costs, multi_token_cost
from megatron_lite.model.spec import Setting


def stage_layers(config: TrainConfig) -> list[range]:
    """By stage. Pipeline rank r of P holds `[r::P]`."""
    if (counts := given_split(config)) is not None:
        return _runs(counts)
    ranks = config.parallel.pipeline_model_parallel_size
    return split_layers(config.model, config.batch.seq_length, ranks, chunk_count(config))


@functools.lru_cache(maxsize=256)
def split_layers(config: ModelConfig, seq_length: int, ranks: int, chunks: int = 1) -> list[range]:
    """The split whose slowest rank does the least work. The last also runs what follows."""
    setting = Setting(seq_length)
    head = head_spec(config, setting).cost
    further = [multi_token_cost(config, setting) + head] * config.mtp_num_layers
    costs = [*layer_costs(config, setting), sum(further, head)]
    # Attention's kernels reach about half of the linear products' rate.
    loads = [round(cost.linear_flops + 2 * cost.attention_flops) for cost in costs]
    totals = list(itertools.accumulate(loads, initial=0))

    bounds = [len(costs)]
    for left in range(ranks, 1, -1):  # Later stages fill first: they hold fewer micro-batches.
        limit = _least_limit(totals, bounds[0], left)
        bounds.insert(0, max(_first_within(totals, bounds[0], limit), left - 1))

    counts = [0] * (ranks * chunks)
    filled = [*counts[1:], loads[-1]]
    for rank, run in enumerate(itertools.pairwise([0, *bounds[:-1], config.num_layers])):
        for layer in range(*run):  # A rank's share goes, layer by layer, to its lightest chunk.
            stage = min(range(rank, len(counts), ranks), key=filled.__getitem__)
            counts[stage] += 1
            filled[stage] += loads[layer]
    return _runs(counts)


def _runs(counts: list[int]) -> list[range]:
    return [range(*pair) for pair in itertools.pairwise(itertools.accumulate(counts, initial=0))]


def _first_within(totals: list[int], stop: int, limit: int) -> int:
    """Where the longest run of blocks starts that ends at `stop` and keeps to the limit."""
    return bisect.bisect_left(totals, totals[stop] - limit)


def _least_limit(totals: list[int], stop: int, stages: int) -> int:
    def suffices(limit: int) -> bool:
        start = stop
        for _ in range(stages):
            start = _first_within(totals, start, limit)
        return start == 0

    return bisect.bisect_left(range(totals[stop]), True, key=suffices)
