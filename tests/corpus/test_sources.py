"""Which files a folder, a glob or a split stands for."""

import pytest

from megatron_lite import UserError
from megatron_lite.corpus.file_names import FOR_VALIDATION
from megatron_lite.corpus.sources import find_sources, has_split
from tests.corpus.reading import saved, texts_of
from tests.tokenizer.samples import write_jsonl


def test_folders_and_globs_have_a_stable_order(tmp_path, caplog):
    for name in ["b.jsonl", "a/z.jsonl", "a/10.jsonl", ".hidden/x.jsonl", "README.md"]:
        write_jsonl(tmp_path / name, [name])
    (tmp_path / "a/circle").symlink_to(tmp_path)
    caplog.set_level("INFO")
    assert texts_of(tmp_path) == ["a/10.jsonl", "a/z.jsonl", "b.jsonl"]
    assert "README.md" in caplog.text
    (tmp_path / "a/circle").unlink()
    expected = ["b.jsonl", "a/10.jsonl", "a/z.jsonl"]
    assert texts_of(tmp_path / "b.jsonl", tmp_path / "**/*.jsonl") == expected
    assert "more than once" in caplog.text


def test_all_missing_inputs_are_named_at_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    with pytest.raises(UserError, match=r"(?s)4 problems.*a\.jsonl.*\*\.gz.*data/gone.*holds no"):
        texts_of("a.jsonl", "*.gz", "data/gone", "data")


def test_a_folders_own_splits(tmp_path, caplog):
    caplog.set_level("INFO")
    write_jsonl(tmp_path / "test.jsonl", ["test"])
    with pytest.raises(UserError, match="only files of a validation or test split"):
        texts_of(tmp_path)
    assert has_split([str(tmp_path)], "test")
    assert texts_of(tmp_path / "test.jsonl") == texts_of(tmp_path, split=FOR_VALIDATION) == ["test"]
    train = ["contest", "dev-corpus/train-0", "training_data/a"]
    valid = ["training_data/validation-0", "val/0"]
    held_out = ["Held-Out", "holdout_0", "news.heldout", "flores.devtest"]
    for name in [*train, *valid, "pretrain_testset", "training_data_test", *held_out]:
        write_jsonl(tmp_path / f"{name}.jsonl", [name])
    for source in (tmp_path, tmp_path / "**/*.jsonl", tmp_path / "*"):
        caplog.clear()
        assert texts_of(source) == train
        assert "leaving out 9 files of a validation or test split" in caplog.text
        assert texts_of(source, split="validation") == valid
    assert texts_of(tmp_path, split=FOR_VALIDATION) == valid
    # What the user spells out is read.
    assert texts_of(tmp_path / "**/validation-*") == valid[:1]
    assert texts_of(tmp_path / "val") == texts_of(tmp_path / "val/*") == valid[1:]
    assert texts_of(saved(tmp_path, "test_code.py", b"pass").with_name("*.py")) == ["pass"]


@pytest.mark.parametrize("pattern", ["*/*.txt", "*", "a/*.txt"])
def test_a_glob_that_the_shell_expanded_leaves_held_out_files_out(pattern, tmp_path, caplog):
    caplog.set_level("INFO")
    for name in ("a/one.txt", "a/test.txt", "a/valid.txt", "dev/two.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    names = sorted(map(str, tmp_path.glob(pattern)))
    assert find_sources(names) == [tmp_path / "a/one.txt"]
    assert "Leaving out" in caplog.text
    assert find_sources([str(tmp_path / pattern)]) == [tmp_path / "a/one.txt"]
    held_out = [tmp_path / "a/test.txt", tmp_path / "a/valid.txt"]
    assert find_sources(list(map(str, held_out))) == held_out
