"""Real training that starts from Megatron's or Hugging Face's files."""

import json
import math
import shutil

import pytest
import torch
import transformers

from megatron_lite import main
from megatron_lite.config.parsing.recipe import read_requests
from megatron_lite.formats.checkpoint.store import find_checkpoint
from megatron_lite.formats.sources import open_source
from megatron_lite.model.decoder import Decoder
from megatron_lite.training.plan.prepare import prepare_run
from tests.formats.models import edit_json, gap, hf_model, load_hf, read_json, stored_tensors
from tests.reference import tensors_of
from tests.support import job, records, series, train, train_on_ranks, write_corpus

TEXT = "When in disgrace with fortune and men's eyes, I all alone beweep my outcast state. "
NO_DATA_OR_TOKENIZER = dict.fromkeys(("data_path", "split", "tokenizer_type", "vocab_size"))


@pytest.fixture
def text(tmp_path):
    rows = [json.dumps({"text": f"{number}. {TEXT}"}) + "\n" for number in range(200)]
    (tmp_path / "text.jsonl").write_text("".join(rows))
    return tmp_path / "text.jsonl"


def continued(model, text, save, **options):
    data = {"hf_model": model, "train_data": text, "data_cache_path": save.parent / "cache"}
    defaults = NO_DATA_OR_TOKENIZER | data | {"split": "80,20,0", "train_iters": 4}
    return job(None, save, {}, **defaults | options)


def samples(arguments, split, numbers):
    """The inputs and labels that the run will read."""
    plan = prepare_run(read_requests(arguments)[0], 2 if "--pipeline" in str(arguments) else 1)
    stream = plan.datasets.train if split == "train" else plan.datasets.valid[0].stream
    batch = stream.batch(numbers)
    return torch.as_tensor(batch.tokens).long(), torch.as_tensor(batch.labels).long()


def loss_of(logits, labels):
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


@torch.no_grad()
def reference_loss(model, tokens, labels):
    return loss_of(model(tokens).logits, labels).item()


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_a_run_starts_at_the_loss_of_transformers_and_ends_with_a_folder(family, text, tmp_path):
    model = hf_model(tmp_path / "base", family, dtype=torch.bfloat16)
    arguments = continued(tmp_path / "base", text, tmp_path / "run")
    first, valid = samples(arguments, "train", range(8)), samples(arguments, "valid", range(16))
    train(arguments)

    assert series(tmp_path / "run")[0] == pytest.approx(reference_loss(model, *first), abs=1e-5)
    before, *_, after = series(tmp_path / "run", "valid_loss")
    assert before == pytest.approx(reference_loss(model, *valid), abs=1e-5)
    exported = load_hf(tmp_path / "run/hf")
    assert type(exported) is type(model) and after < before
    assert after == pytest.approx(reference_loss(exported, *valid), abs=1e-5)
    card = (tmp_path / "run/hf/README.md").read_text()
    assert f"| valid_loss at step 4 | {after:.5g} |" in card and str(tmp_path) not in card


def test_a_bf16_run_of_a_bf16_model_is_published_in_bf16(hub, text, tmp_path):
    hf_model(tmp_path / "base", dtype=torch.bfloat16)
    options = {"bf16": True, "train_iters": 1, "push_to_hub": "me/tuned"}
    train(continued(tmp_path / "base", text, tmp_path / "run", **options))
    assert {t.dtype for t in stored_tensors(tmp_path / "run/hf").values()} == {torch.bfloat16}
    uploaded = hub.repos["me/tuned"]["files"]["model.safetensors"]
    assert uploaded == (tmp_path / "run/hf/model.safetensors").read_bytes()


def test_a_missing_token_stops_the_run_before_it_trains(
    hub, llama, text, tmp_path, monkeypatch, capsys
):
    monkeypatch.delenv("HF_TOKEN")
    assert main(["train", *continued(llama, text, tmp_path / "run", push_to_hub="me/x")]) == 2
    assert "HF_TOKEN" in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_new_tokens_start_at_the_mean_and_reach_the_export(text, tmp_path):
    base = hf_model(tmp_path / "base", vocab_size=257)
    options = {"add_tokens": ["disgrace", "beweep"], "lr": 1e-9, "train_iters": 1}
    train(continued(tmp_path / "base", text, tmp_path / "run", **options))
    grown = load_hf(tmp_path / "run/hf")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        old = base.get_parameter(name)
        torch.testing.assert_close(
            grown.get_parameter(name), torch.cat([old, old.mean(0).expand(2, -1)])
        )
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "run/hf").encode("beweep") == [258]


