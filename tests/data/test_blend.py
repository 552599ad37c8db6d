"""Streams over real files: splits, masks, resuming, and scale."""

import os
import resource
import shutil
import struct
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite import UserError
from megatron_lite.config.sections.tokenizer import TokenizerConfig
from megatron_lite.data.batch import IGNORED
from megatron_lite.data.indexed.file import IndexedWriter, Sidecar
from megatron_lite.data.loader import prefetch
from megatron_lite.tokenizer import ByteTokenizer, load_tokenizer
from tests.data.numbered import (
    FILE_STRIDE,
    all_tokens,
    open_flags,
    places,
    saved,
    scored_places,
    write_numbered,
)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "megatron_lite")
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate("abc"):
        write_numbered(tmp_path / name, number, [10] * 20)


def train(data_path, **values):
    return open_flags(data_path=data_path, **{"split": "8,1,1"} | values).train


def offsets_in(file, read):
    return [offset for number, offset in read if number == file]


def test_labels_are_the_next_tokens():
    batch = train("1 a x 1 b y").batch(range(30))
    assert np.array_equal(batch.tokens, batch.tokens[:, :1] + np.arange(4))
    assert np.array_equal(batch.labels, batch.tokens + 1)
    assert np.array_equal(batch.corpora, batch.tokens[:, 0] // FILE_STRIDE)
    assert batch.positions is None and batch.documents is None


def test_the_seed_orders_training_but_not_validation():
    first, again, other = (open_flags(data_path="a", split="1,1", seed=s) for s in (1, 1, 2))
    assert places(first.train, range(20)) == places(again.train, range(20))
    assert places(first.train, range(20)) != places(other.train, range(20))
    assert scored_places(first.valid) == scored_places(other.valid)


@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=30),
    st.tuples(st.integers(6, 20), st.integers(1, 3), st.integers(0, 3)),
    st.integers(1, 9),
)
def test_no_held_out_token_is_trained_on(lengths, split, seq_length):
    with tempfile.TemporaryDirectory() as folder:
        prefix = write_numbered(Path(folder, "f"), 0, [60, *lengths, 60])
        split = ",".join(map(str, split))
        try:
            sets = open_flags(data_path=[str(prefix)], split=split, seq_length=seq_length)
        except UserError as error:
            assert "1 tokens for validation" in str(error)
            return
        trained, valid = all_tokens(sets.train), all_tokens(sets.valid)
        assert trained == set(range(len(trained)))
        assert 0 < min(valid) - max(trained) <= seq_length
        assert sets.test == () or max(valid) < min(all_tokens(sets.test))


@pytest.mark.parametrize(
    ("lengths", "split", "valid_start", "test_start"),
    [
        ([10] * 8 + [30, 50], "8,1,1", 80, 110),
        ([10] * 8 + [30, 50], "0.8/0.1/0.1", 80, 110),
        ([10] * 9 + [70], "50, 25, 25", 60, 80),  # 2.5 documents round to 2, as in Megatron
        ([160], "8,1,1", 128, 144),
        ([100, 50, 10], "8,1,1", 128, 144),
    ],
)
def test_split_by_documents_or_else_by_tokens(lengths, split, valid_start, test_start):
    write_numbered("f", 0, lengths)
    sets = open_flags(data_path="f", split=split, seq_length=1)
    assert all_tokens(sets.train) == set(range(valid_start))
    assert all_tokens(sets.valid) == set(range(valid_start, test_start))
    assert all_tokens(sets.test) == set(range(test_start, 160))


@pytest.mark.parametrize("split", ["", "0,1,1", "1,2,3,4", "a,b", "9,-1", "nan", "1,,1"])
def test_bad_splits(split):
    with pytest.raises(UserError, match="--split takes"):
        train("a", split=split)


def test_no_share_or_no_iterations_gives_no_stream():
    sets = open_flags(data_path="a", split="9,1")
    assert sets.valid and sets.test == ()
    without = open_flags(data_path="a", split="9,1", eval_iters=0)
    assert without.valid == () and all_tokens(without.train) == all_tokens(sets.train)
    assert open_flags(data_path="a", split="1,1", eval_iters=2).valid[0].samples == 8


