"""Own loss terms and callbacks on one rank. test_objective.py holds terms to their formula."""

import json
import math

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from megatron_lite import CALLBACKS, LOSS_TERMS, Callback, TokenLoss, main
from megatron_lite.formats.checkpoint.store import find_checkpoint
from tests.faults import inject
from tests.support import job, records, series, train, weights


def size(values, _):
    return values.square().sum(dim=-1)


@pytest.mark.parametrize(
    ("word", "loss", "message"),
    [
        ("mine", TokenLoss(size), "give its weight"),
        ("valid=1", TokenLoss(size), "none that the log has"),
        ("mine=1", size, "register it as"),
        ("mine=1", TokenLoss(size, [3]), "its layers must be"),
        ("mine=1", TokenLoss(lambda x, _: x.sum()), "must return [tokens]"),
        ("mine=1", TokenLoss(lambda x, _: size(x - x.mean(0), _)), "depend on it alone"),
        ("mine=1", TokenLoss(lambda x, y: (x.argmax(-1) == y).float()), "has no gradient"),
        ("mine=1", TokenLoss(lambda x, _: x @ nn.Parameter(torch.ones(32)), [0]), "has weights"),
    ],
)
def test_a_dry_run_refuses_a_term(corpus, tmp_path, capsys, word, loss, message):
    LOSS_TERMS[word.split("=")[0]] = loss
    assert main(["train", *job(corpus, tmp_path, loss_terms=word, dry_run=True)]) == 2
    assert message in capsys.readouterr().err


class Counter(Callback):
    """It stops the run at its second validation."""

    def __init__(self):
        self.state = {"steps": 0, "saves": 0, "losses": [math.inf]}

    def after_step(self, run):
        self.state["steps"] += 1
        run.log("loss", run.loss)

    def after_evaluation(self, run, results):
        self.state["losses"].append(results["valid_loss"])
        run.log("validations", len(self.state["losses"]) - 1)
        if len(self.state["losses"]) == 3:
            run.stop("enough")

    def after_save(self, run, path):
        self.state["saves"] += 1
        run.log("saved", run.step)
        for name, tensor in weights(path).items():
            assert torch.equal(run.tensor(name), tensor)


def test_a_callback_logs_stops_and_keeps_its_state_and_a_resume_needs_it(corpus, tmp_path, capsys):
    CALLBACKS["counter"], LOSS_TERMS["size"] = Counter, TokenLoss(size, [0])
    options = {"eval_interval": 2, "eval_iters": 1, "callbacks": "counter", "loss_terms": "size=1"}
    train(job(corpus, tmp_path, **options, exit_interval=2))

    def refusal(**changes):
        capsys.readouterr()
        assert main(["train", *job(corpus, tmp_path, **options | changes)]) == 2
        return capsys.readouterr().err

    assert "--callbacks counter is missing" in refusal(callbacks=None)
    assert "--loss-terms size=1 -> none" in refusal(loss_terms=None)
    CALLBACKS["counter"] = type("Other", (Counter,), {})
    LOSS_TERMS["size"] = TokenLoss(size, [1])
    assert "--callbacks counter has another class" in (error := refusal())
    assert "--loss-terms size computes something else" in error
    CALLBACKS["counter"], LOSS_TERMS["size"] = Counter, TokenLoss(size, [0])

    for _ in range(2):  # The second launch comes to the same verdict, and trains nothing.
        train(job(corpus, tmp_path, **options))
        assert "Stopped after step 4: the callback counter (enough)." in capsys.readouterr().err
    state = json.loads(find_checkpoint(tmp_path).progress.callback_states["counter"])
    assert state == {
        "steps": 4,
        "saves": 1,
        "losses": [math.inf, series(tmp_path, "valid_loss")[0]],
    }
    assert series(tmp_path, "counter/loss") == series(tmp_path)
    assert series(tmp_path, "counter/validations") == [1, 2]
    assert [row["iteration"] for row in records(tmp_path, "counter/saved")] == [2, 4]
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("counter/validations")] == [1, 2]
    assert not (tmp_path / "finished").exists()


def test_the_checkpoint_before_a_bad_last_step_has_the_state_before_it(
    corpus, tmp_path, monkeypatch
):
    CALLBACKS["counter"] = Counter
    inject(monkeypatch.setattr, {3: (0, math.nan)})
    assert main(["train", *job(corpus, tmp_path, callbacks="counter", train_iters=3)]) == 1
    progress = find_checkpoint(tmp_path).progress
    assert progress.iteration == json.loads(progress.callback_states["counter"])["steps"] == 2


def test_a_callback_without_any_of_the_methods_is_refused(corpus, tmp_path, capsys):
    CALLBACKS["typo"] = type("Typo", (Callback,), {"on_step_end": print})
    assert main(["train", *job(corpus, tmp_path, callbacks="typo", dry_run=True)]) == 2
    assert "does nothing. Override one of after_step" in capsys.readouterr().err


@pytest.mark.parametrize("state", [{1: 2}, (1,), torch.ones(1)])
def test_a_state_that_json_would_change_is_refused(corpus, tmp_path, capsys, state):
    CALLBACKS["odd"] = type("Odd", (Callback,), {"state": state})
    assert main(["train", *job(corpus, tmp_path, callbacks="odd", dry_run=True)]) == 2
    assert "would not survive a checkpoint" in capsys.readouterr().err
