import itertools

from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.config.model import ModelConfig
from megatron_lite.parallel.stages import split_layers


@given(st.integers(4, 10), st.integers(1, 4), st.integers(1, 5000))
def test_no_other_split_has_a_faster_slowest_stage(layers, stages, vocabulary):
    width, length = 64, 32
    config = ModelConfig(layers, width, 4, vocabulary)
    layer, output = 12 * width**2 + 2 * width * length, vocabulary * width

    def slowest(counts):
        return max(*(count * layer for count in counts), counts[-1] * layer + output)

    split = split_layers(config, length, stages)
    assert [index for stage in split for index in stage] == list(range(layers))
    assert all(split[:-1])
    others = itertools.product(range(layers + 1), repeat=stages)
    assert slowest([len(s) for s in split]) == min(slowest(c) for c in others if sum(c) == layers)
