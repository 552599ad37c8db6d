"""Training and running the families with experts or newer blocks, and --hf-config."""

import math

import pytest
import torch

from megatron_lite import main
from megatron_lite.evaluation.config import LoadConfig
from megatron_lite.evaluation.loading import load_model
from megatron_lite.formats.checkpoint.store import find_checkpoint
from megatron_lite.formats.sources import open_source
from tests.backends import tiny_transformers
from tests.families.runs import continued, job
from tests.formats.models import TINY, edit_json, gap, hf_model, load_hf, read_json, stored_tensors
from tests.support import series, train, train_on_ranks, weights

# Between them, these have every block and every kind of router.
QUICK = ("olmoe", "deepseek_v3", "gemma3_text", "qwen3_5_moe_text")
FAMILIES = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in TINY]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_on_examples_has_the_loss_and_gradients_of_transformers(family, tmp_path):
    model = hf_model(base := tmp_path / "base", family, max_position_embeddings=256)
    plain = {"optimizer": "sgd", "lr": 0.1, "lr_decay_style": "constant", "weight_decay": 0}
    plain |= {"clip_grad": 0, "train_iters": 1, "eval_iters": 0, "export_hf": True}
    if "num_experts_per_tok" in TINY[family] or family == "mixtral":
        plain["moe_aux_loss_coeff"] = 0
    train(tiny_transformers.job(base, tmp_path / "run", **plain))
    assert find_checkpoint(tmp_path / "run").manifest.native

    loss = tiny_transformers.reference_loss(model)
    loss.backward()
    assert series(tmp_path / "run") == pytest.approx([loss.item()], abs=1e-5)
    exported = load_hf(tmp_path / "run/hf")
    for name, weight in model.named_parameters():
        error = (weight - 0.1 * weight.grad - exported.get_parameter(name)).abs().max()
        assert error < 1e-4 * (0.1 * weight.grad).abs().max() + 5e-7, (
            name
        )  # and a weight's last bit
    for name, buffer in model.named_buffers():  # The expert bias stays where it was.
        assert exported.get_buffer(name).equal(buffer), name


def test_the_balance_loss_goes_on_at_the_weight_that_the_config_gives_it(tmp_path):
    """With one expert layer, transformers' pooling of layers changes nothing."""
    settings = {"mlp_only_layers": [0], "router_aux_loss_coef": 3.0, "max_position_embeddings": 256}
    model = hf_model(base := tmp_path / "base", "qwen3_moe", **settings)
    train(tiny_transformers.job(base, tmp_path / "run", train_iters=1, export_hf=True))
    config = open_source(str(tmp_path / "run")).model_config
    assert config.moe_router_load_balancing_type == ("seq_aux_loss",)
    balanced, plain = (
        tiny_transformers.reference_loss(model, output_router_logits=on).item()
        for on in (True, False)
    )
    (ours,) = series(tmp_path / "run", "seq_load_balancing_loss")
    assert config.moe_aux_loss_coeff[0] * ours == pytest.approx(balanced - plain, rel=0.02)
    assert read_json(tmp_path / "run/hf/config.json")["router_aux_loss_coef"] == 3.0
    edit_json(base / "config.json", num_hidden_layers=13)  # twelve expert layers, top 2
    assert open_source(str(base)).model_config.moe_aux_loss_coeff == (0.5,)


@pytest.mark.parametrize("family", FAMILIES)
def test_generation_from_uneven_prompts_is_that_of_transformers(family, tmp_path):
    model = hf_model(tmp_path, family)
    ours = load_model(LoadConfig(model=str(tmp_path), dtype="fp32", device="cpu"))
    texts = [[5, 6, 7, 8, 9, 10, 11], [200, 3], [17, 4, 99]]

    def choose(rows, scores):
        for row, given in zip(rows, scores, strict=True):
            assert torch.allclose(given, model(torch.tensor([texts[row]])).logits[0, -1], atol=1e-4)
            texts[row].append(int(given.argmax()))
        return scores.argmax(dim=-1), [row for row in rows if len(texts[row]) < 9]

    with torch.no_grad():
        ours.extend([list(text) for text in texts], 10, choose)
    assert [len(text) for text in texts] == [9, 9, 9]


