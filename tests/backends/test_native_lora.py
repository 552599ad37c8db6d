"""LoRA on our decoder trains what peft does, under every layout."""

import peft
import pytest
import torch

from megatron_lite import main
from megatron_lite.backends import lora
from megatron_lite.families.registry import NoNativeForm
from tests.backends.tiny_transformers import job, load, reference_loss, save_tiny
from tests.chat.chats import sums
from tests.engine.layouts import CONTEXT, GATHER_EVERYTHING, PIPELINE, SEQUENCE, TENSOR
from tests.formats.models import TINY, hf_model
from tests.support import series, train, train_on_ranks, weights

LORA = {"lora_rank": 4, "lr": 0.01, "train_iters": 4}
# ChatML's tokens are new to these models, so their rows are trained too.
MODELS = {
    "llama": {"chat_template": None},
    "qwen2": {"chat_template": None, "lora_target_modules": ["q_proj", "v_proj", "down_proj"]},
    "gpt2": {},  # One adapter spans query, key and value.
}
LAYOUTS = {
    "tensor": TENSOR,
    "sequence": SEQUENCE,
    "context": CONTEXT | {"zero_stage": 3} | GATHER_EVERYTHING,
    "pipeline": PIPELINE | {"recompute_granularity": "full"},
}


def without_a_native_form(*_):
    raise NoNativeForm("The test wants peft to run it.")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lora")


@pytest.fixture(scope="module")
def arguments(folder):
    for model in MODELS:
        save_tiny(folder / model, model)

    def of(model, run, **options):
        return job(folder / model, folder / f"{model}-{run}", **LORA | MODELS[model] | options)

    for model in MODELS:
        train(of(model, "alone"))
    return of


@pytest.fixture(scope="module")
def two_ranks(folder, arguments):
    jobs = [arguments(m, name, **layout) for m in MODELS for name, layout in LAYOUTS.items()]
    train_on_ranks(2, jobs, folder / "logs")


def assert_same_training(run, expected):
    for key in ("loss", "grad_norm", "valid_loss"):
        assert series(run, key) == pytest.approx(series(expected, key), abs=1e-5, rel=1e-5), key
    torch.testing.assert_close(weights(run), weights(expected), atol=1e-4, rtol=0)


@pytest.mark.slow  # The pairwise sample in tests/engine has one of these models.
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("model", MODELS)
def test_two_ranks_equal_one(folder, two_ranks, model, layout):
    assert_same_training(folder / f"{model}-{layout}", folder / f"{model}-alone")


@pytest.mark.parametrize("model", MODELS)
def test_peft_goes_on_from_our_checkpoint_as_we_do(folder, arguments, model, monkeypatch, capsys):
    train(arguments(model, "peft", exit_interval=1))
    assert "LoRA runs in transformers" not in "".join(capsys.readouterr())
    monkeypatch.setattr(lora, "_find_targets", without_a_native_form)
    train(arguments(model, "peft"))
    assert "LoRA runs in transformers" in "".join(capsys.readouterr())
    assert_same_training(folder / f"{model}-peft", folder / f"{model}-alone")


@pytest.mark.slow
@pytest.mark.parametrize("family", TINY)
def test_the_newer_families_train_the_adapters_that_peft_loads(tmp_path, capsys, family):
    base = hf_model(tmp_path / "base", family, max_position_embeddings=256)
    targets = {
        name.rpartition(".")[2] for name, module in base.named_modules() if is_target(name, module)
    }
    options = LORA | {"lora_target_modules": sorted(targets), "export_hf": True}
    train(job(tmp_path / "base", tmp_path / "run", **options))
    assert "LoRA runs in transformers" not in "".join(capsys.readouterr())
    before, *_, after = series(tmp_path / "run", "valid_loss")
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "run/hf")
    assert after < before - 0.01
    assert reference_loss(adapted, sums(4, 12)).item() == pytest.approx(after, abs=1e-4)
    train_on_ranks(2, [job(tmp_path / "base", tmp_path / "split", **options | SEQUENCE)], tmp_path)
    assert_same_training(tmp_path / "split", tmp_path / "run")


def test_balancing_is_the_bases_unless_a_flag_turns_it_off(tmp_path):
    hf_model(tmp_path / "base", "mixtral", max_position_embeddings=256, router_aux_loss_coef=1.0)
    options = LORA | {"lora_target_modules": "q_proj", "train_iters": 1}
    train(job(tmp_path / "base", tmp_path / "on", **options))
    train(job(tmp_path / "base", tmp_path / "off", **options, moe_aux_loss_coeff=0))
    on, off = (series(tmp_path / run, "grad_norm")[0] for run in ("on", "off"))
    assert series(tmp_path / "on") == series(tmp_path / "off") and abs(on - off) > 1e-4


def test_a_mixture_that_transformers_runs_refuses_the_flag(tmp_path, capsys):
    hf_model(tmp_path / "base", "mixtral", max_position_embeddings=256)
    words = job(tmp_path / "base", None, **LORA, moe_aux_loss_coeff=0, dry_run=True)
    assert main(["train", *words]) == 2
    assert "router_aux_loss_coef of its config (0.001)" in capsys.readouterr().err


def is_target(name, module):
    return isinstance(module, torch.nn.Linear) and "attn." in name


def test_dropout_changes_training_and_not_validation(folder, arguments):
    train(arguments("gpt2", "dropout", lora_dropout=0.5, export_hf=True))
    run = folder / "gpt2-dropout"
    assert abs(series(run)[-1] - series(folder / "gpt2-alone")[-1]) > 1e-4
    adapted = peft.PeftModel.from_pretrained(load(folder / "gpt2"), run / "hf")
    expected = reference_loss(adapted, sums(4, 12)).item()
    assert series(run, "valid_loss")[-1] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"quantize": "4bit"}, "--quantize"), ({"lora_target_modules": "lm_head"}, "not lm_head")],
)
def test_what_transformers_must_run_is_refused_a_split(arguments, capsys, options, cause):
    words = arguments("gpt2", "refused", **TENSOR | options, dry_run=True, world_size=2)
    assert main(["train", *words]) == 2
    message = capsys.readouterr().err.split("error")[-1]
    assert "data parallelism only" in message and cause in message
    assert "--tensor-model-parallel-size 1" in message
