"""Data and a run that version 0.1 wrote, with the ids that AutoTokenizer gave it."""

import json
import shutil
from pathlib import Path

import pytest
import tokenizers
from transformers import AutoTokenizer

from megatron_lite import main
from megatron_lite.data.indexed.file import IndexedFile
from megatron_lite.data.indexed.tools import merge
from megatron_lite.formats.checkpoint.store import find_checkpoint
from tests.support import series, train

JOB = """--num-layers 1 --hidden-size 4 --num-attention-heads 1 --seq-length 8 --micro-batch-size 2
    --global-batch-size 2 --train-iters 4 --lr 0.01 --hidden-dropout 0 --attention-dropout 0
    --make-vocab-size-divisible-by 1 --log-interval 1 --eval-iters 0 --split 100,0,0
    --data-path lists_text_document""".split()  # noqa: SIM905
FLAGS = ["--tokenizer-model", "digits", "--add-tokens", "<file_sep>"]
LOSSES = [5.6062875, 5.5911752, 5.5682662, 5.5254964]  # of that version's run, uninterrupted


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "formats/v1_auto_tokenizer", tmp_path / "copy")
    monkeypatch.chdir(tmp_path / "copy")


def first_text():
    return json.loads(Path("lists.jsonl").read_text().splitlines()[0])["text"]


def first_ids():
    with IndexedFile(Path("lists_text_document")) as file:
        return file.sequence(0).tolist()[:-1]


@pytest.mark.parametrize("flags", [FLAGS, FLAGS[2:], []])
def test_the_run_resumes_with_its_own_ids(flags):
    train([*JOB, *flags, "--save", "run"])
    assert series("run") == pytest.approx(LOSSES, abs=1e-5)
    assert find_checkpoint(Path("run")).tokenizer().encode(first_text()) == first_ids()


def test_a_moved_folder_gives_the_run_its_rules_too():
    Path("digits").rename("moved")
    train([*JOB, "--tokenizer-model", "moved", "--save", "run"])
    assert find_checkpoint(Path("run")).tokenizer().encode(first_text()) == first_ids()


def test_a_new_run_exports_the_rules_that_made_its_data(capsys):
    head = first_text().partition("<file_sep>")[0]
    of_the_file = tokenizers.Tokenizer.from_file("digits/tokenizer.json").encode(head).ids
    assert first_ids()[: len(of_the_file)] != of_the_file
    assert main(["inspect", "lists_text_document", *FLAGS]) == 0
    train([*JOB, *FLAGS, "--save", "old", "--export-hf"])
    assert "preprocess the text again" in capsys.readouterr().err
    ids = AutoTokenizer.from_pretrained("old/hf").encode(head)
    assert first_ids()[: len(ids)] == ids

    again = ["--input", "lists.jsonl", "--output-prefix", "lists", "--append-eod", "--overwrite"]
    assert main(["preprocess", *again, *FLAGS]) == 0
    train([*JOB, *FLAGS, "--save", "new", "--export-hf"])
    assert first_ids()[: len(of_the_file) + 1] == [*of_the_file, 1]
    assert AutoTokenizer.from_pretrained("new/hf").encode(first_text()) == first_ids()


@pytest.mark.parametrize("names", ["lists new", "new lists", "merged", "resumed"])
def test_files_of_both_readings_are_not_mixed(names, capsys):
    Path("more.jsonl").write_text(Path("lists.jsonl").read_text() * 2)
    again = ["--input", "more.jsonl", "--output-prefix", "new", "--append-eod"]
    assert main(["preprocess", *again, *FLAGS]) == 0
    save = "run" if names == "resumed" else "mixed"
    if names == "merged":
        both = ["lists_text_document", "new_text_document"]
        merge(list(map(Path, both)), Path("merged_text_document"), overwrite=False)
    listed = ("lists new" if names == "resumed" else names).split()
    paths = [f"{name}_text_document" for name in listed]
    assert main(["train", *JOB[:-1], *paths, *FLAGS, "--save", save]) == 2
    assert "made with other rules for digits" in capsys.readouterr().err


def test_more_data_from_the_runs_own_tokenizer_joins_the_old():
    Path("more.jsonl").write_text(Path("lists.jsonl").read_text() * 2)
    again = ["--input", "more.jsonl", "--output-prefix", "new", "--append-eod"]
    assert main(["preprocess", *again, "--tokenizer-model", "run/iter_0000002/tokenizer"]) == 0
    train([*JOB, "new_text_document", *FLAGS, "--save", "run", "--load", "run"])
    assert len(series("run")) == 4
