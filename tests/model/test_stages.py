import itertools

from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.model.stages import split_layers


@given(st.integers(4, 10), st.integers(1, 4), st.integers(1, 5000), st.sets(st.integers(0, 9)))
def test_no_other_split_has_a_faster_slowest_stage(layers, stages, vocabulary, full):
    width, length, window = 64, 2048, 64
    windows = {"sliding_window": window, "full_attention_layers": tuple(full)}
    config = ModelConfig(layers, width, 4, vocabulary, make_vocab_size_divisible_by=1, **windows)
    keys_seen = [length / 2 if index in full else 63 for index in range(layers)]
    loads = [12 * width**2 + 4 * width * keys for keys in keys_seen] + [vocabulary * width]

    def slowest(cuts):
        return max(sum(loads[a:b]) for a, b in itertools.pairwise([0, *cuts, layers + 1]))

    split = split_layers(config, length, stages)
    assert [index for stage in split for index in stage] == list(range(layers))
    assert len(split) == stages and all(split[:-1])
    others = itertools.combinations(range(1, layers + 1), stages - 1)
    assert slowest([stage.start for stage in split[1:]]) == min(map(slowest, others))


def test_equal_layers_are_spread_evenly_with_the_rest_on_later_stages():
    split = split_layers(ModelConfig(10, 1024, 4, 128), 32, 4)
    assert [len(stage) for stage in split] == [2, 3, 3, 2]


@given(st.integers(8, 40), st.integers(2, 4), st.integers(2, 3), st.integers(1, 5000))
def test_chunks_divide_each_ranks_balanced_share(layers, ranks, chunks, vocabulary):
    config = ModelConfig(layers, 64, 4, vocabulary)
    split = split_layers(config, 32, ranks, chunks)
    assert [index for stage in split for index in stage] == list(range(layers))
    by_rank = [[len(stage) for stage in split[rank::ranks]] for rank in range(ranks)]
    assert [*map(sum, by_rank)] == [*map(len, split_layers(config, 32, ranks))]
    assert all(max(own) - min(own) <= 1 for own in by_rank[:-1])
