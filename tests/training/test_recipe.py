"""Recipes: stages in one command."""

import bisect
import json
import os
import shutil
import signal
import textwrap
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import yaml

from megatron_lite import main
from megatron_lite.config.parsing.recipe import read_requests
from megatron_lite.data.indexed.file import IndexedFile
from megatron_lite.formats.checkpoint.store import find_checkpoint
from megatron_lite.formats.checkpoint.writer import CheckpointDraft
from megatron_lite.monitoring.plot_data import read_runs
from megatron_lite.training import job, recipe_job
from megatron_lite.training.plan.recipe import plan_stages
from megatron_lite.training.plan.stages import tokens_to_stream
from megatron_lite.training.steps.loop import Loop
from tests.support import (
    GPT,
    LLAMA,
    ROOT,
    records,
    run_on_ranks,
    series,
    train,
    train_on_ranks,
    weights,
    write_corpus,
)

SHARED = LLAMA | {
    "num_layers": 2,
    "tokenizer_type": "ByteTokenizer",
    "data_cache_path": "cache",
    "split": "90,10,0",
    "seq_length": 16,
    "micro_batch_size": 2,
    "global_batch_size": 4,
    "hidden_dropout": 0,
    "attention_dropout": 0,
    "optimizer": "adamw",
    "lr": 0.004,
    "lr_decay_style": "constant",
    "lr_warmup_iters": 2,
    "log_interval": 1,
    "eval_iters": 1,
    "save_interval": 2,
    "save": "run",
}
MAIN = {"name": "main", "train_data": "web.jsonl", "train_iters": 4}
ANNEAL = {"name": "anneal", "train_data": "best.jsonl", "train_iters": 4}
ANNEAL |= {"lr_decay_style": "linear", "lr_warmup_iters": 0}
LONG = {"name": "long", "train_data": "web.jsonl", "train_iters": 2, "seq_length": 64}
LONG |= {"rotary_base": 50000}
CHAT = {"name": "chat", "finetune": True, "train_data": "chats.jsonl", "train_iters": 3}
CHAT |= {"seq_length": 64}
STAGES = [MAIN, ANNEAL, LONG, CHAT]


def write_data(folder):
    for name in ("web", "best"):
        rows = [{"text": f"{name} page {n} says {n * n}."} for n in range(300)]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    turns = ({"user": f"{n}+1", "assistant": str(n + 1)} for n in range(60))
    chats = ([{"role": role, "content": text} for role, text in each.items()] for each in turns)
    (folder / "chats.jsonl").write_text("".join(json.dumps({"messages": c}) + "\n" for c in chats))


def recipe(stages=STAGES, file="recipe.yaml", **shared):
    values = {name: value for name, value in (SHARED | shared).items() if value is not None}
    with open(file, "w") as output:
        yaml.safe_dump(values | {"stages": stages}, output, sort_keys=False)
    return ["--config", file]


def refusal(capsys, *words):
    capsys.readouterr()
    assert main([*words]) == 2
    return capsys.readouterr().err