def test_the_default_split_of_a_small_file_pads_one_sample(caplog):
    sets = open_flags(data_path="a", seq_length=16)
    assert sets.valid[0].samples == 1
    assert sets.valid[0].stream.batch(range(1)).labels.tolist() == [
        [*range(195, 200)] + [IGNORED] * 11
    ]
    assert sets.test == () and "no final test" in caplog.text


def test_files_that_are_too_small_say_what_to_pass():
    write_numbered("tiny", 5, [20])
    with pytest.raises(UserError, match="--split 90,10, or pass --eval-iters 0"):
        open_flags(data_path="tiny")
    with pytest.raises(UserError, match=r"tiny has 16 tokens for training.*--seq-length"):
        train("1 a 1 tiny", seq_length=16)


def test_a_short_file_leaves_its_share_to_its_corpus(caplog):
    write_numbered("tiny", 5, [20])
    read = places(train("1 a x 1 tiny x 2 b y", seq_length=16), range(40))
    assert (len(offsets_in(0, read)), len(offsets_in(1, read))) == (20, 20)
    assert "too short" in caplog.text


def test_separate_sets_are_not_split(caplog):
    paths = {"valid_data_path": ["1", "b"], "test_data_path": ["c"]}
    sets = open_flags(train_data_path=["a"], split="1,1", seq_length=1, **paths)
    for number, stream in enumerate([sets.train, sets.valid, sets.test]):
        assert all_tokens(stream) == {number * FILE_STRIDE + offset for offset in range(200)}
    assert "--split holds nothing out" in caplog.text


def test_a_copy_of_the_training_data_is_no_validation_set():
    write_numbered("copy", 0, [10] * 20)
    with pytest.raises(UserError, match=r"copy is for validation.*same tokens in .*a\."):
        open_flags(train_data_path=["a"], valid_data_path=["copy"])


def test_ways_to_name_the_data(caplog):
    expected = places(train("1 a 3 b"), range(20))
    Path("words.txt").write_text("1 a\n3 b\n")
    assert places(train("", data_args_path="words.txt"), range(20)) == expected
    assert places(train("c", data_file_list="words.txt"), range(20)) == expected
    assert "--data-file-list wins" in caplog.text
    with pytest.raises(UserError, match="--data-path and --train-data-path each name"):
        train("a", train_data_path=["b"])
    with pytest.raises(UserError, match="There is no data"):
        train("")


def test_missing_truncated_and_foreign_files_are_reported_together():
    os.truncate("b.bin", 100)
    with IndexedWriter("foreign", "<u2", Sidecar("0123", "other.model", 300, None, None)) as writer:
        writer.add_document([1] * 50)
    with pytest.raises(UserError) as error:
        train("1 gone 1 b 1 foreign", tokenizer=ByteTokenizer(), valid_data_path=["lost"])
    for words in ("gone.bin", "lost.bin", "b.bin is truncated", "another tokenizer: other.model"):
        assert words in str(error.value)


def write_shards(sidecar, token):
    for number in range(30):
        with IndexedWriter(f"shards/{number:02}", "<u2", sidecar) as writer:
            writer.add_document([token] * (50 + number))


@pytest.mark.parametrize(
    ("sidecar", "message"),
    [
        (Sidecar("0123", "other.model", 999, None, None), "30 files, such as .*00, were made with"),
        (None, r"00\.bin has the token id 900 .* 30 files have such ids"),
    ],
)
def test_a_wrong_tokenizer_is_one_message_for_all_files(sidecar, message):
    write_shards(sidecar, 900)
    with pytest.raises(UserError, match=message) as error:
        train("shards/*", tokenizer=ByteTokenizer())
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(("token", "offset"), [(900, 3), (257, 1500), (-1, 1500)])
def test_a_token_beyond_the_vocabulary_is_named_with_its_file_and_offset(token, offset):
    ids = np.ones(5001, int)
    ids[offset] = token
    with IndexedWriter("bad", "<i4") as writer:
        writer.add_document(ids)
    with pytest.raises(UserError, match=rf"bad\.bin has the token id {token} at offset {offset},"):
        train("bad", split="1", seq_length=500, vocab_size=257).batch(range(10))


