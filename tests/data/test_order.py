"""The blend's promises, on orders that need no files."""

import itertools
import json
from collections import Counter
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from megatron_lite.data.blend.order import SampleOrder
from megatron_lite.data.blend.parts import BlendSource, FilePart
from megatron_lite.data.blend.resume import continue_order, order_state, read_state
from megatron_lite.data.blend.shares import ShareTree
from megatron_lite.data.blend.shuffle import shuffled

SEQ = 4
weight = st.one_of(st.integers(1, 9), st.integers(1, 10**12))
weights = st.lists(weight, min_size=1, max_size=40)


def sources(sizes, mix):
    """`mix` maps a file's number to its corpus and weight; file n holds sizes[n] samples."""
    total = sum(weight for _, weight in mix.values())
    return [
        BlendSource(
            FilePart(f"{n}-{n}-0", Path(f"/data/{n}"), range(sizes[n] * SEQ + 1)),
            f"corpus{corpus}",
            Fraction(weight, total),
        )
        for n, (corpus, weight) in mix.items()
    ]


def mixes(files):
    return st.dictionaries(
        st.integers(0, files - 1), st.tuples(st.integers(0, 4), weight), min_size=1
    )


def fibonacci(count):
    numbers = [1, 1]
    while len(numbers) < count:
        numbers.append(numbers[-1] + numbers[-2])
    return numbers


@given(weights, st.lists(st.integers(0, 10**13), max_size=30))
@example(fibonacci(40), list(range(10**6, 10**6 + 300)))
@example([10**9] + [1] * 300, [10**9 // 2, 10**9 - 1])
@example([1] * 257, [])
def test_every_corpus_is_within_two_samples_of_its_share(weights, far_prefixes):
    tree = ShareTree({str(n): weight} for n, weight in enumerate(weights))
    total = sum(weights)
    for prefix in [*range(150), *far_prefixes]:
        counts = tree.counts(prefix)
        assert sum(counts.values()) == prefix
        for n, weight in enumerate(weights):
            assert abs(counts[str(n)] * total - prefix * weight) < 1.7 * total


@given(weights, st.integers(0, 10**13))
def test_a_sample_is_the_next_one_of_its_file(weights, start):
    tree = ShareTree({str(n): weight} for n, weight in enumerate(weights))
    counts = tree.counts(start)
    for sample in range(start, start + 100):
        key, number = tree.locate(sample)
        assert number == counts[key]
        counts[key] += 1
    assert counts == tree.counts(start + 100)


@given(
    st.lists(st.integers(1, 30), min_size=8, max_size=8),
    st.lists(st.tuples(mixes(8), st.integers(0, 120)), min_size=1, max_size=5),
)
def test_promises_hold_across_mix_changes(sizes, stages):
    order, consumed, read = None, 0, []
    for mix, length in stages:
        items = sources(sizes, mix)
        today = SampleOrder.for_training(items, SEQ, seed=7)
        if order is not None:
            before = read_state(json.loads(json.dumps(order_state(order))))
            today = continue_order(before, today, consumed)
        order = today
        read += [order.locate(sample) for sample in range(consumed, consumed + length)]
        consumed += length

        shares, counts = Counter(), Counter()
        for item in items:
            shares[item.corpus] += item.share
        start = order.phases[-1].start
        for prefix, sample in enumerate(range(start, consumed), start=1):
            counts[order.locate(sample).corpus] += 1
            assert counts.keys() <= shares.keys()
            assert all(abs(counts[name] - prefix * share) < 2 for name, share in shares.items())

    def where(samples):
        return [(sample.part.prefix, sample.offset) for sample in samples]

    assert where(map(order.locate, range(consumed))) == where(read)
    for n, size in enumerate(sizes):
        offsets = [sample.offset for sample in read if sample.part.prefix.name == str(n)]
        # Nothing is repeated or skipped: the file is read as if it had been alone all along.
        alone = SampleOrder.for_training(sources(sizes, {n: (0, 1)}), SEQ, seed=7)
        assert offsets == [alone.locate(sample).offset for sample in range(len(offsets))]
        for start in range(0, len(offsets), size):
            epoch = offsets[start : start + size]
            assert len(set(epoch)) == len(epoch)
            assert set(epoch) <= set(range(0, size * SEQ, SEQ))


@given(mixes(8), st.integers(1, 200), st.integers(2, 50))
def test_the_same_mix_written_another_way_goes_on_unbroken(mix, consumed, scale):
    sizes = [11] * 8
    order = SampleOrder.for_training(sources(sizes, mix), SEQ, 7)
    rewritten = {n: (9 - corpus, scale * weight) for n, (corpus, weight) in reversed(mix.items())}
    today = SampleOrder.for_training(sources(sizes, rewritten), SEQ, 7)
    resumed = continue_order(order, today, consumed)
    assert len(resumed.phases) == 1
    for sample in range(consumed, consumed + 50):
        assert resumed.locate(sample).part == order.locate(sample).part
        assert resumed.locate(sample).offset == order.locate(sample).offset


@pytest.mark.parametrize("size", [*range(1, 20), 63, 64, 65, 257, 1000])
def test_each_epoch_is_a_new_permutation(size):
    epochs = [[shuffled(e * size + n, size, "key") for n in range(size)] for e in range(6)]
    assert all(sorted(epoch) == list(range(size)) for epoch in epochs)
    assert size == 1 or all(first != second for first, second in itertools.pairwise(epochs))


def test_the_shuffle_looks_random():
    size = 5000
    first, second, other = (
        np.array([shuffled(start + n, size, key) for n in range(size)])
        for start, key in ((0, "a"), (size, "a"), (0, "b"))
    )
    for pair in (
        (first, np.arange(size)),
        (first, second),
        (first, other),
        (first[1:], first[:-1]),
    ):
        assert abs(np.corrcoef(*pair)[0, 1]) < 4 / size**0.5
    # A random permutation has about size * (1 - 1/e) different steps; a strided one has few.
    assert len(set(np.diff(first) % size)) > 0.6 * size


def test_the_order_of_saved_runs_never_changes():
    assert [shuffled(n, 10**12, "1234/key") for n in range(3)] == [
        571002738487,
        268149085693,
        696034943037,
    ]
    tree = ShareTree([{"a": 5, "b": 2}, {"c": 3}, {"d": 3}])
    assert "".join(tree.locate(n)[0] for n in range(13)) == "acbdacadacbda"


@given(st.lists(st.integers(1, 30), min_size=1, max_size=8))
def test_validation_repeats_nothing_and_takes_from_files_by_their_size(sizes):
    parts = [item.part for item in sources(sizes, dict.fromkeys(range(len(sizes)), (0, 1)))]
    order, total = SampleOrder.for_evaluation("web", parts, SEQ), sum(sizes)
    samples = [order.locate(sample) for sample in range(total)]
    assert len({(sample.part.key, sample.offset) for sample in samples}) == total
    assert all(sample.offset + SEQ < sample.part.tokens.stop for sample in samples)
    counts = Counter(sample.part.key for sample in samples[: total // 3])
    for part, size in zip(parts, sizes, strict=True):
        assert abs(counts[part.key] - total // 3 * size / total) < 1.7
