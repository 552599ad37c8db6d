import shutil
from pathlib import Path

import pytest

from megatron_lite import DatasetConfig, main
from tests.data.numbered import open_flags, write_numbered

SIZES = {"web/cc-000": 300, "web/more/cc-001": 600, "my code/stack-000": 100}


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, (name, size) in enumerate(SIZES.items()):
        write_numbered(f"data/{name}", number, [size])


def data_list(*flags):
    return main(["data-list", "data/web", "data/my code", *flags])


@pytest.mark.parametrize(
    ("flags", "weights"),
    [
        ([], [0.3, 0.6, 0.1]),
        (["--shares", "web=3", "my code=2"], [0.2, 0.4, 0.4]),
        (["--shares", "web=3", "my code=0"], [1 / 3, 2 / 3]),
        (["--temperature", "2"], [0.25, 0.5, 0.25]),
    ],
)
def test_weights(flags, weights, capsys):
    assert data_list(*flags) == 0
    Path("mix.txt").write_text(capsys.readouterr().out)
    sources = DatasetConfig.from_file_list("mix.txt").sources
    assert [source.weight for source in sources] == pytest.approx(weights)
    assert [source.corpus for source in sources] == ["web", "web", "my code"][: len(weights)]


def test_a_capped_share_goes_to_the_others_until_they_are_full_too(caplog):
    for number, (name, size) in enumerate({"a": 1000, "b": 3000, "c": 10**5, "d": 10**5}.items()):
        write_numbered(f"more/{name}/0", number, [size // 10] * 10)
    shares = ["--shares", "a=5", "b=1", "c=1", "d=3"]
    cap = ["--max-epochs", "4", "--train-tokens", "1e5", "--split", "9,1"]
    assert main(["data-list", "more/*", *shares, *cap, "--output", "mix.txt"]) == 0
    # Four epochs of the 90% that is trained on. b fits its own 10%, but not with some of a's.
    expected = {"a": 0.036, "b": 0.108, "c": 0.856 / 4, "d": 0.856 * 3 / 4}
    assert DatasetConfig.from_file_list("mix.txt").corpus_shares == pytest.approx(expected)
    table = open_flags(data_file_list="mix.txt", split="9,1").train.summary(range(25_000))
    epochs = [float(line.split()[-1]) for line in table.splitlines()[1:3]]
    assert epochs == pytest.approx([4, 4], abs=0.02)
    assert "more than 4 epochs" not in caplog.text


def test_corpora_by_name_and_a_list_that_moves_with_its_data():
    assert main(["data-list", "data", "--corpus-by", "name", "--output", "data/mix.txt"]) == 0
    shutil.move("data", "elsewhere")
    dataset = DatasetConfig.from_file_list("elsewhere/mix.txt")
    dataset.check_files()
    assert dataset.corpus_shares == {"cc": 0.9, "stack": 0.1}


def test_nothing_is_overwritten_unasked():
    Path("notes.txt").write_text("mine")
    for name in ("notes.txt", "data/web/cc-000.bin", "data/web/cc-000.idx"):
        before = Path(name).read_bytes()
        assert data_list("--output", name, "--overwrite") == 2
        assert Path(name).read_bytes() == before
    Path("mix.txt").write_text("1 mine")
    assert data_list("--output", "mix.txt") == 2
    assert Path("mix.txt").read_text() == "1 mine"
    assert data_list("--output", "mix.txt", "--overwrite") == 0
    assert len(DatasetConfig.from_file_list("mix.txt").sources) == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shares", "wob=1", "my code=1"], "Did you mean web?"),
        (["--shares", "web=1"], "lacks my code"),
        (["--shares", "web=-1", "my code=1"], "CORPUS=WEIGHT"),
        (["--shares", "web=1", "my code=1", "--temperature", "2"], "Give one"),
        (["--temperature", "0"], "above 0"),
        (["--max-epochs", "2"], "need each other"),
        (["--split", "9,1"], "--split is for --max-epochs"),
        (["--max-epochs", "2", "--train-tokens", "2500", "--split", "1"], "--max-epochs 2.5."),
        (["nowhere"], "nowhere is not a folder"),
        ([__file__], "Name folders, not files"),
        (["data"], "hold the same files"),
    ],
)
def test_refusals(flags, message, capsys):
    assert data_list(*flags) == 2
    assert message in capsys.readouterr().err


def test_a_quoted_glob_names_its_folders():
    assert main(["data-list", "data/*", "--output", "mix.txt"]) == 0
    assert DatasetConfig.from_file_list("mix.txt").corpus_shares == {"my code": 0.1, "web": 0.9}


def test_a_merged_file_among_its_shards_is_not_listed():
    assert main(["merge", "--input", "data/web/**", "--output-prefix", "data/web/all"]) == 0
    assert data_list("--output", "mix.txt") == 0
    assert [s.weight for s in DatasetConfig.from_file_list("mix.txt").sources] == [0.3, 0.6, 0.1]
