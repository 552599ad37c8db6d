"""Flags of NVIDIA's Megatron-LM that shape a run, against what its source says that they do."""

import json
import os
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch

from megatron_lite import OPTIMIZER_FACTORIES, main
from megatron_lite.config.parsing.recipe import read_requests
from megatron_lite.config.sections.logging import LoggingConfig
from megatron_lite.data.indexed.file import IndexedFile
from megatron_lite.formats.checkpoint.store import checkpoint_folders
from megatron_lite.monitoring.profiler import Profiler
from megatron_lite.runtime.errors import UserError
from megatron_lite.training.plan.prepare import prepare_run
from tests.config.requests import request, resolved
from tests.reference import train_plainly
from tests.support import EOD, VOCAB_SIZE, job, series, train, train_on_ranks, weights, write_corpus

# 16 tokens a sample. The batch falls too, and has its last size once before.
STAGED = {"step_batch_size_schedule": "0.3K:2 0:4,130:8 420:4", "global_batch_size": None}
STAGED |= {"train_iters": None, "train_samples": 33, "eval_iters": 0}
STAGED_SIZES = [4, 4, 8, 8, 2, 4, 4]  # from samples 0, 8, 18 and 26; the last step overshoots


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("data") / "corpus")


def dry_run(arguments, capsys):
    assert main(["train", *arguments, "--dry-run"]) == 0
    return capsys.readouterr().out


