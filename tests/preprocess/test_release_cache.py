"""tests/formats/cache_v1 holds what the first release made of this text: its cache, and for each
run the data position after four samples, the next eight samples and a validation sample.
"""

import json
import shutil
from pathlib import Path

import pytest

from megatron_lite import UserError
from megatron_lite.config.options import build
from megatron_lite.config.train import TrainConfig
from megatron_lite.datasets import open_datasets
from megatron_lite.tokenizer import ByteTokenizer
from tests.support import ROOT

STORED = ROOT / "tests/formats/cache_v1"
FLAGS = {"seq_length": 4, "global_batch_size": 2, "eval_iters": 1, "data_cache_path": "cache"}
# Today's rules read each of these differently.
RUNS = {
    "held-out files": {"train_data": ["corpus"]},
    "own validation": {"train_data": ["splits"]},
    "valid data": {"train_data": ["corpus/*/*"], "valid_data": ["corpus/training_data/test.txt"]},
}


@pytest.fixture(autouse=True)
def text_and_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED / "cache", "cache")
    names = ["corpus/training_data/" + name for name in ("a", "test", "validation")]
    for name in [*names, "splits/train", "splits/valid"]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(f"{name}.txt").write_text(f"{name[-5:]} one\n<|endoftext|>\n{name} two\n" * 3)


def stored(run):
    return json.loads((STORED / "runs.json").read_text())[run]


def opened(run, state=None):
    config = build(TrainConfig, FLAGS | RUNS[run])
    sets = open_datasets(config, ByteTokenizer(), tokens_needed=100, position=state)
    return sets.resume(state, 4) if state else sets


@pytest.mark.parametrize("run", RUNS)
def test_a_stored_run_goes_on_with_its_own_tokens(run):
    then = stored(run)
    state = then["state"]
    for _ in range(2):  # from the release's checkpoint, and from the next one
        sets = opened(run, state)
        assert sets.train.batch(range(4, 12)).tokens.tolist() == then["next"]
        assert sets.valid[0].stream.batch(range(1)).tokens.tolist() == then["valid"]
        state = sets.train.state(4)


@pytest.mark.parametrize("run", RUNS)
def test_a_new_run_is_served_no_old_entry(run):
    train = opened(run).train
    tokens = train.batch(range(train.samples_per_epoch)).tokens
    assert ord("|") not in tokens and ord("w") in tokens


@pytest.mark.parametrize("fault", ["edited text", "deleted cache"])
def test_a_stored_run_does_not_go_on_with_other_tokens(fault, caplog):
    if fault == "edited text":
        Path("splits/train.txt").write_text("other text " * 9)
    else:
        shutil.rmtree("cache")
    with pytest.raises(UserError, match="changed"):
        opened("own validation", stored("own validation")["state"])
    assert ("which is gone" in caplog.text) == (fault == "deleted cache")