@pytest.mark.parametrize("flag", ["eod_mask_loss", "reset_position_ids", "reset_attention_mask"])
def test_document_masks(flag):
    tokenizer = ByteTokenizer()
    eod = tokenizer.eod_id
    with IndexedWriter("documents", "<u2") as writer:
        for ids in ([5, 6, eod], [eod], [7, 8, 9, eod], [3]):
            writer.add_document(ids)
    values = {"split": "1", "seq_length": 8, flag: True}
    batch = train("documents", tokenizer=tokenizer, **values).batch(range(1))
    labels = [6, eod, eod, 7, 8, 9, eod, 3]
    expected = {"labels": labels, "positions": None, "documents": None} | {
        "eod_mask_loss": {"labels": [6, eod, IGNORED, IGNORED, 8, 9, eod, IGNORED]},
        "reset_position_ids": {"positions": [0, 1, 2, 0, 0, 1, 2, 3]},
        "reset_attention_mask": {"documents": [0, 0, 0, 1, 2, 2, 2, 2]},
    }[flag]
    found = {name: getattr(batch, name) for name in expected}
    assert {name: x if x is None else x[0].tolist() for name, x in found.items()} == expected
    with pytest.raises(UserError, match="needs a tokenizer"):
        train("documents", **values)


@pytest.mark.parametrize("bos", [1, 256])  # 256 is the EOD id too, as with GPT-2.
@pytest.mark.parametrize("has_sidecar", [False, True])
def test_documents_without_eod_end_where_the_index_says(bos, has_sidecar):
    tokenizer = ByteTokenizer()
    sidecar = Sidecar(tokenizer.fingerprint, "bytes", 257, bos, None) if has_sidecar else None
    with IndexedWriter("documents", "<u2", sidecar) as writer:
        for ids in ([bos, 5, 6], [], [bos], [bos, 7, 8, 9], [bos, 3]):
            writer.add_document(ids)
    flags = {"eod_mask_loss": True, "reset_position_ids": True, "reset_attention_mask": True}
    batch = train("documents", tokenizer=tokenizer, split="1", seq_length=8, **flags).batch(
        range(1)
    )
    assert batch.labels.tolist() == [[5, 6, IGNORED, IGNORED, 7, 8, 9, IGNORED]]
    assert batch.positions.tolist() == [[0, 1, 2, 0, 0, 1, 2, 3]]
    assert batch.documents.tolist() == [[0, 0, 0, 1, 2, 2, 2, 2]]


def test_masks_keep_apart_documents_that_have_only_a_bos(reference_data):
    tokenizer = load_tokenizer(
        TokenizerConfig(tokenizer_model=str(reference_data / "llama2-tokenizer.model"))
    )
    prefix = str(reference_data / "inputs/bos-only")
    stream = train([prefix], tokenizer=tokenizer, seq_length=64, reset_attention_mask=True)
    batch = stream.batch(range(stream.samples_per_epoch))
    opens = batch.tokens[:, 1:] == tokenizer.bos_id
    assert opens.any() and np.array_equal(np.diff(batch.documents), opens)


def test_the_summary_counts_epochs_and_warns_above_four(caplog):
    stream = train("3 a web 1 b code")  # 39 samples each
    assert [line.split() for line in stream.summary(range(100, 156)).splitlines()[1:]] == [
        ["web", "75.00%", "1", "160", "168", "3.00"],
        ["code", "25.00%", "1", "160", "56", "1.00"],
    ]
    assert not caplog.records
    stream.summary(range(260))
    assert "more than 4 epochs over web (5.0)." in caplog.text


def test_moving_and_renaming_the_data_changes_nothing(caplog):
    stream = train("1 a 2 b")
    state, expected = saved(stream, 10), places(stream, range(100))
    Path("new home").mkdir()
    for old, new in (("a", "b"), ("b", "z")):
        for suffix in (".bin", ".idx"):
            shutil.move(old + suffix, f"new home/{new}{suffix}")
    moved = train(["1", "new home/b", "2", "new home/z"])
    assert places(moved, range(100)) == expected
    assert places(moved.resume(state, 10), range(100)) == expected
    assert not caplog.records


def test_two_files_with_one_name_are_not_confused():
    write_numbered("en/shard", 7, [10] * 20)
    write_numbered("de/shard", 8, [10] * 20)
    resumed = train("de/shard").resume(saved(train("en/shard"), 10), 10)
    assert places(resumed, range(10, 49)) == places(train("de/shard"), range(39))