@pytest.mark.slow
def test_each_family_continues_alike_under_every_layout(tmp_path):
    layouts = {
        "tensor": {"tensor_model_parallel_size": 2, "sequence_parallel": True},
        "context": {"context_parallel_size": 2},
        "pipeline": {"pipeline_model_parallel_size": 2},
        "zero3": {"zero_stage": 3},
        "expert": {"expert_model_parallel_size": 2},
    }
    jobs = {}
    for family in TINY:
        hf_model(base := tmp_path / family, family)
        continued(base, tmp_path / f"{family}-one", no_export_hf=True)
        is_dense = open_source(str(base)).model_config.num_experts == 1
        for name, layout in list(layouts.items())[: -1 if is_dense else None]:
            save = tmp_path / f"{family}-{name}"
            jobs[family, save] = job(save, hf_model=base, no_export_hf=True, **layout)
    train_on_ranks(2, list(jobs.values()), tmp_path / "logs")
    for family, save in jobs:
        for key in ("loss", "grad_norm"):
            expected = series(tmp_path / f"{family}-one", key)
            assert series(save, key) == pytest.approx(expected, rel=2e-5), save.name


def test_an_architecture_from_the_hub_gets_new_weights_and_downloads_none(hub, tmp_path):
    hf_model(base := tmp_path / "base", "deepseek_v3", num_mtp_layers=0)
    edit_json(base / "config.json", quantization_config={"quant_method": "awq"})
    files = {path.name: path.read_bytes() for path in base.iterdir()}
    hub.repos["them/tiny"] = {"private": False, "files": files}
    flags = job(run := tmp_path / "run", hf_config="them/tiny", num_layers=3, export_hf=True)
    main(["train", *flags, "--exit-interval", "1"])
    assert series(run) == pytest.approx([math.log(300)], abs=0.05)
    train(flags)
    assert len(series(run)) == 2 and "model.safetensors" not in hub.downloads
    assert weights(run)["layers.2.mlp.router.expert_bias"].any()  # A new model's bias has to move.
    exported = load_hf(run / "hf")
    assert (exported.config.first_k_dense_replace, exported.config.num_hidden_layers) == (1, 3)
    assert gap(open_source(str(run)), exported) < 1e-4
    assert open_source(str(run)).tokenizer().eod_id == exported.config.eos_token_id == 256
    assert "them/tiny" not in (run / "hf/README.md").read_text()


def test_an_architecture_takes_another_tokenizer_and_is_not_mistaken_for_another(tmp_path, capsys):
    hf_model(base := tmp_path / "base", "gemma3_text", eos_token_id=7)
    (base / "model.safetensors").unlink()
    options = {"hf_config": base, "tokenizer_type": "ByteTokenizer", "num_layers": 4}
    train(job(run := tmp_path / "run", export_hf=True, **options))
    assert stored_tensors(run / "hf")["model.embed_tokens.weight"].shape == (257, 32)
    stated = read_json(run / "hf/config.json")
    assert stated["layer_types"] == ["sliding_attention", "full_attention"] * 2
    assert stated["eos_token_id"] == 256

    assert main(["train", *job(run, **options | {"hf_config": tmp_path})]) == 2
    assert "holds another run" in capsys.readouterr().err
    assert main(["train", *job(tmp_path / "both", hf_model=base, hf_config=base)]) == 2
    assert "--hf-config" in capsys.readouterr().err
    edit_json(base / "config.json", model_type="mamba")
    assert main(["train", *job(tmp_path / "unknown", **options)]) == 2
    assert "its model_type is 'mamba'" in capsys.readouterr().err