@pytest.mark.parametrize("kind", ["linear", "llama3", "yarn"])
def test_a_longer_context_trains_as_transformers_reads_it(kind, llama, text, tmp_path, capsys):
    edit_json(llama / "tokenizer_config.json", model_max_length=64)
    options = {"seq_length": 128, "train_iters": 1, "global_batch_size": 2, "eval_iters": 0}
    assert main(["train", *continued(llama, text, tmp_path / "run", **options)]) == 2
    assert "--rope-scaling-type yarn --rope-scaling-factor 2" in capsys.readouterr().err

    options |= {"rope_scaling_type": kind, "rope_scaling_factor": 2}
    arguments = continued(llama, text, tmp_path / "run", **options)
    tokens, labels = samples(arguments, "train", range(2))
    train(arguments)
    written = read_json(tmp_path / "run/hf/config.json")
    assert (written["max_position_embeddings"], written["rope_scaling"]["rope_type"]) == (128, kind)
    assert written["rope_scaling"].get("original_max_position_embeddings", 64) == 64
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "run/hf").model_max_length == 128
    stretched = load_hf(tmp_path / "run/hf")
    assert gap(stretched, find_checkpoint(tmp_path / "run"), tokens) < 1e-4
    stretched.load_state_dict(load_hf(llama).state_dict())
    expected = reference_loss(stretched, tokens, labels)
    assert series(tmp_path / "run") == pytest.approx([expected], abs=1e-5)


def test_a_running_megatron_job_switches_to_us(reference_data, tmp_path, capsys):
    run = shutil.copytree(reference_data / "megatron/mds-tp1", tmp_path / "run")
    run.chmod(0o700)
    theirs = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    old = open_source(str(run))
    flags = {  # the job's own, as its checkpoint records them
        "load": run,
        "tokenizer_type": "Llama2Tokenizer",
        "tokenizer_model": reference_data / "megatron/tokenizer.model",
        "vocab_size": None,
        "seq_length": 32,
        "global_batch_size": 2,
        "lr": 1e-3,
        "lr_decay_style": "linear",
        "weight_decay": 0.01,
        "clip_grad": 0,
        "save_interval": 1,
        "keep_last": 1,
    }
    arguments = job(write_corpus(tmp_path / "corpus"), run, {}, **flags)
    plan = prepare_run(read_requests(arguments)[0], 1)
    batch = plan.datasets.train.batch(range(4, 6))
    train([*arguments, "--exit-interval", "3"])
    log = capsys.readouterr().err

    (step,) = records(run)
    assert (step["iteration"], step["consumed_samples"], step["consumed_tokens"]) == (3, 6, 192)
    # The update that Megatron would have made next: AdamW's third, at the schedule's 8e-4.
    model = Decoder(old.model_config).load(old.weight)
    hidden = model.transform(torch.as_tensor(batch.tokens).long())
    logits = model.head.norm(hidden) @ model.head.output.weight.T
    loss_of(logits, torch.as_tensor(batch.labels).long()).backward()
    for name, weight in tensors_of(model).items():
        optimizer = torch.optim.AdamW([weight], lr=8e-4, weight_decay=0.01 * (weight.ndim == 2))
        moments = {key: old.optimizer_tensor(name, key) for key in ("exp_avg", "exp_avg_sq")}
        optimizer.state[weight] = moments | {"step": torch.tensor(2.0)}
        optimizer.step()
        torch.testing.assert_close(find_checkpoint(run).weight(name), weight, rtol=0, atol=2e-6)

    train(arguments)
    assert series(run, "iteration")[-1] == 10
    assert [path.name for path in run.glob("iter_*")] == ["iter_0000010"]
    assert all(path.read_bytes() == content for path, content in theirs.items())
    assert "data order" in log


def test_pruning_spares_megatrons_iter_folders(reference_data, tmp_path):
    run = shutil.copytree(reference_data / "megatron/legacy-tp2", tmp_path / "run")
    run.chmod(0o700)
    theirs = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    flags = {"load": run, "save_interval": 1, "keep_last": 1, "exit_interval": 5, "lr": 1e-3}
    flags |= {"global_batch_size": 2, "lr_decay_style": "linear", "vocab_size": 299}
    train(job(write_corpus(tmp_path / "corpus"), run, {}, **flags))
    kept = ["iter_0000002", "iter_0000004", "iter_0000005"]  # theirs, the last good, the newest
    assert sorted(path.name for path in run.glob("iter_*")) == kept
    assert all(path.read_bytes() == content for path, content in theirs.items())
    assert open_source(str(run)).progress.iteration == 5
    assert open_source(str(run), tag="2").progress.iteration == 2


@pytest.mark.slow
def test_smollm2_continues_on_shakespeare_in_two_stages(reference_data, tmp_path):
    name, run = "HuggingFaceTB/SmolLM2-135M", tmp_path / "run"
    options = {"pipeline_model_parallel_size": 2, "seq_length": 128, "split": "90,10,0"}
    options |= {"global_batch_size": 4, "train_iters": 6, "lr": 5e-5, "no_save_optim": True}
    arguments = continued(
        name, reference_data / "tinyshakespeare.txt", run, **options, eval_interval=6
    )
    valid = samples(arguments, "valid", range(8))
    train_on_ranks(2, [arguments], tmp_path / "logs")

    before, *_, after = series(run, "valid_ppl")
    expected = [math.exp(reference_loss(load_hf(place), *valid)) for place in (name, run / "hf")]
    print(f"perplexity {before:.4f} -> {after:.4f}; transformers computes {expected}")
    assert [before, after] == pytest.approx(expected, rel=1e-4)
    assert after < before
    shutil.rmtree(run)
