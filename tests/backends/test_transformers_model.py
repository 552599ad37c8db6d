import math

import pytest
import torch
import transformers

from megatron_lite import main
from megatron_lite.backends.transformers.loading import ModelRecord, read_config
from megatron_lite.backends.transformers.model import TransformersModel
from megatron_lite.model.micro_batch import MicroBatch
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer import ByteTokenizer
from tests.backends.tiny_transformers import ROWS, job, load, reference_loss, save_tiny
from tests.chat.chats import sums, write_rows
from tests.support import series, train, train_on_ranks, weights

# Otherwise ZeRO-3 would leave all of a tiny model gathered.
SHARDED = {"zero_stage": 3, "zero_tuning": '{"stage3_param_persistence_threshold": 0}'}


def gradient_norm(model, loss):
    gradients = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
    return torch.cat([g.flatten() for g in gradients if g is not None]).norm().item()


IS_5_17 = transformers.__version__.startswith("5.17.")
needs_5_18 = pytest.mark.skipif(IS_5_17, reason="Switch is refused under transformers 5.17")


def test_switch_is_refused_where_transformers_router_is_broken(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("megatron_lite.backends.transformers.backend.version", lambda _: "5.17.0")
    folder = save_tiny(tmp_path / "model", "switch_transformers")
    assert main(["train", *job(folder, tmp_path / "run")]) == 2
    assert "Install transformers 5.18 or newer" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {}),  # on the native decoder
        ("llama", {"no_packing": True}),
        ("phi", {}),
        ("gpt_neox", SHARDED | {"recompute_granularity": "full"}),
        ("gemma2", {}),
        ("bloom", {}),
        ("t5", {}),
        pytest.param("switch_transformers", {"recompute_granularity": "full"}, marks=needs_5_18),
    ],
)
def test_the_first_step_is_transformers_on_unpacked_examples(tmp_path, architecture, options):
    folder = save_tiny(tmp_path / "model", architecture)
    train(job(folder, tmp_path / "run", export_hf=True, **options))
    model = load(folder)
    loss = reference_loss(model)
    assert series(tmp_path / "run")[0] == pytest.approx(loss.item(), abs=1e-4)
    if architecture == "switch_transformers":
        loss, plain = reference_loss(model, output_router_logits=True), loss
        assert gradient_norm(model, loss) != pytest.approx(gradient_norm(model, plain), rel=1e-3)
        loss = reference_loss(model, output_router_logits=True)
    norm = gradient_norm(model, loss)
    assert series(tmp_path / "run", "grad_norm")[0] == pytest.approx(norm, rel=1e-4)

    before, after = series(tmp_path / "run", "valid_loss")
    assert after < before
    exported = reference_loss(load(tmp_path / "run/hf"), sums(4, 12))
    assert after == pytest.approx(exported.item(), abs=1e-4)


@pytest.mark.parametrize(
    ("architecture", "packs", "chunks_loss"),
    [
        ("gpt_neox", True, True),
        ("phi", True, False),
        ("gemma2", True, False),
        ("bloom", False, True),
        ("t5", False, True),
    ],
)
def test_the_fast_paths_are_taken_where_they_are_exact(tmp_path, architecture, packs, chunks_loss):
    model = TransformersModel(load(save_tiny(tmp_path, architecture)), torch.float32)
    assert (model.packs, model.chunks_loss) == (packs, chunks_loss)
    assert len(model.blocks()) == (4 if architecture == "t5" else 2)


@pytest.mark.parametrize("apart", [False, True])
def test_plain_text_gives_the_native_decoders_loss(tmp_path, apart):
    folder = save_tiny(tmp_path / "model", "llama")
    text = write_rows(tmp_path / "text.jsonl", [{"text": row["prompt"]} for row in sums(60)])
    options = {"train_data": text, "valid_data": None, "chat_template": None, "eval_iters": 0}
    options |= {"seq_length": 32, "train_iters": 1, "split": "100,0"}
    options |= {"reset_attention_mask": apart, "reset_position_ids": apart}
    train(job(folder, tmp_path / "native", **options))
    train(job(folder, tmp_path / "lora", lora_rank=2, **options))
    assert series(tmp_path / "lora") == pytest.approx(series(tmp_path / "native"), abs=1e-5)


def test_lora_is_not_ignored_where_load_comes_before_hf_model(tmp_path, capsys):
    folder = save_tiny(tmp_path / "model", "llama")
    assert main(["train", *job(folder, tmp_path / "run", lora_rank=2, load=folder)]) == 2
    assert "need --hf-model as the only start" in capsys.readouterr().err