def test_mock_data_has_nvidias_documents_and_resumes_from_another_cache(tmp_path):
    def arguments(run, cache, **options):
        mock_data = {"mock_data": True, "data_cache_path": tmp_path / cache, "train_iters": 4}
        return job(None, tmp_path / run, **mock_data, **options)

    plan = prepare_run(read_requests(arguments("whole", "first"))[0], 1)
    [part] = plan.datasets.train.order.parts.values()
    lengths = np.random.default_rng(0).integers(1, 4096, 100000, np.int32)
    with IndexedFile(part.prefix) as file:
        assert len(part.tokens) == lengths[: file.sequence_count // 3].sum()
        for number in (0, 1, 2999):
            counting = [n % VOCAB_SIZE for n in range(1, lengths[number])]
            assert file.sequence(number).tolist() == [*counting, EOD]
    train(arguments("whole", "first"))
    for cache in ("first", "second"):
        train(arguments("halves", cache, exit_interval=2))
    for key in ("loss", "valid_loss"):
        assert series(tmp_path / "halves", key) == series(tmp_path / "whole", key) != []


def test_mock_data_takes_no_other_data(corpus, tmp_path, capsys):
    assert main(["train", *job(corpus, tmp_path, mock_data=True)]) == 2
    assert "--data-path and --mock-data each name the training data" in capsys.readouterr().err


def test_a_batch_schedule_in_tokens_plans_trains_and_resumes(corpus, tmp_path, capsys):
    arguments = job(corpus, tmp_path, **STAGED, exit_interval=3)
    plan = dry_run(arguments, capsys)
    assert "7 steps, 34 samples" in plan and "8 from sample 8; 2 from sample 18" in plan
    expected = train_plainly(arguments)["loss"]
    for _ in range(3):
        train(arguments)
    assert series(tmp_path, "batch_size") == STAGED_SIZES
    assert series(tmp_path) == pytest.approx(expected, abs=1e-5)
    stored = read_requests(["--config", str(tmp_path / "config.yaml")])[0]
    assert prepare_run(stored, 1).batches.total_samples == sum(STAGED_SIZES)


@pytest.mark.slow
def test_a_batch_schedule_and_fsdp_keep_the_result_on_two_ranks(corpus, tmp_path):
    options = STAGED | {"micro_batch_size": 1, "deterministic_mode": True}
    layouts = {
        "pipeline": {"pipeline_model_parallel_size": 2, "use_megatron_fsdp": True},
        "fsdp": {"use_torch_fsdp2": True},
    }
    options |= {"megatron_flavor": "deepspeed", "optimizer": "adamw", "rotary_interleaved": True}
    jobs = [job(corpus, tmp_path / name, **options, **flags) for name, flags in layouts.items()]
    train_on_ranks(2, jobs, tmp_path / "logs")
    expected = train_plainly(job(corpus, tmp_path / "plain", **options))["loss"]
    for name in layouts:
        assert series(tmp_path / name) == pytest.approx(expected, abs=1e-5)
    assert "ZeRO-3) for" in (tmp_path / "logs/0.log").read_text()


def test_a_batch_schedule_replaces_a_presets_batch():
    config = request("--preset llama2-7b --step-batch-size-schedule 0:768 250B:1.5K").config()
    assert config.batch.size_schedule == [(0, 768), (250 * 10**9 // 4096, 1500)]
    assert not config.batch.global_batch_size


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--step-batch-size-schedule 0:4 64", "takes TOKENS:BATCH pairs"),
        ("--step-batch-size-schedule 0:0", "takes TOKENS:BATCH pairs"),
        ("--step-batch-size-schedule 64:4", "must start at 0"),
        ("--step-batch-size-schedule 0:4 15:8", "one sample apart"),
        ("--step-batch-size-schedule 0:3 64:4", "Each batch .* must be a multiple"),
        ("--step-batch-size-schedule 0:2 9T:4", "the limit is 1,000,000"),
        ("--step-batch-size-schedule 0:4 --global-batch-size 8", "Drop the second flag"),
        ("--step-batch-size-schedule 0:2 64:4 --lr-warmup-iters 2", "as --lr-warmup-samples"),
        ("--save a --save-interval 2 --save-retain-interval 3", "must be a multiple"),
        ("--save a --save-retain-interval 3", "nothing without --save-interval"),
        ("--profile --profile-step-end 10", "must be above --profile-step-start 10"),
        ("--use-torch-fsdp2 --use-megatron-fsdp", "exclude each other"),
        ("--use-rotary-position-embeddings --no-rope-freq [0,1]", "a list of 4 zeros and ones"),
        ("--rotary-interleaved", "nothing without --use-rotary-position-embeddings"),
    ],
)
def test_what_cannot_work_is_refused(line, message):
    with pytest.raises(UserError, match=message):
        resolved(line)


def test_retaining_deletes_only_what_was_saved_under_the_flag(corpus, tmp_path):
    def run(last, **options):
        common = {"save_interval": 1, "eval_iters": 0, "train_iters": 20, "exit_interval": last}
        train(job(corpus, tmp_path, **common, **options))
        return list(checkpoint_folders(tmp_path))

    assert run(2) == [1, 2]
    # Until a step has been applied after the newest, the one before it is the last good one.
    assert run(7, save_retain_interval=4) == [1, 2, 4, 6, 7]
    (tmp_path / "iter_0000007/notes.txt").write_text("mine")
    assert run(11, save_retain_interval=4) == [1, 2, 4, 8, 10, 11]
    assert [path.read_text() for path in tmp_path.glob("*/notes.txt")] == ["mine"]


def test_deterministic_mode_holds_while_the_run_steps(corpus, tmp_path, monkeypatch, capsys):
    seen = []

    class Watching(torch.optim.SGD):
        def step(self):
            with pytest.raises(RuntimeError, match="does not have a deterministic"):
                torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))
            seen.append((os.environ["NCCL_ALGO"], os.environ["CUBLAS_WORKSPACE_CONFIG"]))
            super().step()

    monkeypatch.setitem(OPTIMIZER_FACTORIES, "watching", lambda groups, _: Watching(groups))
    options = {"optimizer": "watching", "train_iters": 2, "deterministic_mode": True}
    with mock.patch.dict(os.environ, CUBLAS_WORKSPACE_CONFIG=":16:8"):
        os.environ.pop("NCCL_ALGO", None)
        train(job(corpus, tmp_path, **options))
        os.environ["NCCL_ALGO"] = "Ring,Tree"
        assert main(["train", *job(corpus, tmp_path, **options, dry_run=True)]) == 2
    assert seen == [("Ring", ":16:8")] * 2 and not torch.are_deterministic_algorithms_enabled()
    assert "cannot hold with NCCL_ALGO=Ring,Tree" in capsys.readouterr().err


