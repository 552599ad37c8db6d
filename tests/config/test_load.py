import dataclasses
import subprocess
import sys

import pytest
import yaml

from megatron_lite.config.checks import resolve
from megatron_lite.config.megatron.spellings import Spellings
from megatron_lite.config.options import flag, flatten, options_of
from megatron_lite.config.parsing.sources import CommandOptions, TrainCommand
from megatron_lite.config.train import TrainConfig
from megatron_lite.model.decoder_spec import count_parameters
from megatron_lite.runtime.errors import UserError
from tests.config.requests import request, resolved


@pytest.fixture
def from_yaml(tmp_path):
    def read(content, flags=""):
        path = tmp_path / "run.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return request(f"--config {path} {flags}")

    return read


def test_flags_win_over_yaml_and_yaml_over_the_preset(from_yaml):
    values = from_yaml("preset: shakespeare-char\nnum_layers: 5\nlr: 2e-3\n", "--lr 3e-3").values
    assert (values["hidden_size"], values["num_layers"], values["lr"]) == (128, 5, 3e-3)


def test_only_what_was_given_is_in_the_values_and_wins_over_a_base():
    asked = request("--num-layers 2 --num-layers=3 --local_rank=0")
    assert asked.values == {"num_layers": 3}
    model = asked.config({"num_layers": 9, "hidden_size": 32}).model
    assert (model.num_layers, model.hidden_size) == (3, 32)


def test_a_flag_replaces_the_presets_way_of_saying_the_same():
    config = request(
        "--preset llama2-7b --train-iters 9 --lr-warmup-fraction 0.1 --fp16 --no-swiglu"
    ).config()
    assert (config.batch.train_iters, config.batch.train_tokens) == (9, None)
    assert (config.schedule.lr_warmup_iters, config.schedule.lr_warmup_fraction) == (0, 0.1)
    assert config.precision.fp16 and not config.precision.bf16 and not config.model.swiglu


def test_a_zero_replaces_too(from_yaml):
    assert from_yaml("lr_warmup_fraction: 0.1", "--lr-warmup-iters 0").values == {
        "lr_warmup_iters": 0
    }


def test_a_saved_config_gives_the_same_run(from_yaml):
    config = resolved("--data-path 1 'a b' 2 c --split 9,1 --train-range-to-skip 2 3 --save 010")
    text = yaml.safe_dump({"format_version": 1, **flatten(config)})
    assert resolve(from_yaml(text).config(), 1) == config


@pytest.mark.parametrize(
    ("text", "name", "value"),
    [
        ("seed: 010", "seed", 10),
        ("save: no", "save", "no"),
        ("save: 2026-01-02", "save", "2026-01-02"),
        ("lr: 3e-4", "lr", 3e-4),
        ("train_tokens: 2e9", "train_tokens", 2 * 10**9),
        ("train-tokens: 1_000", "train_tokens", 1000),
        ("--swiglu: Yes", "swiglu", True),
        ("split: [98, 2, 0]", "split", "98,2,0"),
        ("rampup_batch_size: 2 2 100", "rampup_batch_size", (2, 2, 100)),
        ("data_path: 1 a 2 'b c'", "data_path", ("1", "a", "2", "b c")),
        ("train_data: my plays.txt", "train_data", ("my plays.txt",)),
        ("model:\n  rotary_base: 500", "rotary_position_embeddings_theta", 500),
        ("optimizer: sgd\nbatch:\n  seed: 3", "optimizer", "sgd"),
        ("\ufeffseed: 7\r\n".encode("utf-16-le"), "seed", 7),
    ],
)
def test_yaml_values_mean_what_was_typed(from_yaml, text, name, value):
    assert from_yaml(text).values[name] == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 1\nnum_layer: 4", "line 2: unknown key num_layer. Did you mean num_layers"),
        ("lr: 1\nlr: 2", "line 2: lr is set again"),
        ("norm_epsilon: 1\nlayernorm_epsilon: 2", "is set again"),
        ("lr: fast", "line 1: --lr must be a number"),
        ("save:", "save has no value"),
        ("seed: null", "--seed must be a number"),
        ("lr:\xa01\nseed: 2", "no-break spaces"),
        ("lr: 1\n\tseed: 2", "line 2: this is not valid YAML"),
        ("", "must hold `option: value` lines"),
        ("lr: {a: 1}", "not nested"),
        ("save: !!python/name:os.getcwd ''", "tags are not read"),
        ("format_version: 3", "Upgrade"),
        ("fp4_format: e2m1", "--fp4-format e2m1 is not supported"),
        ("save: caf\xe9".encode("latin-1"), "line 1: this is not UTF-8"),
    ],
)
def test_bad_yaml_is_refused_with_its_place(from_yaml, text, message):
    with pytest.raises(UserError, match=message):
        from_yaml(text)


