import json
import shutil
from pathlib import Path

import pytest
import torch

from megatron_lite import main
from megatron_lite.formats.checkpoint.store import Checkpoint, find_checkpoint, write_checkpoint
from tests.engine.layouts import PIPELINE, TENSOR
from tests.support import EXPERTS, ROOT, job, series, train, train_on_ranks, weights, write_corpus

FIRST, SECOND, LAST = (f"run/iter_000000{step}" for step in (1, 2, 3))


def small(save, **options):
    usual = {"train_iters": 3, "eval_iters": 0, "global_batch_size": 2}
    return job(Path("corpus").absolute(), save, **usual | options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("average")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_corpus(folder / "corpus")
        train(small("run", save_interval=1, lr_decay_style="constant"))
        train(small("sibling", seed=7, hidden_dropout=0.1))
        train(small("stretched", train_iters=1, rotary_position_embeddings_theta=50))
        train(small("wider", train_iters=1, vocab_size=110))
    return folder


@pytest.fixture
def command(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)

    def run(line, status=0):
        assert main(line.split()) == status, capsys.readouterr().err
        return "".join(capsys.readouterr())

    return run


def assert_mean(output, shares):
    inputs = [(weights(path), share) for path, share in shares.items()]
    expected = {
        name: sum(each[name].double() * share for each, share in inputs).float()
        for name in inputs[0][0]
    }
    torch.testing.assert_close(weights(output), expected, atol=1e-12, rtol=2e-7)


def test_an_average_of_one_run_is_a_checkpoint_like_any_other(command):
    command(f"average {SECOND} run {FIRST} --weights 2 5 1 --output mean")
    assert_mean("mean", {FIRST: 1 / 8, SECOND: 2 / 8, LAST: 5 / 8})
    report = json.loads(command("inspect mean --verify --json"))
    assert (report["iteration"], report["optimizer"]) == (3, None)
    command("generate --model mean --prompt 5 --max-new-tokens 2")
    assert "erplexity" in command(
        "evaluate perplexity --problems corpus --model mean --max-tokens 64"
    )

    longer = " ".join(small("on", load="mean", train_iters=4))
    assert "--no-load-optim" in command(f"train {longer}", 2)
    command(f"train {longer} --no-load-optim")
    assert series("on", "iteration") == [4]
    read = [command(f"inspect {run} --step 4 --train-iters 4 --json") for run in ("on", "run")]
    assert read[0] == read[1]


@pytest.mark.slow
def test_the_model_card_says_what_was_averaged(command):
    def card(model):
        command(f"convert --input {model} --output {model}-hf --to hf")
        return Path(f"{model}-hf/README.md").read_text()

    command(f"average {FIRST} {LAST} --weights 1 3 --output one")
    text = card("one")
    assert "| Average of | |\n| --- | --- |\n| Step 1 | 25.00% |\n| Step 3 | 75.00% |" in text
    assert "| Steps | 3 |" in text and "loss" not in text
    train(small("further", load="one", train_iters=4, no_load_optim=True))
    assert "| Trained on from the average of |" in card("further")
    command("average run sibling --output two")
    command("convert --input two --output halved --to native --dtype bf16")
    for text in map(card, ("two", "halved")):
        assert "| Step 3 of run 2 | 50.00% |" in text and "Tokens" not in text
        assert "seed" not in text
    command("convert --input one --output one-megatron --to megatron")


def test_an_average_of_several_runs_has_no_place_in_the_data(command):
    command("average run sibling --output soup")
    assert_mean("soup", {"run": 0.5, "sibling": 0.5})
    new_run = " ".join(small("new", load="soup", train_iters=1, lr=0))
    assert "Pass --finetune" in command(f"train {new_run} --no-load-optim", 2)
    assert "several runs" in command("seen soup --steps 1 1", 2)
    assert "--model AVERAGE" in command("inspect soup --step 1", 2)
    command(f"train {new_run} --finetune")
    assert_mean("new", {"soup": 1})
    assert not find_checkpoint("new").progress.averaged


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run", "at least two"),
        (f"run {LAST}", "named twice"),
        ("run nothing", "nothing does not exist"),
        ("run .", "--to native"),
        ("run sibling --weights 1", "has 1 for 2 checkpoints"),
        ("run sibling --weights 1 -1", "above 0, not -1"),
        ("run sibling --weights 1 0", "above 0, not 0"),
        ("run sibling --weights 1 nan", "--weights must be a number"),
        ("run stretched", "--rotary-position-embeddings-theta is 50"),
        ("run wider", "another tokenizer"),
        ("run sibling --output run --overwrite", "both an input"),
        (f"{FIRST} {LAST} --output run --overwrite", "holds the input"),
        ("run sibling --output wider --overwrite", "never replaced"),
    ],
)
def test_refusals(command, words, message):
    assert message in command(f"average --output refused {words}", 2)
    assert not Path("refused").exists()


def test_a_bad_input_is_named_and_the_earlier_output_stays(command, monkeypatch):
    command("average run sibling --output kept")
    assert "--overwrite" in command("average run sibling --output kept", 2)
    shutil.copytree("sibling", "damaged")
    [part] = Path("damaged").glob("iter_*/weights/*")
    part.write_bytes(part.read_bytes()[:-1] + b"\x01")
    diverged, weight = Checkpoint(FIRST), Checkpoint.weight
    diverged.weight = lambda name: weight(diverged, name) / 0
    write_checkpoint(diverged, Path("diverged"), diverged.tokenizer())
    for name, fault in (("damaged", " is damaged"), ("diverged", ". Leave")):
        path = find_checkpoint(name).path
        assert f"{path}{fault}" in command(f"average run {name} --output kept --overwrite", 2)
    assert_mean("kept", {"run": 0.5, "sibling": 0.5})
    command(f"average run {FIRST} --output kept --overwrite")
    assert_mean("kept", {"run": 0.5, FIRST: 0.5})
    assert not [*Path().glob(".kept*"), *Path().glob("*/.iter*")]


@pytest.mark.slow
def test_checkpoints_of_other_layouts_with_an_expert_bias(command, folder):
    layouts = {"tensor": TENSOR, "stages": PIPELINE, "experts": {"expert_model_parallel_size": 2}}
    jobs = [
        small(folder / name, model=EXPERTS, seed=seed, global_batch_size=4, **layout)
        for seed, (name, layout) in enumerate(layouts.items())
    ]
    train_on_ranks(2, jobs, folder / "logs")
    command("average tensor stages experts --output mixed")
    assert_mean("mixed", dict.fromkeys(layouts, 1 / 3))
    assert weights("mixed")["layers.1.mlp.router.expert_bias"].any()


@pytest.mark.slow
def test_checkpoints_of_version_1(command, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/formats/v1_all", tmp_path / "copy"))
    flags = json.loads(Path("expected.json").read_text())["runs"]
    for name in ("muon", "transformers", "lora"):
        old, new = f"runs/{name}/iter_0000002", f"runs/{name}"
        Path(old, "keep").touch()
        train(flags[name]["flags"].split())
        assert Checkpoint(old).manifest.version == 1
        if name == "lora":
            assert "LoRA factors" in command(f"average {old} {new} --output {name}", 2)
            continue
        command(f"average {old} {new} --output {name}")
        assert_mean(name, {old: 0.5, new: 0.5})
        command(f"generate --model {name} --prompt a --max-new-tokens 2")
    assert "another model" in command("average runs/muon runs/transformers --output odd", 2)
