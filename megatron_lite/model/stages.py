"""Which layers each pipeline stage holds. Needs no torch."""

import bisect
import itertools

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.blocks.vocabulary_spec import head_spec
from megatron_lite.model.decoder_spec import layer_costs
from megatron_lite.model.spec import Setting


def split_layers(config: ModelConfig, seq_length: int, stages: int) -> list[range]:
    """The split whose slowest stage does the least work. The last also runs the output layer."""
    setting = Setting(seq_length)
    costs = [*layer_costs(config, setting), head_spec(config, setting).cost]
    # Attention's kernels reach about half of the linear products' rate.
    loads = (round(cost.linear_flops + 2 * cost.attention_flops) for cost in costs)
    totals = list(itertools.accumulate(loads, initial=0))

    bounds = [len(costs)]
    for left in range(stages, 1, -1):  # Later stages fill first: they hold fewer micro-batches.
        limit = _least_limit(totals, bounds[0], left)
        bounds.insert(0, max(_first_within(totals, bounds[0], limit), left - 1))
    return [range(*pair) for pair in itertools.pairwise([0, *bounds[:-1], config.num_layers])]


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