def test_lora_over_a_frozen_embedding_trains_the_same_under_zero_3(tmp_path):
    folder = save_tiny(tmp_path / "model", "llama")
    train(job(folder, tmp_path / "plain", lora_rank=2))
    train(job(folder, tmp_path / "sharded", lora_rank=2, **SHARDED))
    assert series(tmp_path / "sharded") == pytest.approx(series(tmp_path / "plain"), abs=1e-5)


def test_drawn_labels_are_the_same_with_and_without_the_chunked_loss(tmp_path):
    model = TransformersModel(load(save_tiny(tmp_path, "gpt_neox")), torch.float32)
    tokens = torch.arange(40).view(2, 20)
    batch = MicroBatch(tokens, tokens.flatten(), draws=torch.linspace(0.01, 0.99, 40))
    chunked = model(batch)[1]
    model.chunks_loss = False
    torch.testing.assert_close(model(batch)[1], chunked)
    assert not torch.allclose(model(MicroBatch(tokens, tokens.flatten()))[1], chunked)


def loss_with_balance(model):
    """transformers' own, an example at a time. The end token is a label, and is never routed."""
    total, count = 0.0, 0
    for row in ROWS:
        prompt, answer = list(row["prompt"].encode()), list(row["response"].encode())
        labels = torch.tensor([[-100] * (len(prompt) - 1) + answer + [ByteTokenizer().eod_id]])
        tokens = torch.tensor([prompt + answer])
        loss = model(tokens, labels=labels, shift_labels=labels, output_router_logits=True).loss
        total, count = total + loss * (len(answer) + 1), count + len(answer) + 1
    return total / count


@pytest.mark.parametrize(
    "options", [{"micro_batch_size": 2, "recompute_granularity": "full"}, {"no_packing": True}]
)
def test_a_decoder_of_experts_trains_on_its_balance_loss_unasked(tmp_path, options):
    folder = save_tiny(tmp_path / "model", "mixtral", router_aux_loss_coef=3.0)
    model, run = load(folder), tmp_path / "run"
    assert not model.config.output_router_logits
    step = {"optimizer": "sgd", "lr": 1.0, "weight_decay": 0, "clip_grad": 0, "train_iters": 1}
    train(job(folder, run, **step, **options))
    assert series(run)[0] == pytest.approx(reference_loss(model).item(), abs=1e-4)

    router = "model.layers.1.mlp.gate.weight"
    [plain] = torch.autograd.grad(reference_loss(model), model.get_parameter(router))
    loss_with_balance(model).backward()
    assert (model.get_parameter(router).grad - plain).norm() > plain.norm()
    saved = weights(run)
    for name, start in model.named_parameters():
        torch.testing.assert_close(start - saved[name], start.grad, rtol=1e-3, atol=1e-5)


def muon_step(gradient):
    """The first step, from the singular values: five rounds of Keller Jordan's quintic."""
    left, values, right = torch.linalg.svd(gradient.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return (0.2 * math.sqrt(max(gradient.shape)) * (left * values) @ right).float()


@pytest.mark.parametrize(
    ("architecture", "name", "options"),
    [
        ("mixtral", "model.layers.0.mlp.experts.gate_up_proj", {}),
        ("mixtral", "model.layers.1.mlp.experts.down_proj", SHARDED),
        ("lfm2", "model.layers.0.conv.conv.weight", {"no_packing": True}),
    ],
)
def test_muon_takes_each_expert_as_a_matrix_and_a_convolution_as_one(
    tmp_path, architecture, name, options
):
    folder = save_tiny(tmp_path / "model", architecture, router_aux_loss_coef=0.0)
    step = {"optimizer": "muon", "muon_ns_steps": 5, "lr": 1.0, "weight_decay": 0}
    train(job(folder, tmp_path / "run", train_iters=1, **step, **options))
    model = load(folder)
    start = model.get_parameter(name)
    [gradient] = torch.autograd.grad(reference_loss(model), start)
    assert gradient.ndim == 3
    matrices = gradient if "experts" in name else [gradient.flatten(1)]
    expected = torch.stack([muon_step(matrix) for matrix in matrices]).view_as(start)
    torch.testing.assert_close(start - weights(tmp_path / "run")[name], expected, rtol=0, atol=1e-3)


def test_a_gated_model_says_to_ask_for_access(monkeypatch):
    from huggingface_hub.errors import GatedRepoError

    def refuse(*_, **__):
        raise OSError("You are trying to access a gated repo.") from GatedRepoError.__new__(
            GatedRepoError
        )

    monkeypatch.setattr("transformers.AutoConfig.from_pretrained", refuse)
    with pytest.raises(UserError, match=r"a/b is gated\. Ask for access"):
        read_config(ModelRecord("a/b"), trust_remote_code=False)


def test_a_resume_is_exact_with_dropout_and_needs_no_base(tmp_path):
    folder = save_tiny(tmp_path / "model", "t5")
    options = {"hidden_dropout": 0.1, "train_iters": 4}
    train(job(folder, tmp_path / "whole", **options))
    assert series(tmp_path / "whole")[0] != pytest.approx(
        reference_loss(load(folder)).item(), abs=1e-3
    )
    train(job(folder, tmp_path / "broken", exit_interval=2, **options))
    (folder / "model.safetensors").unlink()
    train(job(folder, tmp_path / "broken", **options))
    assert series(tmp_path / "broken") == series(tmp_path / "whole")


@pytest.mark.parametrize(
    "architecture", ["t5", pytest.param("switch_transformers", marks=needs_5_18)]
)
def test_bf16_follows_fp32_and_keeps_the_master_weights(tmp_path, architecture):
    folder = save_tiny(tmp_path / "model", architecture)
    train(job(folder, tmp_path / "run", bf16=True, lr=0.0, train_iters=1))
    model = load(folder)
    assert series(tmp_path / "run")[0] == pytest.approx(reference_loss(model).item(), rel=0.02)
    saved = weights(tmp_path / "run")
    assert all(saved[name].equal(tensor) for name, tensor in model.named_parameters())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_layers": 5}, "--num-layers cannot change"),
        ({"seq_length": 512}, "more than the 256 positions"),
        ({"quantize": "4bit"}, "--quantize needs --lora-rank"),
        ({"quantize": "4bit", "lora_rank": 2, "zero_stage": 3}, "ZeRO-3 cannot shard"),
        ({"lora_rank": 2, "lora_target_modules": ["q_proj", "vproj"]}, "Did you mean v_proj"),
        ({"lora_alpha": 3}, "--lora-rank"),
    ],
)
def test_a_dry_run_refuses_what_cannot_be_honoured(tmp_path, capsys, options, message):
    folder = save_tiny(tmp_path / "model", "phi")
    assert main(["train", *job(folder, None, dry_run=True, **options)]) == 2
    assert message in capsys.readouterr().err


