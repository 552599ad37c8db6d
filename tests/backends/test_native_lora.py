"""LoRA on our decoder trains what peft does, under every layout."""

import peft
import pytest
import torch

from megatron_lite import main
from megatron_lite.backends import lora
from megatron_lite.backends.transformers.token_rows import survey
from megatron_lite.families.registry import NoNativeForm
from megatron_lite.parallel.mesh import Group, Mesh
from megatron_lite.tokenizer import ByteTokenizer
from tests.backends.tiny_transformers import job, load, reference_loss, save_tiny
from tests.chat.chats import sums
from tests.engine.layouts import CONTEXT, GATHER_EVERYTHING, PIPELINE, SEQUENCE, TENSOR
from tests.formats.models import TINY, hf_model
from tests.support import ROOT, output_of, series, train, train_on_ranks, weights

LORA = {"lora_rank": 4, "lr": 0.01, "train_iters": 4}
# ChatML's tokens are new to these models, so their rows are trained too.
MODELS = {
    "llama": {"chat_template": None},
    "qwen2": {"chat_template": None, "lora_target_modules": ["q_proj", "down_proj", "lm_head"]},
    "gpt2": {},  # One adapter spans query, key and value.
    "mixtral": {},  # peft's default targets include the router and the routed experts.
}
# Without balancing, which transformers pools over the layers.
MIXTRAL = {"max_position_embeddings": 256, "router_aux_loss_coef": 0.0}
LAYOUTS = {
    "tensor": TENSOR,
    "sequence": SEQUENCE,
    "context": CONTEXT | {"zero_stage": 3} | GATHER_EVERYTHING,
    "pipeline": PIPELINE | {"recompute_granularity": "full"},
    "expert": {"expert_model_parallel_size": 2, "recompute_granularity": "selective"},
}
CASES = [(m, name) for m in MODELS for name in LAYOUTS if name != "expert" or m == "mixtral"]


def without_a_native_form(*_):
    raise NoNativeForm("The test wants peft to run it.")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lora")


@pytest.fixture(scope="module")
def arguments(folder):
    for model in MODELS.keys() - {"mixtral"}:
        save_tiny(folder / model, model)
    hf_model(folder / "mixtral", "mixtral", **MIXTRAL)

    def of(model, run, **options):
        return job(folder / model, folder / f"{model}-{run}", **LORA | MODELS[model] | options)

    for model in MODELS:
        train(of(model, "alone"))
    return of


@pytest.fixture(scope="module")
def two_ranks(folder, arguments):
    jobs = [arguments(m, name, **LAYOUTS[name]) for m, name in CASES]
    train_on_ranks(2, jobs, folder / "logs")


def assert_same_training(run, expected):
    for key in ("loss", "grad_norm", "valid_loss"):
        assert series(run, key) == pytest.approx(series(expected, key), abs=1e-5, rel=1e-5), key
    torch.testing.assert_close(weights(run), weights(expected), atol=1e-4, rtol=0)


@pytest.mark.slow  # The pairwise sample in tests/engine has one of these models.
@pytest.mark.parametrize(("model", "layout"), CASES)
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
    # Adam would scale up the rounding of these random models' smallest gradients.
    options = LORA | {"export_hf": True, "optimizer": "sgd", "lr": 0.02}
    train(job(tmp_path / "base", tmp_path / "run", **options))
    assert "LoRA runs in transformers" not in "".join(capsys.readouterr())
    before, *_, after = series(tmp_path / "run", "valid_loss")
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "run/hf")
    assert after < before - 0.01
    assert reference_loss(adapted, sums(4, 12)).item() == pytest.approx(after, abs=1e-4)
    train_on_ranks(2, [job(tmp_path / "base", tmp_path / "split", **options | SEQUENCE)], tmp_path)
    assert_same_training(tmp_path / "split", tmp_path / "run")


@pytest.mark.slow
def test_experts_and_an_untied_output_layer_under_expert_and_tensor_parallelism(tmp_path, capsys):
    """Shared experts, a dense layer and a router with a bias, beside the routed experts."""
    base = hf_model(tmp_path / "base", "glm4_moe", max_position_embeddings=256)
    targets = ["gate", "gate_proj", "up_proj", "down_proj", "lm_head"]
    options = LORA | {"lora_target_modules": targets, "optimizer": "muon", "export_hf": True}
    train(job(tmp_path / "base", tmp_path / "run", **options))
    assert "LoRA runs in transformers" not in "".join(capsys.readouterr())
    assert sum(".experts." in name for name in weights(tmp_path / "run")) == 4
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "run/hf")
    after = series(tmp_path / "run", "valid_loss")[-1]
    assert reference_loss(adapted, sums(4, 12)).item() == pytest.approx(after, abs=1e-4)
    split = job(tmp_path / "base", tmp_path / "split", **options | SEQUENCE | LAYOUTS["expert"])
    train_on_ranks(4, [[*split, "--compile"]], tmp_path, ROOT / "tests/engine/traced_ranks.py")
    assert_same_training(tmp_path / "split", tmp_path / "run")
    assert "(data 2, pipeline 1, tensor 2, expert 2, ZeRO-1)" in output_of(tmp_path)


