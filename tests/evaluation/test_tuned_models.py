"""What `train` saves answers as it was taught, both as a checkpoint and as an export."""

import pytest

from tests.evaluation.files import run, scores_of, write_rows
from tests.support import train

PROBLEMS = [{"question": "a?", "answer": "#### 12"}, {"question": "bb?", "answer": "#### 7"}]
FLAGS = (
    "--micro-batch-size 2 --no-packing --seq-length 32 --train-iters 120 --lr 1e-2 "
    "--lr-decay-style cosine --eval-iters 0 --split 100,0,0 --log-interval 100 --no-compile"
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("llama", []),
        ("phi", []),
        ("llama", ["--lora-rank", "8"]),
    ],
)
def test_a_tuned_model_solves_its_problems(tiny, tmp_path, kind, flags):
    problems = write_rows(tmp_path / "problems.jsonl", PROBLEMS)
    saved, exported = tmp_path / "run", tmp_path / "export"
    paths = ["--hf-model", tiny(kind)[0], "--train-data", problems, "--save", saved]
    train([*map(str, paths), *FLAGS.split(), *flags])
    assert run("convert", "--input", saved, "--output", exported, "--to", "hf") == 0
    for model in (saved, exported):
        words = ("gsm8k", "--model", model, "--problems", problems, "--max-new-tokens", 12)
        scores = scores_of(tmp_path / f"{model.name}.json", *words)
        assert (scores["accuracy"], scores["cut_off"]) == (1, 0)
