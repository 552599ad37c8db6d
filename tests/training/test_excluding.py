"""Excluded documents and the loss by corpus in real runs."""

import json

import numpy as np
import pytest
import torch

from megatron_lite import main
from megatron_lite.data.batch import IGNORED
from megatron_lite.data.indexed.file import IndexedFile
from megatron_lite.engine.engine import Engine
from tests.backends import tiny_transformers
from tests.engine.layouts import CONTEXT, PIPELINE, SEQUENCE, with_gathering
from tests.model.architectures import HYBRID, MULTI_TOKEN
from tests.support import EOD, EXPERTS, job, series, train, train_on_ranks, weights, write_corpus

EVERYTHING = EXPERTS | HYBRID | MULTI_TOKEN
SHORT = {"train_iters": 3, "eval_iters": 0, "split": "1", "no_compile": True}


def write_data(folder, scrambled=False):
    """The data flags. Scrambling changes only excluded text, away from the files' fingerprints."""
    folder.mkdir()
    a, b = (write_corpus(folder / name, seed, 900) for seed, name in enumerate("ab"))
    documents = [n for n in (*range(70, 420), *range(530, 830)) if n % 4]
    with IndexedFile(a) as file:
        spans = [slice(file.document_start(n), file.document_start(n + 1) - 1) for n in documents]
    tokens = np.fromfile(f"{a}.bin", "<u2")
    for span in spans * scrambled:
        tokens[span] = (tokens[span] * 7 + 1) % EOD
    tokens.tofile(f"{a}.bin")
    (folder / "out").write_text(json.dumps([{"file": str(a), "document": n} for n in documents]))
    return {"data_path": [3, a, 1, b], "exclude_documents": folder / "out", **SHORT}


@pytest.fixture
def steps(monkeypatch):
    """Each step's batch and result."""
    found, train_step = [], Engine.train_step

    def recording(engine, batch, *rest):
        found.append((batch, train_step(engine, batch, *rest)))
        return found[-1][1]

    monkeypatch.setattr(Engine, "train_step", recording)
    return found


def test_excluded_text_reaches_no_weight_and_no_router_counts_padding(tmp_path, steps):
    for name in ("plain", "scrambled"):
        data = write_data(tmp_path / name, name == "scrambled")
        train(job(None, tmp_path / name / "run", EVERYTHING, **data))
    plain, scrambled = (weights(tmp_path / name / "run") for name in ("plain", "scrambled"))
    torch.testing.assert_close(scrambled, plain, rtol=0, atol=0)
    assert {0, 16} < {length for batch, _ in steps for length in batch.lengths}
    for batch, result in steps:
        assert {sum(loads) for loads in result.expert_loads.values()} == {2 * batch.lengths.sum()}


@pytest.mark.parametrize("architecture", ["mixtral", pytest.param("lfm2", marks=pytest.mark.slow)])
def test_transformers_gives_each_corpus_the_same_loss_on_what_remains(
    tmp_path, steps, architecture
):
    folder = tiny_transformers.save_tiny(tmp_path / "model", architecture)
    unset = ("tokenizer_type", "vocab_size", "make_vocab_size_divisible_by")
    flags = dict.fromkeys([*unset, "hidden_dropout", "attention_dropout"])
    flags |= write_data(tmp_path / "data") | {"lr": 0, "log_interval": 3, "no_export_hf": True}
    train(job(None, tmp_path / "run", {}, hf_model=folder, **flags))
    model, losses = tiny_transformers.load(folder), {0: [], 1: []}
    for batch, _ in steps:
        for tokens, labels, corpus in zip(batch.tokens, batch.labels, batch.corpora, strict=True):
            if (real := labels != IGNORED).any():
                logits = model(torch.tensor(tokens[real])[None]).logits[0]
                each = torch.nn.CrossEntropyLoss(reduction="none")(
                    logits, torch.tensor(labels[real])
                )
                losses[corpus] += each.tolist()
    expected = {"a": np.mean(losses[0]), "b": np.mean(losses[1])}
    assert series(tmp_path / "run", "loss_by_corpus") == [pytest.approx(expected, abs=1e-5)]


LAYOUTS = {
    "context": CONTEXT,
    "data": {"micro_batch_size": 1},
    "pipeline": PIPELINE,
    "sequence": SEQUENCE,
    "experts": {"expert_model_parallel_size": 2, "micro_batch_size": 1},
    "zero3": with_gathering({"zero_stage": 3, "micro_batch_size": 1}),
}


@pytest.mark.parametrize(
    "names",
    [["context"], pytest.param([*LAYOUTS][1:], marks=pytest.mark.slow)],
    ids=["one", "others"],
)
def test_the_layout_changes_neither_exclusion_nor_the_loss_by_corpus(tmp_path, names):
    data = write_data(tmp_path / "data") | {"distributed_timeout_minutes": 3}
    train(job(None, tmp_path / "alone", EVERYTHING, **data))
    jobs = [job(None, tmp_path / name, EVERYTHING, **data | LAYOUTS[name]) for name in names]
    train_on_ranks(2, jobs, tmp_path / "logs")
    for name in names:
        for key in ("loss_by_corpus", "grad_norm", "mtp_1_loss", "seq_load_balancing_loss"):
            expected = [pytest.approx(value, abs=1e-4) for value in series(tmp_path / "alone", key)]
            assert len(expected) == 3
            assert series(tmp_path / name, key) == expected, (name, key)


def test_an_exclusion_outlasts_a_launch_that_died_before_it_saved(
    tmp_path, monkeypatch, steps, capsys
):
    data, run = write_data(tmp_path / "data"), tmp_path / "run"
    without = job(None, run, **data | {"exclude_documents": None})
    train([*without, "--exit-interval", "1"])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Engine, "train_step", lambda *_: 1 / 0)
        train(job(None, run, **data))
    train(without)
    assert [batch.lengths is not None for batch, _ in steps] == [False, True, True]

    def inspected(*flags):
        capsys.readouterr()
        assert main(["inspect", str(run), *flags]) == 0
        return capsys.readouterr().out.splitlines()

    for step, (batch, _) in enumerate(steps[:2], 1):
        rows = list(map(json.loads, inspected("--step", str(step), "--json")))
        is_cut = (batch.labels[:, -1] == IGNORED).tolist()
        assert ["excluded_documents" in row for row in rows] == is_cut
    texts = inspected("--step", "2")[1::2]
    shown = [len(text.replace("<EOD>", " EOD ").split()) for text in texts]
    assert [max(0, count - 1) for count in shown] == batch.lengths.tolist()


def test_a_step_with_nothing_left_is_passed_over(tmp_path):
    a, b = (write_corpus(tmp_path / name, seed) for seed, name in enumerate("ab"))
    (tmp_path / "out").write_text(json.dumps([{"file": str(a), "document": n} for n in range(300)]))
    flags = {"global_batch_size": 1, "micro_batch_size": 1, "exclude_documents": tmp_path / "out"}
    train(job([1, a, 1, b], tmp_path / "run", **SHORT | flags | {"train_iters": 4}))
    losses = series(tmp_path / "run")
    assert losses.count(None) == 2
    assert series(tmp_path / "run", "loss_by_corpus") == [{"b": loss} for loss in losses if loss]
