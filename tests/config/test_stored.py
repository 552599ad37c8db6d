"""A run's config.yaml as --config: what stays with that run."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from megatron_lite.config.options import flatten
from megatron_lite.runtime.errors import UserError
from tests.config.requests import request

FIRST_RELEASE = Path(__file__).parents[1] / "formats/v1/run/config.yaml"
DESTINATIONS = {
    "push_to_hub": "me/one",
    "public": True,
    "tensorboard_dir": "boards",
    "trace_dir": "traces",
    "profile_steps": [1, 2],
    "wandb_project": "project",
    "wandb_entity": "team",
    "wandb_exp_name": "one",
    "wandb_save_dir": "wandb",
    "kill_switch_file": "stop",
}


@pytest.fixture(autouse=True)
def one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "disabled")
    Path("one").mkdir()
    stored = yaml.safe_load(FIRST_RELEASE.read_text()) | DESTINATIONS | {"save": "one"}
    Path("one/config.yaml").write_text(yaml.safe_dump(stored))


def destinations(line):
    found = flatten(request(line).config())
    return {name: found[name] for name in DESTINATIONS if found[name]}


def test_another_run_gets_no_destination():
    assert destinations("--config one/config.yaml --save two") == {}
    (notice,) = request("--config one/config.yaml --save two").notices
    assert "--push-to-hub" in notice and "--tensorboard-dir" in notice
    shutil.copytree("one", "copy")
    assert destinations("--config copy/config.yaml --save copy") == {}
    edited = Path("one/config.yaml").read_text().replace("save: one", "save: two")
    Path("two.yaml").write_text(edited)
    assert destinations("--config two.yaml") == {}


def test_the_same_run_keeps_them():
    shutil.copyfile("one/config.yaml", "backup.yaml")
    for line in ("one/config.yaml", "backup.yaml", f"one/config.yaml --save {Path.cwd()}/one/"):
        assert destinations(f"--config {line}") == DESTINATIONS


@pytest.mark.parametrize("save", ["one", "two"])
def test_another_repository_is_not_public_unasked(save):
    line = f"--config one/config.yaml --save {save} --push-to-hub me/two"
    assert destinations(line)["push_to_hub"] == "me/two" and "public" not in destinations(line)
    assert destinations(f"{line} --public")["public"]


def test_a_file_that_the_user_wrote_keeps_them():
    Path("mine.yaml").write_text(yaml.safe_dump(DESTINATIONS | {"save": "one"}))
    assert destinations("--config mine.yaml --save two") == DESTINATIONS


def test_home_is_expanded_in_paths_and_not_in_text(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    Path("mine.yaml").write_text(
        "save: ~/a\nload: ~/b\ndata_path: [1, ~/c]\ntrace_dir: ~/d\nresponse_template: ~/e\n"
    )
    found = flatten(request("--config mine.yaml --kill-switch-file=~/f").config())
    names = ("save", "load", "trace_dir", "kill_switch_file")
    assert [found[name] for name in names] == [f"/home/me/{name}" for name in "abdf"]
    assert (found["data_path"], found["response_template"]) == (["1", "/home/me/c"], "~/e")


def test_a_run_in_a_folder_named_tilde_is_not_left_behind():
    Path("~/run").mkdir(parents=True)
    Path("mine.yaml").write_text("save: ~/run\n")
    with pytest.raises(UserError, match=r"pass --save \./~/run"):
        request("--config mine.yaml")
    assert request("--config mine.yaml --save ./~/run").config().checkpoint.save == "./~/run"


def test_zero_tuning_adds_to_the_keys_of_the_json():
    keys = {"reduce_bucket_size": 5, "sub_group_size": 7}
    Path("ds.json").write_text(json.dumps({"zero_optimization": keys}))
    line = """--deepspeed_config ds.json --zero-tuning '{"overlap_comm":true,"sub_group_size":9}'"""
    tuning = json.loads(request(line).config().parallel.zero_tuning)
    assert tuning == {"reduce_bucket_size": 5, "sub_group_size": 9, "overlap_comm": True}


def test_automatic_clipping_is_the_flags_and_needs_no_warning():
    Path("ds.json").write_text('{"gradient_clipping": "auto"}')
    asked = request("--deepspeed_config ds.json --clip-grad 0.5")
    assert asked.config().optimizer.clip_grad == 0.5 and not asked.warnings