def test_copies_keep_their_own_positions(caplog):
    for folder in ("old/x", "old/y"):
        write_numbered(f"{folder}/shard", 7, [10] * 20)
    first = train("1 old/x/shard x 3 old/y/shard y")
    assert "look like copies" in caplog.text
    read = [s.offset for s in map(first.order.locate, range(52)) if s.corpus == "y"]
    state = saved(first, 20)
    shutil.move("old", "new")
    assert offsets_in(7, places(train("new/y/shard").resume(state, 20), range(20, 44))) == read[15:]


def test_a_dropped_file_comes_back_at_its_place(caplog):
    stream, read = train("1 a 1 b"), []
    for start, mix in ((0, "1 a 1 b"), (20, "1 b 4 c"), (40, "3 a 1 c")):
        stream = train(mix).resume(saved(stream, start), start)
        read += places(stream, range(start, start + 20))
    for number, name in enumerate("abc"):
        offsets = offsets_in(number, read)
        assert offsets == offsets_in(number, places(train(name), range((25, 14, 21)[number])))
    assert places(stream, range(60)) == read
    assert "changes at sample 20" in caplog.text and "a: 50.00% -> 0.00%" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "Pass --seed 1234"),
        ({"seq_length": 8}, "Pass --seq-length 4"),
        ({"split": "1,1"}, "--split"),
        ({"split": "1"}, "--split"),
        ({"valid_data_path": ["c"]}, "separate validation set"),
    ],
)
def test_a_resume_that_cannot_keep_the_promises_is_refused(change, message):
    with pytest.raises(UserError, match=message) as error:
        train("a", **change).resume(saved(train("a"), 5), 5)
    assert "--finetune" in str(error.value)


def test_after_another_trainer_a_whole_epoch_follows():
    stream = train("a").resume(None, 1000)
    again = train("a").resume(saved(stream, 1010), 1010)
    assert places(again, range(1000, 1039)) == places(train("a"), range(39))
    with pytest.raises(UserError, match="another trainer"):
        again.batch(range(999, 1000))


def test_newer_and_foreign_states_are_refused():
    with pytest.raises(UserError, match="Upgrade"):
        train("a").resume(saved(train("a"), 5) | {"version": 99}, 5)
    with pytest.raises(UserError, match="--finetune"):
        train("a").resume({"version": 1, "kind": "examples"}, 5)


def write_by_hand(prefix, lengths):
    """A sparse uint16 pair, written without the project's writer."""
    count, starts = len(lengths), 2 * (np.cumsum(lengths) - lengths)
    arrays = np.array(lengths, "<i4"), starts.astype("<i8"), np.arange(count + 1, dtype="<i8")
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, count, count + 1)
    Path(f"{prefix}.idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))
    with open(f"{prefix}.bin", "wb") as file:
        file.truncate(2 * sum(lengths))


def test_offsets_beyond_32_bits():
    write_by_hand("huge", [2**31 - 1] * 3 + [5])
    with open("huge.bin", "r+b") as file:
        file.seek(-10, os.SEEK_END)
        file.write(np.arange(1, 6, dtype="<u2").tobytes())
    sets = open_flags(data_path="huge", split="3,1")
    assert sets.valid[0].stream.batch(range(1)).labels.tolist() == [[2, 3, 4, 5]]
    assert max(sets.train.order.locate(n).offset for n in range(10**12, 10**12 + 50)) > 2**32


def test_more_files_than_may_be_open():
    Path("many").mkdir()
    for number in range(1100):
        write_by_hand(f"many/{number}", [20 + number % 3])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, limits[1]), limits[1]))
    try:
        stream = train("many/*")
        assert len(stream.batch(range(2000)).tokens) == 2000
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(stream.order.counts(2000)) == 1100


def test_prefetch_keeps_order_and_raises_at_the_batch_that_fails():
    stream = train("a").resume(None, 10)
    ranges = [range(10, 13), range(20, 21), range(1), range(30, 31)]
    with prefetch(stream, ranges) as batches:
        for samples in ranges[:2]:
            assert np.array_equal(next(batches).tokens, stream.batch(samples).tokens)
        with pytest.raises(UserError, match="another trainer"):
            next(batches)


def test_prefetch_reads_only_a_little_ahead():
    ranges = (range(n, n + 1) for n in range(10**9))
    with prefetch(train("a"), ranges) as batches:
        next(batches)
    assert 2 <= next(ranges).start <= 4