def test_the_torch_profile_of_a_resumed_run_has_the_steps_asked_for(corpus, tmp_path):
    options = {"profile": True, "use_pytorch_profiler": True, "train_iters": 6, "eval_iters": 0}
    options |= {"profile_step_start": 3, "profile_step_end": 5, "tensorboard_dir": tmp_path / "tb"}
    for _ in range(2):
        train(job(corpus, tmp_path / "run", **options, exit_interval=3))
    [trace] = (tmp_path / "torch_profile").iterdir()
    names = [event["name"] for event in json.loads(trace.read_text())["traceEvents"]]
    assert "steps4-5" in trace.name and names.count("Optimizer.step#AdamW.step") == 2
    assert request("--profile pt").config().logging.use_pytorch_profiler


@pytest.mark.parametrize(("ranks", "expected"), [((), [11, 12]), ((3,), [11, 12]), ((0,), [])])
def test_nsys_is_told_of_the_steps_on_the_ranks_asked_for(ranks, expected, monkeypatch):
    calls, marked = [], []

    @contextmanager
    def capture():
        calls.append("start")
        yield
        calls.append("stop")

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda.profiler, "profile", capture)
    with Profiler(LoggingConfig(profile=True, profile_ranks=ranks), rank=3) as profiler:
        for step in range(1, 20):
            profiler.step(step, lambda: None)
            marked += [step] * (calls == ["start"])
    assert marked == expected


@pytest.mark.parametrize(
    ("line", "stage"),
    [
        ("--use-torch-fsdp2", 3),
        ("--use-torch-fsdp2 --torch-fsdp2-no-reshard-after-forward", 2),
        ("--use-megatron-fsdp", 3),
        ("--use-megatron-fsdp --data-parallel-sharding-strategy optim_grads", 2),
        ("--use-megatron-fsdp --data-parallel-sharding-strategy optim", 1),
        ("--use-megatron-fsdp --num-experts 2 --expert-model-parallel-size 2", 1),
    ],
)
def test_fsdp_is_the_zero_stage_that_shards_the_same(line, stage):
    assert resolved(f"{line} --disable-bias-linear", 2).parallel.zero_stage == stage
    (notice,) = [notice for notice in request(line).notices if f"ZeRO stage {stage}" in notice]
    assert ("no other stage" in notice) == ("--expert" in line)


def test_a_sharding_strategy_alone_does_nothing_and_says_so():
    found = request("--data-parallel-sharding-strategy optim_grads")
    assert found.config().parallel.zero_stage == 1 and "nothing without" in found.notices[0]


def test_only_the_query_and_key_norms_gain_a_weight_decay(corpus, tmp_path, capsys):
    options = {"train_iters": 1, "eval_iters": 0, "lr_decay_style": "constant"}
    decayed = options | {"apply_wd_to_qk_layernorm": True}
    train(job(corpus, tmp_path / "plain", **options, qk_layernorm=True))
    groups = ["*.key_norm.* wd_mult=2"]
    train(job(corpus, tmp_path / "decayed", **decayed, qk_layernorm=True, parameter_groups=groups))
    plain = weights(tmp_path / "plain")
    for name, tensor in weights(tmp_path / "decayed").items():
        lost = 3e-3 * 0.1 * (("query_norm" in name) + 2 * ("key_norm" in name))  # of a gain of 1
        assert (plain[name] - tensor - lost).abs().max() < 1e-6, name
    assert main(["train", *job(corpus, tmp_path / "refused", **decayed)]) == 2
    assert "needs our decoder with --qk-layernorm" in capsys.readouterr().err


def test_a_json_file_names_the_data_of_each_split(tmp_path):
    path = tmp_path / "data.json"
    stated = {"train": "0.7 books 0.3 code", "valid": [1, "held out"], "test": None}
    path.write_text(json.dumps(stated), encoding="utf-8-sig")
    data = request(f"--per-split-data-args-path {path}").config().data
    assert data.train_data_path == ("0.7", "books", "0.3", "code")
    assert (data.valid_data_path, data.test_data_path) == (("1", "held out"), ())
    for text in ('{"train": "books"}', "[]", "train: books"):
        path.write_text(text)
        with pytest.raises(UserError, match="the keys train, valid and test"):
            request(f"--per-split-data-args-path {path}")
