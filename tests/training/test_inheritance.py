"""What a run takes from the checkpoint that it goes on from, through real training."""

import shutil
from pathlib import Path

import pytest
import yaml

from megatron_lite import main
from megatron_lite.config.parsing.recipe import read_requests
from megatron_lite.formats.checkpoint.store import find_checkpoint
from megatron_lite.training.plan.prepare import prepare_run
from tests.formats import megatron_files
from tests.support import EOD, GPT, job, series, train, weights, write_corpus

NVIDIAS = {"optimizer": "adam", "use_mcore_models": True, "vocab_size": EOD + 1}


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_corpus(tmp_path / "corpus")


def short(save, model=GPT, **options):
    return job("corpus", save, model, **{"train_iters": 4, "eval_iters": 0} | options)


def plan(words):
    return prepare_run(read_requests([*map(str, words)])[0], 1)


def refusal(words, capsys):
    assert main(["train", *words]) == 2
    return capsys.readouterr().err


def test_nvidias_command_line_trains_as_its_plain_values_do(capsys):
    train(short("theirs", **NVIDIAS, exit_interval=2))
    assert capsys.readouterr().err.count("NVIDIA Megatron-LM means") == 1
    train(["--config", "theirs/config.yaml", "--exit-interval", "3"])
    train(short("theirs", **NVIDIAS | {"use_mcore_models": None}))  # It stays NVIDIA's.
    train(short("ours", optimizer="adamw", openai_gelu=True))
    assert series("theirs") == series("ours")
    assert all(tensor.equal(weights("ours")[name]) for name, tensor in weights("theirs").items())


def test_a_run_of_the_first_release_keeps_the_values_that_it_recorded(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "formats/v1", tmp_path, dirs_exist_ok=True)
    stored = Path("run/config.yaml").read_text().splitlines()
    left_out = ("format_version", "openai_gelu", "optimizer")
    Path("typed.yaml").write_text("\n".join(x for x in stored if not x.startswith(left_out)))
    train(["--config", "typed.yaml", "--deepspeed"])
    assert series("run")[3:] == pytest.approx([5.270716, 5.137350, 5.094039], abs=1e-4)


def test_a_run_keeps_its_meanings_until_the_flag_says_otherwise(capsys):
    train(short("run", optimizer="adam", exit_interval=2))
    for signs in ({}, {"deepspeed": True}):
        again = plan(short("run", optimizer="adam", use_mcore_models=True, **signs))
        assert (again.config.optimizer.optimizer, again.tokenizer.eod_id) == ("adam", EOD)
        assert not again.config.model.openai_gelu
    asked = {"optimizer": "adam", "megatron_flavor": "nvidia"}
    assert "--optimizer adam -> adamw" in refusal(short("run", **asked), capsys)
    changed = plan(short("run", **asked, load="run"))
    assert (changed.config.optimizer.optimizer, changed.tokenizer.eod_id) == ("adamw", EOD)


@pytest.fixture
def megatron(reference_data):
    def flags(name, **options):
        folder = reference_data / "megatron"
        own = {"load": folder / name, "tokenizer_model": folder / "tokenizer.model", "lr": 1e-3}
        own |= {"tokenizer_type": "Llama2Tokenizer", "vocab_size": None, "train_iters": 10}
        return short(
            "run", {}, **own | {"global_batch_size": 2, "lr_decay_style": "linear"} | options
        )

    return flags


@pytest.mark.parametrize("name", ["mds-tp2", "mcore-dist"])
def test_a_megatron_run_does_not_lose_its_optimizer_unasked(megatron, name, capsys):
    assert "Pass --no-load-optim" in refusal(megatron(name), capsys)
    assert plan(megatron(name, no_load_optim=True)).start.progress.iteration == 2


def test_a_megatron_run_does_not_go_on_with_a_larger_tokenizer(megatron, reference_data, capsys):
    other = {"tokenizer_model": reference_data / "llama2-tokenizer.model"}
    assert "has 32,000 tokens" in refusal(megatron("mds-tp1", **other), capsys)
    assert plan(megatron("mds-tp1", **other, finetune=True)).config.model.vocab_size == 32_000


def test_a_megatron_run_without_deepspeed_goes_on_with_its_moments(megatron):
    train(megatron("legacy-tp2", exit_interval=3))
    assert find_checkpoint(Path("run")).optimizer.scalars == {"step": 3}


@pytest.mark.parametrize(("name", "adds_bos"), [("mcore-dist", False), ("mcore-dist-0.12", True)])
def test_nvidias_checkpoint_is_a_sign_too(megatron, name, adds_bos):
    found = plan(megatron(name, optimizer="adam", no_load_optim=True))
    assert (found.config.optimizer.optimizer, found.tokenizer.adds_bos) == ("adamw", adds_bos)