def test_each_rank_surveys_only_its_share_of_a_table():
    table = torch.randn(90, 8, generator=torch.Generator().manual_seed(0))
    table[80], rows_read, shares = table[3], [], []

    def read(rows):
        rows_read.append(rows.stop - rows.start)
        return table[rows]

    for rank in range(4):
        rows_read.clear()
        shares.append(survey(read, 90, [3, 50], Mesh(world=Group(rank, 4))))
        assert sum(rows_read) <= 23 + 3
    copies, norms, mean = (sum(parts).float() for parts in zip(*shares, strict=True))
    assert copies.tolist() == [2, 1]
    torch.testing.assert_close((norms, mean), (table.norm(dim=1), table.mean(dim=0)))


@pytest.mark.parametrize(("architecture", "factor"), [("llama", 1.0), ("llama", 0.0), ("phi", 1.0)])
def test_an_end_token_that_the_base_never_learned_is_trained(tmp_path, architecture, factor):
    """Its row is a copy of another, or zero. Phi runs in transformers."""
    base = load(save_tiny(tmp_path / "base", architecture))
    table = base.get_output_embeddings().weight.data
    table[base.config.eos_token_id] = factor * table[3]
    base.save_pretrained(tmp_path / "edited")
    ByteTokenizer().save_hf(tmp_path / "edited")
    train(job(tmp_path / "edited", tmp_path / "run", **LORA | {"train_iters": 1}))
    rows = [len(rows) for name, rows in weights(tmp_path / "run").items() if "token_" in name]
    assert rows == [1, 1]


def test_a_run_reads_no_table_unsharded(arguments, monkeypatch):
    """With new tokens, whose rows start at the mean of all."""
    monkeypatch.setattr(lora.HfSource, "weight", lambda self, name: read.append(name))
    read = []
    train(arguments("llama", "reads", train_iters=1))
    assert read == ["head.norm.weight"]


def test_balancing_is_the_bases_unless_a_flag_turns_it_off(tmp_path):
    hf_model(tmp_path / "base", "mixtral", max_position_embeddings=256, router_aux_loss_coef=1.0)
    options = LORA | {"lora_target_modules": "q_proj", "train_iters": 1}
    train(job(tmp_path / "base", tmp_path / "on", **options))
    train(job(tmp_path / "base", tmp_path / "off", **options, moe_aux_loss_coeff=0))
    on, off = (series(tmp_path / run, "grad_norm")[0] for run in ("on", "off"))
    assert series(tmp_path / "on") == series(tmp_path / "off") and abs(on - off) > 1e-4


def test_a_mixture_that_transformers_runs_refuses_the_flag(tmp_path, capsys):
    base = save_tiny(tmp_path / "base", "mixtral")
    words = job(base, None, **LORA, moe_aux_loss_coeff=0, dry_run=True)
    assert main(["train", *words]) == 2
    assert "router_aux_loss_coef of its config (0.001)" in capsys.readouterr().err


def test_dropout_changes_training_and_not_validation(folder, arguments):
    train(arguments("gpt2", "dropout", lora_dropout=0.5, export_hf=True))
    run = folder / "gpt2-dropout"
    assert abs(series(run)[-1] - series(folder / "gpt2-alone")[-1]) > 1e-4
    adapted = peft.PeftModel.from_pretrained(load(folder / "gpt2"), run / "hf")
    expected = reference_loss(adapted, sums(4, 12)).item()
    assert series(run, "valid_loss")[-1] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"quantize": "4bit"}, "--quantize"), ({"lora_target_modules": "wte"}, ".wte. To")],
)
def test_what_transformers_must_run_is_refused_a_split(arguments, capsys, options, cause):
    words = arguments("gpt2", "refused", **TENSOR | options, dry_run=True, world_size=2)
    assert main(["train", *words]) == 2
    message = capsys.readouterr().err.split("error")[-1]
    assert "data parallelism only" in message and cause in message
    assert "--tensor-model-parallel-size 1" in message


def test_what_transformers_must_run_is_refused_layer_statistics(tmp_path, capsys):
    options = LORA | {"lora_target_modules": "wte", "log_layer_stats": 2, "dry_run": True}
    assert main(["train", *job(save_tiny(tmp_path, "gpt2"), None, **options)]) == 2
    assert "--log-layer-stats looks inside our decoder" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "targets", "foreign"),
    [
        ("mixtral", ["w1", "w3", "w2"], "up_proj"),
        ("olmoe", ["gate_proj", "up_proj", "down_proj"], "w2"),
    ],
)
def test_routed_experts_go_by_their_published_names(tmp_path, capsys, family, targets, foreign):
    hf_model(tmp_path / "base", family, **MIXTRAL)

    def status(*names):
        options = LORA | {"lora_target_modules": list(names), "train_iters": 1}
        return main(["train", *job(tmp_path / "base", tmp_path / "run", **options)])

    assert status("q_proj", foreign) == status("q_proj", targets[0]) == 2
    errors = capsys.readouterr().err
    assert f"{foreign} is no layer" in errors and f"without also targeting {targets[1]}" in errors
    assert status(*targets) == 0
    trained = weights(tmp_path / "run")
    assert len(trained) == 8 and all(".experts." in name and t.any() for name, t in trained.items())