def test_remote_code_runs_only_when_asked_for(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", tmp_path / "modules")
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = save_tiny(tmp_path / "model", "phi")
    arguments = job(folder, tmp_path / "run", train_iters=1, export_hf=True)
    expected = reference_loss(load(folder)).item()
    (folder / "own.py").write_text(
        "import pathlib, transformers\n"
        f"pathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class Config(transformers.PhiConfig):\n    model_type = 'own'\n"
        "class Model(transformers.PhiForCausalLM):\n    config_class = Config\n"
    )
    classes = '{"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}'
    stated = (folder / "config.json").read_text()
    (folder / "config.json").write_text(stated.replace('"phi"', f'"own", "auto_map": {classes}'))
    assert main(["train", *arguments]) == 2
    assert "--trust-remote-code" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()
    train([*arguments, "--trust-remote-code"])
    assert series(tmp_path / "run")[0] == pytest.approx(expected, abs=1e-4)
    assert (tmp_path / "run/hf/own.py").exists()


@pytest.mark.parametrize("only", ["tied-lora", pytest.param(None, marks=pytest.mark.slow)])
def test_two_ranks_give_one_ranks_losses_under_each_zero_stage(tmp_path, only):
    lora = {"lora_rank": 4, "chat_template": "builtin", "seq_length": 256}
    cases = {
        "switch": ("switch_transformers", {"micro_batch_size": 1}, (1, 2, 3)),
        "phi": ("phi", {"offload_optimizer": True}, (2, 3)),
        "t5": ("t5", {"optimizer": "muon"}, (3,)),
        "mixtral": ("mixtral", {"optimizer": "muon"}, (1, 3)),
        "tied-lora": ("qwen2", lora, (1, 2, 3)),
        "untied-lora": ("phi", lora, (3,)),
        "frozen-embedding": ("llama", {"lora_rank": 4, "recompute_granularity": "full"}, (3,)),
        "t5-lora": ("t5", {"lora_rank": 4}, (3,)),
        "4bit": ("llama", lora | {"quantize": "4bit"}, (1, 2)),
        "8bit": ("llama", lora | {"quantize": "8bit"}, (2,)),
    }
    jobs = {}
    for name, (architecture, options, stages) in cases.items():
        if only not in (None, name):
            continue
        folder = save_tiny(tmp_path / name, architecture)
        train(job(folder, folder / "alone", **options))
        for stage in stages:
            layout = SHARDED if stage == 3 else {"zero_stage": stage}
            jobs[folder / f"{stage}"] = job(folder, folder / f"{stage}", **layout, **options)
    train_on_ranks(2, list(jobs.values()), tmp_path / "logs")
    for run in jobs:
        for key in ("loss", "grad_norm", "valid_loss"):
            assert series(run, key) == pytest.approx(series(run.parent / "alone", key), 1e-4), run
