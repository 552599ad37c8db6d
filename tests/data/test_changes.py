"""Data that changes between launches: no silent repeats, and no scoring of trained text."""

import json
import shutil
from pathlib import Path

import pytest

from megatron_lite import UserError
from megatron_lite.data.indexed.tools import merge
from megatron_lite.tokenizer import ByteTokenizer
from tests.data.numbered import all_tokens, open_flags, saved, write_numbered

ACCEPT = {"accept_changed_data": True}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate("abc"):
        write_numbered(name, number, [100] * 20)
    Path("text").mkdir()
    for name in "pqr":
        write_rows(name)


def write_rows(name, folder="text"):
    rows = [json.dumps({"text": f"row {number} of file {name} " * 3}) for number in range(40)]
    Path(folder, f"{name}.jsonl").write_text("\n".join(rows))


class Run:
    """Launches that each go on from the last one that was accepted."""

    def __init__(self, **flags):
        self.flags, self.state, self.consumed = {"split": "8,2"} | flags, None, 0
        self.launch()

    def launch(self, **flags):
        data = open_flags(**self.flags | flags)
        data = data.resume(self.state, self.consumed) if self.state else data
        self.consumed += 100
        self.state = saved(data.train, self.consumed)
        return data

    def as_version_1(self):
        names = ("kind", "seq_length", "seed", "files", "phases")
        self.state = {name: self.state[name] for name in names} | {"version": 1}


def raw_run(**flags):
    return Run(tokenizer=ByteTokenizer(), train_data=["text"], data_cache_path="cache", **flags)


def test_a_rewritten_file_needs_consent_and_is_never_scored_again():
    run = Run(data_path="1 a 1 b")
    clean = all_tokens(open_flags(data_path="b", split="8,2").valid)
    write_numbered("a", 7, [100] * 20)
    with pytest.raises(UserError, match=r"a has changed since.*--accept-changed-data"):
        run.launch()
    assert all_tokens(run.launch(**ACCEPT).valid) == clean
    Path("moved").mkdir()
    for name in ("a.bin", "a.idx"):
        shutil.move(name, "moved")
    run.launch(data_path="1 moved/a 1 b", eval_iters=0)
    assert all_tokens(run.launch(data_path="1 moved/a 1 b").valid) == clean


def test_a_file_that_shrank_into_its_trained_part_is_not_scored():
    run = Run(data_path="a")
    write_numbered("a", 0, [100] * 15)
    with pytest.raises(UserError, match=r"may have been trained on.*--eval-iters 0"):
        run.launch(**ACCEPT)
    assert run.launch(eval_iters=0, **ACCEPT).valid == ()
    assert all_tokens(run.launch(valid_data_path=["b"], **ACCEPT, data_path="c").valid)


def test_a_file_that_grew_is_scored_beyond_what_was_trained():
    run = Run(data_path="a")
    for documents in (30, 40):
        write_numbered("a", 0, [100] * documents)
        with pytest.raises(UserError, match="--accept-changed-data"):
            run.launch()
        assert min(all_tokens(run.launch(**ACCEPT).valid)) == 80 * documents
    write_numbered("a", 0, [100] * 20)  # The longer versions trained on its held-out part.
    with pytest.raises(UserError, match="may have been trained on"):
        run.launch(**ACCEPT)


def test_merged_files_are_a_changed_version_of_their_shards():
    run = Run(data_path="a b")
    merge([Path("a"), Path("b")], Path("all"), overwrite=False)
    with pytest.raises(UserError, match=r"all is a changed version of .*a,"):
        run.launch(data_path="all")
    with pytest.raises(UserError, match="may have been trained on"):
        run.launch(data_path="all", **ACCEPT)


def test_a_new_mix_of_other_files_needs_no_consent():
    run = Run(data_path="1 a 1 b")
    assert [each.name for each in run.launch(data_path="1 b 1 c").valid] == ["b", "c"]


def test_a_header_that_all_files_have_is_no_sign_of_shared_text():
    for name, size in (("x", 30), ("y", 25), ("z", 15)):
        write_numbered(name, 9, [100] * size)
    valid = Run(data_path="1 x 1 y").launch(data_path="1 y 1 z").valid
    assert [each.name for each in valid] == ["y", "z"]


def test_a_file_that_was_trained_on_cannot_become_validation_data():
    run = Run(train_data_path=["a", "b"])
    with pytest.raises(UserError, match=r"trained on text that it would score in \S*b\. "):
        run.launch(train_data_path=["a"], valid_data_path=["b"], **ACCEPT)


@pytest.mark.parametrize("removed", ["p", "q", "r", "pr"])
def test_a_file_removed_from_raw_text_never_leads_to_scoring_trained_text(removed):
    run = raw_run()
    for name in removed:
        Path(f"text/{name}.jsonl").unlink()
    with pytest.raises(UserError, match=r"--train-data has other files.*--accept-changed-data"):
        run.launch()
    with pytest.raises(UserError, match="may have been trained on"):
        run.launch(**ACCEPT)
    run.launch(eval_iters=0, **ACCEPT)
    with pytest.raises(UserError, match="may have been trained on"):
        run.launch()


@pytest.mark.parametrize("version", [1, 2])
def test_raw_text_may_grow_at_its_end_but_not_in_its_middle(version):
    run = raw_run()
    if version == 1:
        run.as_version_1()
    write_rows("q2")
    with pytest.raises(UserError, match="may have been trained on"):
        run.launch(**ACCEPT)
    Path("text/q2.jsonl").unlink()
    write_rows("z")
    (valid,) = run.launch(**ACCEPT).valid
    rows = valid.stream.batch(range(valid.samples)).tokens
    assert ord("z") in rows and not {ord("p"), ord("q")} & set(rows.ravel().tolist())


def test_raw_validation_rows_are_compared_with_all_earlier_text():
    write_rows("v", ".")
    run = raw_run(valid_data=["v.jsonl"])
    shutil.move("text/q.jsonl", ".")
    with pytest.raises(UserError, match="trained on 40 of 40 rows"):
        run.launch(valid_data=["q.jsonl"], **ACCEPT)
    assert run.launch(**ACCEPT).valid
    shutil.rmtree("cache")
    assert run.launch().valid
    with pytest.raises(UserError, match="cannot be compared"):
        run.launch(valid_data=["q.jsonl"])