def test_all_mistakes_in_the_flags_are_reported_at_once():
    with pytest.raises(UserError) as error:
        request("--num-layer 4 --use-flash-atn --lr fast --fp4-format e2m1 --bf16")
    for part in ("mean --num-layers?", "mean --use-flash-attn?", "'fast'", "--fp4-format"):
        assert part in str(error.value)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--preset llama-7b", "Did you mean llama"),
        ("--config missing.yaml", "--config missing.yaml cannot be read"),
        ("--world-size 8", "--world-size is for --dry-run"),
        ("--deepspeed yes", "takes no value"),
        ("--num-workers", "takes one value"),
    ],
)
def test_bad_flags_are_refused(line, message):
    with pytest.raises(UserError, match=message):
        request(line)


@pytest.mark.parametrize(
    ("preset", "parameters"),
    [
        ("gpt2-124m", 124_439_808),
        ("llama-1b", 1_100_048_384),
        ("llama2-7b", 6_738_415_616),
        ("llama2-70b", 68_976_648_192),
    ],
)
def test_presets_have_the_published_models_sizes(preset, parameters):
    asked = request(f"--preset {preset} --dry-run")
    assert count_parameters(resolve(asked.config(), asked.world_size).model) == parameters


def test_no_two_options_share_a_name():
    sections = [CommandOptions, Spellings, *(part.type for part in dataclasses.fields(TrainConfig))]
    names = [
        name
        for section in sections
        for found in options_of(section).values()
        for name in (found.name, *found.aliases)
    ]
    assert len(names) == len(set(names))


def test_help_lists_every_flag_and_can_be_narrowed(capsys):
    with pytest.raises(SystemExit) as stop:
        request("--help")
    words = capsys.readouterr().out.split()
    assert stop.value.code == 0
    assert {*map(flag, options_of(TrainCommand)), "shakespeare-char"} <= set(words)
    with pytest.raises(SystemExit):
        request("--help warmup")
    narrowed = capsys.readouterr().out
    assert "--lr-warmup-iters" in narrowed and "--num-layers" not in narrowed


def test_reading_and_planning_import_no_torch():
    code = (
        "import sys, megatron_lite.config.parsing.load, megatron_lite.planner;"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_environment_can_name_the_wandb_project(monkeypatch):
    monkeypatch.setenv("WB_PROJECT", "aurora")
    monkeypatch.setenv("WANDB_MODE", "offline")
    assert request("").values == {"wandb_project": "aurora"}
    assert request("--wandb-project mine").values == {"wandb_project": "mine"}
    monkeypatch.setenv("WANDB_MODE", "disabled")
    assert request("").values == {}


@pytest.mark.parametrize(("load", "starts_over"), [("run", 0), ("./run/iter_1", 0), ("base2", 1)])
def test_a_branch_of_a_run_does_not_repeat_how_that_run_started(from_yaml, load, starts_over):
    saved = "save: run\nload: base\nload_tag: old\nfinetune: true\nno_load_optim: true"
    flags = from_yaml(saved, f"--load {load} --save branch").config().checkpoint
    assert [flags.finetune, flags.no_load_optim, bool(flags.load_tag)] == [starts_over] * 3


@pytest.mark.parametrize("name", ["--save", "--tensorboard-dir", "--trace-dir"])
def test_a_dry_run_checks_the_folders_that_the_run_will_write(tmp_path, name):
    (tmp_path / "file").touch()
    request(f"--dry-run {name} {tmp_path}/new/folder")
    assert not (tmp_path / "new").exists()
    with pytest.raises(UserError, match=f"{name}: .*file: Not a directory"):
        request(f"--dry-run {name} {tmp_path}/file/folder")


def test_rope_may_come_with_no_position_embedding():
    rope = "--use-rotary-position-embeddings"
    assert request(f"{rope} --no-position-embedding").values == request(rope).values


def test_a_flag_for_the_stages_replaces_the_presets_other_way_to_say_it():
    layout = (
        request("--preset llama3-70b --num-layers-per-virtual-pipeline-stage 5").config().parallel
    )
    assert layout.num_layers_per_virtual_pipeline_stage == 5
    assert layout.num_virtual_stages_per_pipeline_rank is None
