"""What a run's validation reports: each corpus's loss, bits per byte and the tasks."""

import math

import pytest
import torch

from megatron_lite import main
from megatron_lite.engine.engine import Engine
from megatron_lite.formats.checkpoint.store import find_checkpoint
from megatron_lite.formats.hf.model_card import model_card
from megatron_lite.monitoring.plot import draw
from megatron_lite.monitoring.plot_data import read_runs
from megatron_lite.monitoring.sinks import tensorboard, wandb
from megatron_lite.monitoring.sinks.entry import LogEntry
from tests.backends import tiny_transformers
from tests.evaluation.files import scores_of, write_rows
from tests.evaluation.published import hugging_face_rows
from tests.support import (
    EXPERTS,
    LLAMA,
    job,
    records,
    series,
    train,
    train_on_ranks,
    weights,
    write_corpus,
)

BYTES = {"tokenizer_type": "ByteTokenizer", "vocab_size": None}
DROPOUT = {"hidden_dropout": 0.1, "attention_dropout": 0.1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("validation")
    for seed, name in enumerate("abc"):
        write_corpus(folder / name, seed)
    for name, rows in hugging_face_rows(7).items():
        write_rows(folder / f"{name}.jsonl", rows)
    return folder


def tasks_in(folder):
    return [folder / "hellaswag.jsonl", folder / "piqa.jsonl"]


def arguments(folder, run, model=LLAMA, **options):
    usual = BYTES | {"seq_length": 48, "train_iters": 2, "eval_interval": 1, "eval_iters": 1}
    usual |= {"init_method_std": 0.2, "eval_tasks": tasks_in(folder)}
    return job([1, folder / "a", 3, folder / "b"], folder / run, model, **usual | options)


def assert_same_scores(found, expected):
    assert found.keys() == expected.keys()
    for name, scores in expected.items():
        assert found[name] == pytest.approx(scores, rel=1e-5), name


def stored_scores(run, files, *flags):
    words = ["multiple-choice", "--model", run, "--problems", *files, *flags]
    return scores_of(run.with_name(f"{run.name}.json"), *words)["tasks"]


def test_the_same_weights_score_the_same_in_any_mix(folder, monkeypatch):
    def validated(run, mix, **options):
        train(job(mix, folder / run, lr=0, train_iters=1, **options))
        return records(folder / run, "valid_loss")[-1]

    a, b, c = (folder / name for name in "abc")
    first, second = validated("first", [1, a, 3, b]), validated("second", [5, c, 1, b, 94, a])
    by_corpus = second["valid_loss_by_corpus"]
    assert first["valid_loss_by_corpus"] == {name: by_corpus[name] for name in "ab"}
    mean = 0.94 * by_corpus["a"] + 0.01 * by_corpus["b"] + 0.05 * by_corpus["c"]
    assert second["valid_loss"] == pytest.approx(mean, abs=1e-12)
    assert "valid_bits_per_byte" not in second  # NullTokenizer's ids are no text.

    shapes, cut = set(), Engine._micro_batches

    def watched(engine, batch, *more, training=True, **options):
        batches = cut(engine, batch, *more, training=training, **options)
        shapes.update((training, len(each.tokens)) for each in batches)
        return batches

    monkeypatch.setattr(Engine, "_micro_batches", watched)
    sizes = {"eval_micro_batch_size": 3, "eval_global_batch_size": 4, "eval_iters": 4}
    resized = validated("resized", [1, a, 3, b], **sizes)
    assert resized["valid_loss_by_corpus"] == pytest.approx(first["valid_loss_by_corpus"], abs=1e-6)
    assert shapes == {(True, 2), (False, 3)}


@pytest.mark.parametrize("masked", [False, True])
def test_bits_per_byte_count_the_text_of_the_scored_tokens(tmp_path, masked):
    data = {}
    for name, letter in (("train_data", "\u00e8"), ("valid_data", "\u00e9")):
        rows = [{"text": f"{letter}{number}"} for number in range(9)]  # 3 bytes and an EOD
        data[name] = write_rows(tmp_path / f"{name[0]}.jsonl", rows)
    flags = BYTES | data | {"data_cache_path": tmp_path / "cache", "split": None}
    train(job(None, tmp_path / "run", train_iters=1, eod_mask_loss=masked, **flags))
    line = records(tmp_path / "run", "valid_loss")[-1]
    tokens_per_byte = 3 / 2 if masked else 4 / 3  # The mask hides the byte after an EOD.
    bits = line["valid_loss"] * tokens_per_byte / math.log(2)
    assert line["valid_bits_per_byte"] == pytest.approx(bits)


def test_tasks_change_no_weight_equal_the_stored_models_and_are_shown(folder, capsys):
    train(arguments(folder, "plain", EXPERTS, eval_tasks=None, eval_iters=0, **DROPOUT))
    train(arguments(folder, "scored", EXPERTS, **DROPOUT))
    run, shown = folder / "scored", capsys.readouterr().out
    assert any("bias" in name and weight.any() for name, weight in weights(run).items())
    torch.testing.assert_close(weights(run), weights(folder / "plain"), atol=0, rtol=0)
    first, last = series(run, "tasks")
    assert first != last
    assert_same_scores(last, stored_scores(run, tasks_in(folder)))

    line, bits = records(run, "tasks")[-1], last["piqa"]["gold_bits_per_byte"]
    assert f"task piqa at iteration 2 | accuracy={last['piqa']['accuracy']:.4f}" in shown
    assert f"bits per byte={line['valid_bits_per_byte']:.6f}" in shown
    for names in (tensorboard.TAGS, wandb.KEYS):
        sent = LogEntry("valid", 2, 0, 0, line).named(names)
        assert sent["tasks/piqa/gold_bits_per_byte"] == bits
        assert sent[names["valid_bits_per_byte"]] == line["valid_bits_per_byte"]
    figure = draw(read_runs([str(run)]), "steps", None)
    curves = {axes.get_title("left"): axes.lines for axes in figure.axes}
    assert curves["piqa: gold_bits_per_byte"][0].get_ydata()[-1] == pytest.approx(bits)
    assert len(curves["Validation bits per byte"][0].get_ydata()) == 2
    card = model_card(find_checkpoint(run), None)
    assert f"| piqa accuracy at step 2 | {last['piqa']['accuracy']:.5g} |" in card


def test_tasks_alone_are_logged_once_across_a_resume(folder):
    for _ in range(2):
        train(arguments(folder, "alone", eval_iters=0, exit_interval=1))
    lines = records(folder / "alone", "tasks")
    assert [line["iteration"] for line in lines] == [1, 2] and "valid_loss" not in lines[0]


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_bad_task_stops_the_start(folder, capsys, dry_run):
    path = write_rows(folder / "bad.jsonl", [{"query": "a", "choices": ["b", "c"], "gold": 2}])
    assert main(["train", *arguments(folder, "bad", eval_tasks=path, dry_run=dry_run)]) == 2
    assert f"{path}, line 1" in capsys.readouterr().err and not (folder / "bad").exists()


PIPELINE, TENSOR = {"pipeline_model_parallel_size": 2}, {"tensor_model_parallel_size": 2}
LAYOUTS = {
    "data": {"eval_micro_batch_size": 3},
    "zero3": {"zero_stage": 3},
    "tensor": TENSOR,
    "sequence": TENSOR | {"sequence_parallel": True},
    "context": {"context_parallel_size": 2},
    "pipeline": PIPELINE | {"eval_micro_batch_size": 3},
    "interleaved": PIPELINE | {"num_virtual_stages_per_pipeline_rank": 2},
    "expert": {"expert_model_parallel_size": 2},
}


@pytest.mark.slow
def test_every_layout_scores_as_one_rank(folder):
    model = EXPERTS | {"num_layers": 4, "moe_layer_freq": "[0]+[1]*3"}
    train(arguments(folder, "one", model))
    jobs = [arguments(folder, name, model, **layout) for name, layout in LAYOUTS.items()]
    unscored = {name: LAYOUTS[name] | DROPOUT for name in ("zero3", "pipeline", "expert")}
    for name, layout in unscored.items():
        jobs.append(arguments(folder, f"{name}-with", model, **layout))
        jobs.append(arguments(folder, f"{name}-no", model, **layout, eval_tasks=None, eval_iters=0))
    train_on_ranks(
        2, [[*each, "--distributed-timeout-minutes", "2"] for each in jobs], folder / "2"
    )
    expected = records(folder / "one", "tasks")[-1]
    for name in LAYOUTS:
        found = records(folder / name, "tasks")[-1]
        assert_same_scores(found["tasks"], expected["tasks"])
        for key in ("valid_loss", "valid_bits_per_byte", "valid_loss_by_corpus"):
            assert found[key] == pytest.approx(expected[key], rel=1e-5), (name, key)
    for name in unscored:
        pair = (weights(folder / f"{name}-{each}") for each in ("with", "no"))
        torch.testing.assert_close(*pair, atol=0, rtol=0)


@pytest.mark.slow
def test_lora_and_transformers_models_score_as_their_checkpoints(folder):
    lora, zero3 = {"lora_rank": 4, "lr": 0.01}, {"zero_stage": 3}
    cases = {
        "native-lora": ("llama", lora | TENSOR),
        "transformers": ("gpt_neox", zero3),
        "peft": ("phi", lora),
    }
    usual = {"eval_tasks": tasks_in(folder), "train_iters": 2, "distributed_timeout_minutes": 2}
    jobs = [
        tiny_transformers.job(
            tiny_transformers.save_tiny(folder / kind, kind), folder / run, **usual | options
        )
        for run, (kind, options) in cases.items()
    ]
    train_on_ranks(2, jobs, folder / "tuned")
    for run in cases:
        before, after = series(folder / run, "tasks")
        assert before != after
        assert_same_scores(
            after, stored_scores(folder / run, tasks_in(folder), "--seq-length", 160)
        )


@pytest.mark.slow
def test_tasks_compile_nothing(folder, monkeypatch):
    monkeypatch.setattr("megatron_lite.training.models.COMPILE_BACKEND", "aot_eager")

    def graphs(run, **options):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        train(arguments(folder, run, compile=True, **options))
        return torch._dynamo.utils.counters["stats"]["unique_graphs"]

    assert graphs("compiled") == graphs("bare", eval_tasks=None) > 0
    torch.testing.assert_close(
        weights(folder / "compiled"), weights(folder / "bare"), atol=0, rtol=0
    )