def rows_of(capsys, *words):
    capsys.readouterr()
    assert main([*words, "--json"]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def assert_same_weights(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """With the data, and the finished recipe in `whole`."""
    folder = tmp_path_factory.mktemp("recipe")
    write_data(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        train(recipe(save="whole"))
    return folder


@pytest.fixture
def here(home, monkeypatch):
    monkeypatch.chdir(home)
    shutil.rmtree("run", ignore_errors=True)
    return home


@pytest.fixture
def finished(here):
    return shutil.copytree(here / "whole", here / "run")


def test_counts_run_on_and_each_schedule_is_the_stages_own(here):
    rates = {stage["name"]: series(f"whole/{stage['name']}", "update_lr") for stage in STAGES}
    assert rates["main"] == pytest.approx([0, 0.002, 0.004, 0.004])
    assert rates["anneal"] == pytest.approx([0.004, 0.003, 0.002, 0.001])
    assert rates["long"] == pytest.approx([0, 0.004])  # The shared warm-up would have filled it.
    assert rates["chat"] == pytest.approx([0, 0.002, 0.004])
    ends = [(row["iteration"], row["consumed_tokens"]) for row in records("whole/long")]
    assert ends == [(9, 8 * 64 + 256), (10, 8 * 64 + 512)]
    assert find_checkpoint("whole/long").optimizer.scalars["step"] == 10
    last = find_checkpoint("whole")
    assert (last.path.parent.name, last.optimizer.scalars["step"]) == ("chat", 3)
    assert last.model_config.rotary_position_embeddings_theta == 50000
    assert (here / "whole/finished").exists()


def test_the_model_card_lists_the_stages(here):
    card = (here / "whole/chat/hf/README.md").read_text()
    tuned = series("whole/chat", "consumed_tokens")[-1]
    for row in ("main | 4 | 256 | 16", "anneal | 4 | 256 | 16", "long | 2 | 512 | 64"):
        assert f"| {row} |" in card
    assert f"| chat | 3 | {tuned} | 64 |" in card
    assert f"| Tokens | {1024 + tuned:,} |" in card


def test_two_stages_give_the_weights_of_one_run(here):
    flat = {"lr_warmup_iters": 0, "train_data": "web.jsonl", "hidden_dropout": 0.1}
    train(recipe([{"name": "a", "train_iters": 2}, {"name": "b", "train_samples": 8}], **flat))
    (here / "one.yaml").write_text(yaml.safe_dump(SHARED | flat | {"train_iters": 4}))
    train(["--config", "one.yaml", "--save", "one"])
    assert_same_weights("run", "one")


def test_a_dry_run_plans_each_stage_and_names_every_problem(here, capsys):
    words = recipe([MAIN, ANNEAL, LONG | {"context_parallel_size": 2}, CHAT])
    stages = rows_of(capsys, "train", *words, "--dry-run")[0]["stages"]
    keys = ("name", "start_iteration", "iterations", "world_size")
    assert [[stage[key] for key in keys] for stage in stages] == [
        *(["main", 0, 4, 2], ["anneal", 4, 4, 2], ["long", 8, 2, 2], ["chat", 0, 3, 2])
    ]
    bad = [
        MAIN,
        ANNEAL | {"seed": 5},
        LONG | {"hidden_size": 64},
        CHAT | {"train_data": "no.jsonl"},
    ]
    message = refusal(capsys, "train", *recipe(bad))
    for words in ("Stage anneal: --seed is 5", "Stage long: --hidden-size", "Stage chat: no.jsonl"):
        assert words in message
    assert not (here / "run").exists()


def test_the_recipe_of_the_docs_plans_as_written(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_data(tmp_path)
    for seed, name in enumerate(("web", "best")):
        write_corpus(tmp_path / name, seed, documents=2500)
        Path(f"{name}.txt").write_text(f"1 {name} {name}\n")
    text = (ROOT / "docs/recipes.md").read_text().split("```")[1].removeprefix("yaml")
    Path("recipe.yaml").write_text(text)
    flags = ["--tokenizer-type", "ByteTokenizer", "--data-cache-path", "cache", "--dry-run"]
    stages = rows_of(capsys, "train", "--config", "recipe.yaml", *flags)[0]["stages"]
    assert [(stage["start_iteration"], stage["tokens"]) for stage in stages[:3]] == [
        (0, 90_000 * 1024 * 2048),
        (90_000, 9_000 * 1024 * 2048),
        (99_000, 1_000 * 1024 * 32768),
    ]
    assert "best" in stages[2]["data"]


@pytest.mark.slow
def test_the_recipe_of_the_docs_trains_at_a_smaller_size(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_data(tmp_path)
    for seed, name in enumerate(("web", "best")):
        write_corpus(tmp_path / name, seed)
        Path(f"{name}.txt").write_text(f"1 {name} {name}\n")
    text = (ROOT / "docs/recipes.md").read_text().split("```")[1].removeprefix("yaml")
    sizes = {
        "90000": "4",
        "9000": "3",
        "1000": "2",
        "32768": "128",
        "size: 4": "size: 2",
        "256": "4",
    }
    for large, small in sizes.items():
        text = text.replace(large, small)
    Path("recipe.yaml").write_text(text)
    flags = """--config recipe.yaml --tokenizer-type ByteTokenizer --vocab-size 257 --num-layers 1
        --hidden-size 32 --ffn-hidden-size 32 --num-attention-heads 4 --seq-length 64 --no-bf16
        --micro-batch-size 2 --global-batch-size 4 --lr-warmup-iters 2 --eval-iters 1
        --data-cache-path cache --distributed-timeout-minutes 3"""
    train_on_ranks(2, [flags.split()], tmp_path / "logs")
    card = Path("run/chat/hf/README.md").read_text()
    assert "| long | 2 | 1,024 | 128 | 4 | 4e-05 | cosine | best 100.00% |" in card


@pytest.mark.parametrize(
    ("stages", "flags", "expected"),
    [
        ([], [], "stages must be a list of blocks"),
        ([{"train_iters": 1}], [], "Stage 1 needs a `name`"),
        ([MAIN | {"name": "../x"}], [], "Stage 1 needs a `name`"),
        ([{"name": "a", "train_iters": 9}, MAIN], ["--dry-run"], "Stage a has no data"),
        ([MAIN, ANNEAL | {"optimizer": "muon"}], [], "set `no_load_optim: true` in this stage"),
        ([MAIN, MAIN], [], "Two stages are named main"),
        ([MAIN | {"save": "x"}], [], "Stage main: save is for the whole recipe"),
        ([MAIN | {"train_itres": 1}], [], "Did you mean train_iters?"),
        ([MAIN, ANNEAL], ["--epochs", "1"], "--epochs would do nothing"),
        (STAGES, ["--train-range-to-skip", "2", "2"], "in the stage that it is for"),
        ([MAIN, LONG | {"seq_length": 67}], ["--seq-length", "37"], "no common multiple"),
        ([MAIN, CHAT | {"finetune": False}], [], "Stage chat: The checkpoint was trained on plain"),
        ([MAIN, ANNEAL | {"train_data": ["best.jsonl", "web.jsonl"]}], [], "repeat text"),
    ],
)
def test_bad_recipes(here, capsys, stages, flags, expected):
    assert expected in refusal(capsys, "train", *recipe(stages), *flags)


def test_flags_replace_shared_options_and_positions_suffice(here):
    def models(words):
        return [plan.config for plan in plan_stages(read_requests(words), 1)]

    plain = [MAIN, {"name": "long", "train_data": "web.jsonl", "epochs": 1, "seq_length": 64}]
    found = models([*recipe(plain), "--seq-length", "32"])
    assert [(at.batch.seq_length, at.model.max_position_embeddings) for at in found] == [
        *((32, 32), (64, 64))
    ]
    learned = recipe(plain, **dict.fromkeys(LLAMA) | GPT)
    assert [at.model.max_position_embeddings for at in models(learned)] == [64, 64]
    scaled = [MAIN, plain[1] | {"rope_scaling_type": "yarn", "rope_scaling_factor": 4}, CHAT]
    chat = models(recipe(scaled, max_position_embeddings=16))[2].model
    assert (chat.rope_original_max_position_embeddings, chat.max_position_embeddings) == (16, 64)


def test_a_megatrons_flags_mean_the_same_in_every_stage(here):
    words = recipe([MAIN, ANNEAL], megatron_flavor="nvidia", reset_position_ids=True)
    plans = plan_stages(read_requests(words), 1)
    assert [plan.config.data.reset_position_ids for plan in plans] == [False, False]


def test_a_growing_batch_follows_the_running_count(here, capsys):
    growing = {"global_batch_size": None, "step_batch_size_schedule": "0:2 128:8"}
    growing["lr_warmup_iters"] = 0
    words = recipe([MAIN, MAIN | {"name": "more", "train_iters": 20}], **growing)
    first, second = plan_stages(read_requests(words), 1)
    assert second.batches.total_samples == 4 * 2 + 20 * 8
    (streamed,) = {tokens_to_stream(plan.config, plan.start.stage) for plan in (first, second)}
    assert streamed > second.batches.total_samples * 16

    shorter = MAIN | {"seq_length": 8}
    for words in (
        recipe([MAIN, shorter | {"name": "short"}], "two.yaml", **growing),
        recipe([shorter], load="whole/main", **growing),
    ):
        assert "cannot count across a change" in refusal(capsys, "train", *words)


def test_the_recipe_in_a_refusal_ends_a_batch_size_schedule(here, capsys):
    values = SHARED | {"train_data": "web.jsonl", "train_iters": 4, "lr_warmup_iters": 0}
    values |= {"global_batch_size": 0, "step_batch_size_schedule": "0:2 32:4"}
    (here / "plain.yaml").write_text(yaml.safe_dump(values))
    train(["--config", "plain.yaml", "--exit-interval", "2"])
    message = refusal(capsys, "train", "--config", "plain.yaml", "--seq-length", "8")
    (here / "pasted.yaml").write_text(textwrap.dedent(message.rpartition("recipe.yaml:\n")[2]))
    (plan,) = plan_stages(read_requests(["--config", "pasted.yaml"]), 1)
    assert plan.batches.own_samples == 2 * 4


def test_a_recipe_that_loads_a_run_can_change_its_running_stage(here, capsys):
    stages = [MAIN | {"train_iters": 1, "lr_warmup_iters": 0}, ANNEAL]
    origin = {"load": "whole/main", "finetune": True}
    train([*recipe(stages, **origin), "--exit-interval", "2"])
    stages[1] = ANNEAL | {"weight_decay": 0.5}
    assert "pass --load run." in refusal(capsys, "train", *recipe(stages, **origin))
    for in_file in (origin, {"finetune": True}):  # The second had its start as a flag.
        assert main(["train", *recipe(stages, **in_file), "--load", "run", "--dry-run"]) == 0


def test_a_finished_stage_cannot_be_edited_but_one_can_be_appended(finished, capsys):
    edited = recipe([MAIN, ANNEAL | {"train_iters": 5}, LONG, CHAT])
    assert "anneal is finished, but its options have changed: train_iters 4 -> 5" in refusal(
        capsys, "train", *edited
    )
    assert "must begin with those" in refusal(capsys, "train", *recipe([MAIN, LONG, CHAT]))
    shutil.rmtree(finished / "main")
    more = CHAT | {"name": "more", "train_iters": 1}
    train(recipe([*STAGES, more], micro_batch_size=1))
    assert find_checkpoint("run").path.parent.name == "more"


def test_a_stop_at_a_stages_last_step_starts_no_other(here, monkeypatch):
    check = Loop._check_last_step

    def signalled(*arguments):
        os.kill(os.getpid(), signal.SIGUSR1)
        check(*arguments)

    monkeypatch.setattr(Loop, "_check_last_step", signalled)
    train(recipe())
    assert sorted(path.name for path in (here / "run").glob("[!.]*")) == ["main", "stages.json"]
    assert (here / "run/main/finished").exists()


@pytest.mark.slow
def test_a_stage_is_extended_after_a_rollback_or_cut_short_at_its_checkpoint(finished, capsys):
    assert main(["rollback", "run/main", "--to", "4"]) == 0
    train([*recipe([MAIN | {"train_iters": 9}, ANNEAL, LONG, CHAT]), "--exit-interval", "6"])
    shorter = [MAIN | {"train_iters": 6}, ANNEAL, LONG, CHAT]
    train([*recipe(shorter), "--exit-interval", "11"])
    assert [row["iteration"] for row in records("run/anneal")] == [7, 8, 9, 10]
    message = refusal(capsys, "train", *recipe([*shorter[:2], LONG | {"seq_length": 32}, CHAT]))
    assert "keeps its length" in message
    assert "Stage chat:" not in message


@pytest.mark.slow
def test_a_restarted_schedule_ends_with_the_run(here):
    words = ["--config", "whole/anneal/config.yaml", "--load", "whole/anneal", "--save", "run"]
    words += ["--no-load-optim", "--train-iters", "6"]
    for _ in range(2):
        train([*words, "--exit-interval", "1"])
    assert [row["iteration"] for row in records("run")] == [9, 10]
    assert series("run", "update_lr") == pytest.approx([0.004, 0.002])


class Killed(BaseException):
    pass


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name"),
    [(Loop, "_step"), (CheckpointDraft, "commit"), (job, "_finish"), (recipe_job, "record_stage")],
)
def test_the_same_command_resumes_wherever_it_ended(here, monkeypatch, owner, name):
    """Each launch gets a little further than the last, or to the end."""
    original, calls, launches = getattr(owner, name), [], 0

    def dying(*arguments, **options):
        calls.append(None)
        if len(calls) > {Loop: launches, recipe_job: 2}.get(owner, 1):
            raise Killed
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, dying)
    while not (here / "run/finished").exists():
        calls.clear()
        launches += 1
        assert launches < 12
        with pytest.raises(Killed) if launches == 1 else suppress(Killed):
            train(recipe())
    assert_same_weights("run", "whole")
    for stage in STAGES:
        assert series(f"run/{stage['name']}") == series(f"whole/{stage['name']}")


@pytest.mark.slow
def test_a_rollback_sets_later_stages_aside(finished, capsys):
    assert "several checkpoints" in refusal(capsys, "rollback", "run", "--to", "2")
    assert main(["rollback", "run", "--to", "6"]) == 0
    assert find_checkpoint("run").progress.iteration == 6
    assert (finished / "chat.rollback/hf").is_dir()
    assert not (finished / "finished").exists()
    changed = recipe([MAIN, ANNEAL | {"weight_decay": 0.5}, LONG, CHAT])
    assert "pass --load run." in refusal(capsys, "train", *changed)
    assert main(["train", *changed, "--load", "run", "--dry-run"]) == 0
    train(recipe())
    assert_same_weights("run", "whole")

    shutil.rmtree(finished / "chat")
    (finished / "long/iter_0000010/checkpoint.json").write_text("")
    assert "damaged" in refusal(capsys, "train", *recipe())


@pytest.mark.slow
@pytest.mark.parametrize(("model", "length"), [(LLAMA, 64), (LLAMA, 8), (GPT, 64)])
def test_the_recipe_in_the_refusal_of_another_length_works(here, tmp_path, capsys, model, length):
    values = {name: value for name, value in SHARED.items() if name not in LLAMA} | model
    (here / "plain.yaml").write_text(yaml.safe_dump(values | {"train_data": "web.jsonl"}))
    words = ["--config", "plain.yaml", "--save", str(tmp_path / "plain"), "--train-iters", "6"]
    train([*words, "--exit-interval", "3"])
    message = refusal(capsys, "train", *words, "--seq-length", str(length))
    assert "Pass --seq-length 16" in message
    assert ("may repeat text" in message) == (model is LLAMA and length == 64)
    (here / "pasted.yaml").write_text(textwrap.dedent(message.rpartition("recipe.yaml:\n")[2]))
    train(["--config", "pasted.yaml"])
    progress = find_checkpoint(tmp_path / f"plain-{length}").progress
    assert (progress.iteration, progress.consumed_tokens) == (6, 12 * 16 + 12 * length)


@pytest.mark.slow
def test_stages_with_different_layouts_give_the_result_of_one_rank(here, tmp_path):
    layouts = [
        "tensor_model_parallel_size",
        "pipeline_model_parallel_size",
        "context_parallel_size",
    ]
    stages = [stage | {name: 2} for stage, name in zip(STAGES, layouts, strict=False)]
    words = [*recipe([*stages, CHAT]), "--distributed-timeout-minutes", "3"]
    train_on_ranks(2, [[*words, "--exit-interval", "8"], words], tmp_path)
    assert "Stopped after stage anneal: --exit-interval" in (tmp_path / "0.log").read_text()
    for stage in STAGES:
        ours, alone = (series(f"{run}/{stage['name']}") for run in ("run", "whole"))
        assert ours == pytest.approx(alone, rel=1e-4)


def test_plot_draws_one_curve(here):
    (run,) = read_runs(["whole"])
    steps, losses = run.series("loss", "steps")
    assert steps.tolist() == run.series("loss_max", "steps")[0].tolist() == list(range(1, 14))
    assert losses.tolist() == [x for stage in STAGES for x in series(f"whole/{stage['name']}")]
    assert run.series("loss_max", "steps")[0].tolist() == steps.tolist()
    assert run.stages == {"main": 0, "anneal": 4, "long": 8, "chat": 10}
    assert run.series("loss", "tokens")[0][-1] == 1024 + series("whole/chat", "consumed_tokens")[-1]


def test_inspect_foresees_each_step_and_seen_agrees(here, capsys):
    words, steps = recipe(), {}
    for step in (2, 6, 9):
        steps[step] = rows_of(capsys, "inspect", "whole", "--step", str(step))
        assert rows_of(capsys, "inspect", *words, "--step", str(step)) == steps[step]
    assert steps[2][0]["file"] == steps[9][0]["file"] != steps[6][0]["file"]
    for step, length in ((2, 16), (9, 64)):
        with IndexedFile(Path(steps[step][0]["file"])) as file:
            starts = [file.document_start(n) for n in range(file.document_count + 1)]
        held = {
            bisect.bisect_right(starts, token) - 1
            for row in steps[step]
            for token in range(row["offset"], row["offset"] + length + 1)
        }
        found = rows_of(capsys, "seen", "whole", "--steps", str(step), str(step))
        assert {row["document"] for row in found} == held
    assert [at["name"] for at in rows_of(capsys, "inspect", "whole")[0]["stages"]] == [
        stage["name"] for stage in STAGES
    ]
    assert "--config" in refusal(capsys, "inspect", "whole/anneal", "--step", "9")


def test_inspect_lists_no_option_of_lora_for_a_run_without_it(here, capsys):
    assert main(["inspect", "whole"]) == 0
    options = capsys.readouterr().out.partition("Options that differ from the defaults:")[2]
    assert "seq_length" in options
    assert "lora" not in options


def test_seen_says_when_the_data_of_the_first_weights_is_not_covered(here, capsys):
    (here / "texts.txt").write_text("best page 7 says 49.\n")
    shared = dict.fromkeys([*LLAMA, "tokenizer_type"]) | {"hf_model": "whole/chat/hf"}
    train(recipe([MAIN, ANNEAL], **shared, export_hf=False))
    for folder, has_gap in {"whole": 0, "whole/long": 0, "whole/chat": 1, "run": 1}.items():
        capsys.readouterr()
        assert main(["seen", folder, "--text", "texts.txt"]) == 0
        assert capsys.readouterr().err.count("not covered") == has_gap, folder


@pytest.mark.slow
def test_a_skip_and_an_exclusion_act_in_a_later_stage(here, capsys):
    found = rows_of(capsys, "seen", "whole", "--steps", "10", "10")
    (here / "out.jsonl").write_text("".join(json.dumps(row) + "\n" for row in found[:2]))
    words = recipe([MAIN, ANNEAL, LONG | {"train_range_to_skip": [9, 9]}, CHAT])
    train([*words, "--exit-interval", "6"])
    train([*words, "--exclude-documents", "out.jsonl"])
    assert series("run/long")[0] is None
    after = rows_of(capsys, "seen", "run", "--steps", "10", "10")
    assert [row.get("excluded_steps") for row in after[:3]] == [[10], [10], None]
    for step, stage in (("5", "anneal"), ("9", "long")):
        scored = rows_of(capsys, "inspect", "--step", step, "--model", "whole")
        mean = sum(row["loss"] for row in scored) / 4
        assert mean == pytest.approx(series(f"whole/{stage}")[0], 1e-6)
    (here / "texts.txt").write_text("best page 7 says 49.\n17+1\n")
    texts = rows_of(capsys, "seen", "run", "--text", "texts.txt")
    assert len({row["file"] for row in texts}) == 2


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [None, 2])
def test_a_recipe_starts_from_a_hugging_face_model_and_exports_its_last_stage(here, lora_rank):
    shared = dict.fromkeys([*LLAMA, "tokenizer_type"]) | {"hf_model": "whole/chat/hf"}
    train(recipe([MAIN, ANNEAL | {"seq_length": 8}, CHAT], **shared, lora_rank=lora_rank))
    assert [path.parent.name for path in (here / "run").glob("*/hf")] == ["chat"]
    assert "| anneal | 4 | 128 | 8 |" in (here / "run/chat/hf/README.md").read_text()


@pytest.mark.slow
def test_kill_9_at_each_new_file_changes_nothing(here, tmp_path):
    marks = ["main/finished", "anneal/.iter_*6.*", "long/config.yaml", "chat/iter_*3", None]
    for number, mark in enumerate(marks):
        log, environment = tmp_path / str(number), {"KILL_AT": f"run/{mark}"}
        statuses = run_on_ranks(1, [recipe()], log, ROOT / "tests/training/kill_at.py", environment)
        assert statuses == [-signal.SIGKILL if mark else 0], (log / "0.log").read_text()
    assert_same_weights("run", "whole")
    assert (here / "run/chat/hf/README.md").read_text() == (
        here / "whole/chat/hf/README.md"
    ).read_text()
