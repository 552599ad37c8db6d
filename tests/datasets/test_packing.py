import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.data.batch import IGNORED
from megatron_lite.data.indexed.file import IndexedFile, IndexedWriter
from megatron_lite.datasets.packing import PackedExamples, ResumeRules, pack
from megatron_lite.preprocess.example_store import ExampleSet
from megatron_lite.runtime.errors import UserError


def example_set(folder, count=60, name="a"):
    """Example n is 100n, 100n + 1, ...: two tokens of prompt, an answer, and one of tail."""
    answers = 1 + np.arange(count) % 9
    with (
        IndexedWriter(folder / f"{name}-tokens", np.int32) as tokens,
        IndexedWriter(folder / f"{name}-mask", np.uint8) as mask,
    ):
        for number, answer in enumerate(answers):
            tokens.add_document(100 * (number + 1) + np.arange(answer + 3))
            mask.add_document([0, 0, *[1] * answer, 0])
    files = [IndexedFile(folder / f"{name}-{part}") for part in ("tokens", "mask")]
    return ExampleSet(name, *files, np.arange(count), answers + 1, answers.sum(), f"{name}{count}")


def rows_of(stream, samples):
    batch = stream.batch(samples)
    return [tuple(row[(row > 0) & (row % 100 == 0)] // 100) for row in batch.tokens]


@given(st.lists(st.integers(1, 20), min_size=1, max_size=80))
def test_rows_never_overflow_and_no_two_could_be_one(sizes):
    sizes = np.array(sizes)
    filled = np.sort(np.bincount(pack(sizes, 20), sizes))
    assert filled[0] > 0 and filled[-1] <= 20
    assert len(filled) == 1 or filled[0] + filled[1] > 20


def test_each_epoch_holds_each_example_once_in_new_company(tmp_path):
    stream = PackedExamples([example_set(tmp_path)], 32, seed=1)
    rows = stream.samples_per_epoch
    assert rows <= 12  # 351 tokens in rows of 32: the best possible is 11
    first, second = rows_of(stream, range(rows)), rows_of(stream, range(rows, 2 * rows))
    for epoch in (first, second):
        assert sorted(n for row in epoch for n in row) == list(range(1, 61))
    assert set(first) != set(second)
    assert stream.batch(range(rows)).examples == 60


def test_a_row_depends_on_its_number_and_the_seed_alone(tmp_path):
    sets = [example_set(tmp_path)]
    together = rows_of(PackedExamples(sets, 32, seed=1), range(30))
    stream = PackedExamples(sets, 32, seed=1)
    assert [rows_of(stream, range(n, n + 1))[0] for n in reversed(range(30))] == together[::-1]
    assert rows_of(PackedExamples(sets, 32, seed=2), range(30)) != together


def test_labels_positions_and_documents_keep_examples_apart(tmp_path):
    batch = PackedExamples([example_set(tmp_path)], 32, seed=1).batch(range(12))
    real = batch.tokens > 0
    offsets = batch.tokens % 100
    assert np.array_equal(batch.positions[real], offsets[real])
    assert np.array_equal(batch.labels, np.where(offsets > 0, batch.tokens + 1, IGNORED))
    assert np.array_equal(batch.documents, np.cumsum(real & (offsets == 0), axis=1) - 1)


def test_without_packing_an_example_is_a_row_and_padding_is_trimmed(tmp_path):
    stream = PackedExamples([example_set(tmp_path)], 32, seed=1, packing=False)
    batch = stream.batch(range(60))
    assert (stream.samples_per_epoch, batch.tokens.shape, batch.documents) == (60, (60, 10), None)


def test_a_row_holds_one_source(tmp_path):
    stream = PackedExamples([example_set(tmp_path, 9), example_set(tmp_path, 3, "b")], 64, seed=1)
    counts = dict(
        zip(stream.batch(range(2)).corpora, map(len, rows_of(stream, range(2))), strict=True)
    )
    assert (stream.corpora, counts) == (("a", "b"), {0: 9, 1: 3})


def test_a_resume_goes_on_and_changed_data_starts_an_epoch(tmp_path, caplog):
    stream = PackedExamples([example_set(tmp_path)], 32, seed=1)
    assert rows_of(stream.resume(stream.state(7), 7), range(7, 20)) == rows_of(stream, range(7, 20))
    assert not caplog.text
    grown = PackedExamples([example_set(tmp_path, 70, "b")], 32, seed=1)
    with pytest.raises(UserError, match="--accept-changed-data"):
        grown.resume(stream.state(7), 7)
    grown.rules = ResumeRules(accept_changes=True)
    resumed = grown.resume(stream.state(7), 7)
    assert "new epoch" in caplog.text
    assert rows_of(resumed, range(7, 12)) == rows_of(grown, range(5))
    assert rows_of(grown.resume(resumed.state(9), 9), range(9, 12)) == rows_of(grown, range(2, 5))
    with pytest.raises(UserError, match="--finetune"):
        stream.resume({"kind": "blend"}, 7)
    with pytest.raises(UserError, match="newer"):
        stream.resume(stream.state(7) | {"version": 3}, 7)


def test_tokens_are_counted_without_padding(tmp_path):
    for packing in (True, False):
        stream = PackedExamples([example_set(tmp_path)], 32, seed=1, packing=packing)
        assert stream.token_count(range(3, 40)) == (stream.batch(range(3, 40)).tokens > 0).sum()
