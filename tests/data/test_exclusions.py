"""--exclude-documents, on files whose every token says where it is."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from megatron_lite.config.options import build
from megatron_lite.config.train import TrainConfig
from megatron_lite.data.batch import IGNORED
from megatron_lite.data.blend.exclusions import Exclusions
from megatron_lite.datasets import open_datasets
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer.simple import NullTokenizer
from tests.data.numbered import FILE_STRIDE, saved, write_numbered

LENGTHS = np.random.default_rng(0).choice([0, 1, 1, 2, 3, 5, 30], 60).tolist()
DOCUMENT_OF = np.repeat(np.arange(len(LENGTHS)), LENGTHS)
SEQ = 8


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate("ab"):
        write_numbered(name, number, LENGTHS)


def records(file, documents, **more):
    Path("out.jsonl").write_text(
        "".join(json.dumps({"file": file, "document": int(n), **more}) + "\n" for n in documents)
    )
    return "out.jsonl"


def launch(data="a b", state=None, consumed=0, **flags):
    flags = {"seq_length": SEQ, "global_batch_size": 4, "split": "9,1", "eval_iters": 0} | flags
    config = build(TrainConfig, flags | {"data_path": data.split()})
    tokenizer = NullTokenizer(3 * FILE_STRIDE)
    sets = open_datasets(config, tokenizer, tokens_needed=None, position=state)
    return sets.resume(state, consumed) if state else sets


def rows(stream, samples=range(150)):
    batch = stream.batch(samples)
    lengths = [SEQ] * len(samples) if batch.lengths is None else batch.lengths
    assert (batch.labels != IGNORED).sum(axis=1).tolist() == list(lengths)
    return [
        [*tokens[:n], labels[n - 1]] if n else []
        for tokens, labels, n in zip(batch.tokens, batch.labels, lengths, strict=True)
    ]


def without(plain, documents):
    """Those of file a. One token alone predicts nothing."""
    kept = [
        [t for t in row if t >= FILE_STRIDE or DOCUMENT_OF[t] not in documents] for row in plain
    ]
    return [row if len(row) > 1 else [] for row in kept]


@pytest.mark.parametrize("seed", range(4))
def test_each_sample_is_the_usual_one_without_those_documents(seed):
    documents = np.random.default_rng(seed).choice(len(LENGTHS), 25).tolist()
    found = rows(launch(exclude_documents=records("a", documents)).train)
    assert found == without(rows(launch().train), documents) != rows(launch().train)


def test_masks_follow_the_documents_that_remain():
    flags = {"reset_attention_mask": True, "reset_position_ids": True, "eod_mask_loss": True}
    batch = launch("a", exclude_documents=records("a", range(0, 60, 3)), **flags).train.batch(
        range(40)
    )
    for row, length in enumerate(batch.lengths):
        own = DOCUMENT_OF[batch.tokens[row, :length]].tolist()
        assert batch.documents[row, :length].tolist() == [sorted({*own}).index(n) for n in own]
        assert batch.positions[row, :length].tolist() == [
            own[:i].count(n) for i, n in enumerate(own)
        ]
    is_counted = batch.labels != IGNORED
    assert (DOCUMENT_OF[batch.labels[is_counted]] == DOCUMENT_OF[batch.tokens[is_counted]]).all()


def test_validation_stays_comparable():
    sets = launch(exclude_documents=records("a", range(60)), eval_iters=9)
    assert rows(sets.valid[0].stream, range(2)) == rows(
        launch(eval_iters=9).valid[0].stream, range(2)
    )


def test_exclusions_add_up_over_launches_and_outlast_the_flag_a_move_and_a_pause():
    plain, first, second = rows(launch().train), range(30), range(20, 45)
    state = saved(launch().train, 20)
    state = saved(launch("a b", state, 20, exclude_documents=records("a", first)).train, 60)
    state = saved(launch("a b", state, 60, exclude_documents=records("a", second)).train, 100)
    Path("moved").mkdir()
    for path in Path().glob("a.*"):
        shutil.move(path, "moved")
    stream = launch("moved/a b", state, 100).train
    assert rows(stream) == (
        plain[:20] + without(plain[20:60], first) + without(plain[60:], range(45))
    )
    [content] = stream.exclusions.by_file
    stored = Exclusions.from_state(state)
    assert [stored.first_sample(content, n) for n in (0, 25, 44, 45)] == [20, 20, 60, None]
    assert "Excluded from sample 60 on: 15 documents of 1 file." in stream.summary(range(9))

    paused = saved(launch("b", state, 100, exclude_documents=records("a", [50])).train, 110)
    again = rows(launch("moved/a", paused, 110).train, range(110, 200))
    assert any(again)
    assert again == without(again, [*range(45), 50])


def test_a_changed_file_takes_no_old_record_and_loses_no_exclusion_unasked():
    stream = launch(exclude_documents=records("a", [7])).train
    state, [old] = saved(stream, 20), stream.exclusions.by_file
    write_numbered("a", 2, LENGTHS[1:])
    accepting = {"accept_changed_data": True}
    with pytest.raises(UserError, match="a has changed since the record was written"):
        launch(exclude_documents=records("a", [7], fingerprint=old))
    with pytest.raises(UserError, match="a has changed since the run first read it") as caught:
        launch("a b", state, 20, exclude_documents=records("a", [7]), **accepting)
    for flags in ({}, {"exclude_documents": records("b", [1])}):
        with pytest.raises(UserError, match="are excluded, but changed data takes its place"):
            launch("a b", state, 20, **accepting, **flags)
    new = str(caught.value).split('"')[-2]
    for documents in ([], [6]):
        given = records("a", documents, fingerprint=new)
        resumed = launch("a b", state, 20, exclude_documents=given, **accepting).train
        assert list(resumed.exclusions.by_file.get(new, ())) == documents


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('\n{"file": "c", "document": 1}', "line 2: c is none of this run's training files"),
        (
            '{"file": "a", "document": 60}',
            "document 60 of .*a, whose documents are numbered 0 to 59",
        ),
        ('{"file": "a", "document": 1}\n{"file": "a", "docu', "line 2: this is not JSON"),
        ("a, document 3: steps 1, 2", "line 1: this is not JSON"),
        ("[" * 100_000, "line 1: this is not JSON"),
        *[
            (f'{{"file": "a", "document": {number}}}', "line 1: a record needs")
            for number in ("-1", "true", '"3"', "1.5", "null")
        ],
        ("7", "line 1: a record needs"),
    ],
    ids=range(11),
)
def test_a_bad_record_is_named(text, message):
    Path("out.jsonl").write_text(text)
    with pytest.raises(UserError, match=message):
        launch(exclude_documents="out.jsonl")


def test_records_may_have_passed_through_jq_or_powershell():
    expected = launch(exclude_documents=records("a", [3, 4])).train.exclusions
    both = [{"file": "a.bin", "document": 3}, {"file": str(Path("a").absolute()), "document": 4}]
    for text in (json.dumps(both), "\r\n\r\n".join(json.dumps(one, indent=2) for one in both)):
        Path("out.jsonl").write_text(text, encoding="utf-16")
        assert launch(exclude_documents="out.jsonl").train.exclusions == expected