@pytest.mark.parametrize(
    ("flavor", "theta", "percent"), [("nvidia", 1e4, 1), ("deepspeed", 777, 1), (None, 777, 0.5)]
)
def test_use_checkpoint_args_has_each_megatrons_precedence(megatron, flavor, theta, percent):
    flags = {"rotary_position_embeddings_theta": 777, "rotary_percent": 0.5, "finetune": True}
    flags |= {"use_checkpoint_args": True, "megatron_flavor": flavor}
    config = plan(megatron("mcore-dist", **flags, seq_length=None if flavor else 32)).config
    model = config.model
    assert (model.rotary_position_embeddings_theta, model.rotary_percent) == (theta, percent)
    assert config.batch.seq_length == 32


def test_a_megatron_run_does_not_validate_on_what_it_trained_on(megatron, reference_data, capsys):
    shutil.copytree(reference_data / "megatron/legacy-tp2", "old", copy_function=shutil.copyfile)
    for path in Path("old").glob("*/mp*/*.pt"):
        saved = megatron_files.load(path)
        saved["args"].data_path = ["1", "/elsewhere/corpus"]
        megatron_files.save(saved, path)
    assert "Pass its --split 969,30,1" in refusal(megatron("", load="old"), capsys)
    assert plan(megatron("", load="old", split="969,30,1")).start.continues


def test_no_load_optim_applies_once():
    flags = {"train_iters": 6, "lr_warmup_iters": 3, "load": "run"}
    train(short("run", **flags, exit_interval=2))
    shutil.copytree("run", "unbroken")
    train(short("unbroken", **flags | {"load": "unbroken"}, no_load_optim=True))
    for _ in range(2):
        train(short("run", **flags, no_load_optim=True, exit_interval=2))
    assert series("run", "update_lr") == pytest.approx([0, 1e-3, 0, 1e-3, 2e-3, 3e-3])
    assert series("run") == series("unbroken")
    for anew in ({"load_tag": 6}, {"optimizer": "sgd"}):
        start = plan(short("run", **flags | anew, no_load_optim=True)).start
        assert not start.with_optimizer and start.progress.schedule_samples == 0


@pytest.fixture
def branch():
    """A run whose mix and batch changed after step 2, and the command that branches there."""
    write_corpus("other", seed=1)
    flags = {"train_iters": 4, "lr_decay_style": "constant", "save_interval": 2, "load": "run"}
    train(short("run", **flags, exit_interval=2))
    train(short("run", **flags | {"data_path": "other", "global_batch_size": 4, "adam_beta1": 0.5}))
    return [
        "--load",
        "run",
        "--load-tag",
        "2",
        "--save",
        "cooled",
        "--train-iters",
        "4",
        "--cooldown-iters",
        "2",
    ]


def test_a_branch_starts_from_its_checkpoints_options(branch):
    for steps in ("3", "4"):
        train(["--config", "run/config.yaml", *branch, "--exit-interval", steps])
    train(short("direct", lr_decay_style="constant", cooldown_iters=2))
    assert series("cooled") == series("direct")[2:]
    assert all(tensor.equal(weights("direct")[name]) for name, tensor in weights("cooled").items())


def test_a_branch_keeps_what_the_user_changed(branch):
    edited = yaml.safe_load(Path("run/config.yaml").read_text()) | {"adam_beta1": 0.7}
    Path("edited.yaml").write_text(yaml.safe_dump(edited))
    config = plan(["--config", "edited.yaml", *branch, "--data-path", "other"]).config
    found = config.optimizer.adam_beta1, config.data.data_path, config.batch.global_batch_size
    assert found == (0.7, ("other",), 8)


def test_a_branch_does_not_follow_a_list_that_was_edited_since(capsys):
    write_corpus("other", seed=1)
    Path("mix.txt").write_text("1 corpus a\n")
    train(short("run", data_path=None, data_file_list="mix.txt", exit_interval=2))
    Path("mix.txt").write_text("1 corpus a\n1 other b\n")
    words = ["--config", "run/config.yaml", "--load", "run", "--load-tag", "2", "--save", "cooled"]
    assert "pass --data-file-list as a flag" in refusal(words, capsys)
    assert plan([*words, "--data-file-list", "mix.txt"]).start.continues


def test_a_lora_run_whose_vocabulary_grew_reuses_its_config(tmp_path):
    from megatron_lite.tokenizer.simple import ByteTokenizer
    from tests.formats.models import hf_model

    pytest.importorskip("peft")
    base = hf_model(tmp_path / "base", "llama", vocab_size=257).name_or_path
    ByteTokenizer().save_hf(Path(base))
    flags = {"hf_model": base, "lora_rank": 2, "add_tokens": ["<a>", "<b>"], "no_export_hf": True}
    train(short("one", {}, **flags, tokenizer_type=None, vocab_size=None, exit_interval=2))
    assert yaml.safe_load(Path("one/config.yaml").read_text())["vocab_size"] == 259
    train(["--config", "one/config.yaml"])
    train(["--config", "one/config.yaml", "--save", "two", "--exit-interval", "4"])
    assert len(series("one")) == 4 and series("two") == series("one")
