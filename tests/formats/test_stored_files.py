"""What an earlier release stored still opens. Never regenerate a folder here: add a new one."""

import json
import shutil
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron_lite import main
from megatron_lite.monitoring.sinks.entry import LogEntry
from megatron_lite.monitoring.sinks.tensorboard import TAGS
from megatron_lite.monitoring.sinks.wandb import SENT_FILE, SentPoints
from megatron_lite.tokenizer import open_saved_tokenizer
from tests.support import series, train


def test_a_run_in_version_1_formats_goes_on_as_it_did_then(tmp_path, monkeypatch):
    """Indexed data with its sidecar, a config, metrics and a checkpoint, three steps into six."""
    shutil.copytree(Path(__file__).with_name("v1"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    train(["--config", "run/config.yaml", "--load", "run"])
    losses = [5.552304, 5.472397, 5.335417, 5.270716, 5.137350, 5.094039]
    assert series("run") == pytest.approx(losses, abs=1e-4)
    assert series("run", "valid_loss") == pytest.approx([5.273612, 5.100128], abs=1e-4)


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Works in a copy of v1_all, and gives what release 0.1.0 computed from those files.

    That release made them all, with its paths kept relative so that the folder can be moved.
    """
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("v1_all"), tmp_path / "copy"))
    return read_json("expected.json")


def read_json(name):
    return json.loads(Path(name).read_text())


def run(line):
    assert main(line.split()) == 0


@pytest.mark.parametrize("name", ["continued", "lora", "transformers", "seq2seq", "muon", "sophia"])
def test_each_kind_of_run_goes_on_as_it_did_then(stored, name, capsys):
    """Two steps into four, with its cached text or examples, metrics and TensorBoard events."""
    then = stored["runs"][name]
    train(then["flags"].split())
    assert "Resuming after step 2" in "".join(capsys.readouterr())
    assert series(f"runs/{name}") == pytest.approx(then["losses"], abs=1e-4)
    points = EventAccumulator(f"runs/{name}/tensorboard").Reload().Scalars(TAGS["loss"])
    assert [point.value for point in points] == pytest.approx(then["losses"], abs=1e-4)


def test_a_finished_run_is_not_trained_again(stored):
    before = Path("finished/metrics.jsonl").read_bytes()
    shutil.rmtree("runs/continued")
    Path("finished").rename("runs/continued")
    train(stored["runs"]["continued"]["flags"].split())
    assert Path("runs/continued/metrics.jsonl").read_bytes() == before


@pytest.mark.parametrize(
    "model", ["finished", "finished/hf", "exports/adapter", "exports/native", "exports/megatron"]
)
def test_each_kind_of_model_scores_as_it_did_then_and_replaces_old_scores(stored, model):
    flags = "--data text.jsonl --seq-length 32 --output scores/perplexity.json --overwrite"
    tokenizer = "--tokenizer-type ByteTokenizer" * model.endswith("megatron")
    run(f"evaluate perplexity --model {model} {flags} {tokenizer}")
    then, scores = stored["perplexity"][model], read_json("scores/perplexity.json")
    assert scores["loss"] == pytest.approx(then["loss"], abs=1e-5)
    assert (scores["tokens"], scores["model"]) == (then["tokens"], then["model"])


def test_an_evaluation_goes_on_from_its_samples(stored):
    samples = Path("scores/gsm8k.samples.jsonl")
    first, second, third = map(json.loads, samples.read_text().splitlines())
    second["completion"] = "#### 3"  # right, which the model never is
    samples.write_text(f"{json.dumps(first)}\n{json.dumps(second)}\n")
    flags = "--problems problems.jsonl --max-new-tokens 6 --device cpu --output scores/gsm8k.json"
    run(f"evaluate gsm8k --model finished {flags}")
    assert read_json("scores/gsm8k.json")["passed"] == 1
    assert json.loads(samples.read_text().splitlines()[2])["completion"] == third["completion"]


@pytest.mark.parametrize(
    "name", ["bytes", "null", "llama2", "sentencepiece", "gpt2", "added_tokens", "python"]
)
def test_each_kind_of_tokenizer_gives_the_ids_that_it_gave_then(stored, name):
    then, tokenizer = stored["tokenizers"][name], open_saved_tokenizer(Path("tokenizers", name))
    assert tokenizer.encode(then.pop("text")) == then.pop("ids")
    assert {key: getattr(tokenizer, key) for key in then} == then


def test_a_stopped_preprocessing_job_ends_with_the_tokens_of_a_finished_one(stored):
    flags = "--tokenizer-type ByteTokenizer --append-eod --on-bad-line skip"
    run(f"preprocess --input shards {flags} --output-prefix indexed/stopped")
    for suffix in ("bin", "idx"):
        then, now = (Path(f"indexed/{job}_text_document.{suffix}") for job in ("done", "stopped"))
        assert now.read_bytes() == then.read_bytes()
    assert not list(Path("indexed").glob(".*.parts"))


def test_a_data_list_opens(stored, capsys):
    run("inspect list.txt")
    assert "151" in capsys.readouterr().out  # tokens


def test_what_wandb_was_sent_is_not_sent_again(stored):
    sent = SentPoints(Path(SENT_FILE), "/boats/0123456789ab", start_iteration=2)
    assert sent.has(LogEntry("step", 3, 0, 0, {"loss": 1 / 3}))
    assert sent.has(LogEntry("valid", 3, 0, 0, {"valid_loss": 0.25}))
    assert not sent.has(LogEntry("step", 4, 0, 0, {"loss": 1 / 4}))
    sent.close()


def test_a_plan_has_the_keys_that_it_had_then(stored, capsys):
    run(f"train {stored['runs']['muon']['flags']}-2 --dry-run --json --gpu-type h100")
    plan, then = json.loads(capsys.readouterr().out), read_json("plan.json")
    assert plan.keys() >= then.keys() and plan["format_version"] == then["format_version"]
