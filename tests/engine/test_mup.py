"""muP in training: where weights start, how they move, and what a layout or a resume changes."""

import pytest
import torch

from megatron_lite import main
from megatron_lite.config.parsing.recipe import read_requests
from megatron_lite.engine.parameter_groups import build_optimizer, tensor_multipliers
from megatron_lite.formats.checkpoint.store import find_checkpoint
from megatron_lite.model.decoder import Decoder
from megatron_lite.model.decoder_spec import tensor_specs
from megatron_lite.model.initial_weights import initial_weight
from tests.engine.layouts import (
    CONTEXT,
    PIPELINE,
    SEQUENCE,
    TENSOR,
    assert_same_run,
    assert_same_weights,
    with_gathering,
)
from tests.model.architectures import HYBRID, LATENT, MULTI_TOKEN
from tests.support import EXPERTS, GPT, LLAMA, job, train, train_on_ranks, weights, write_corpus

MUP = {"use_mup": True, "mup_base_hidden_size": 8}  # The test models are four times as wide.
MUON = {"optimizer": "muon", "muon_scale_mode": "unit_rms_norm"}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("data") / "corpus")


def config_of(model, **options):
    return read_requests(job("corpus", None, model, **options))[0].config()


@pytest.mark.parametrize("model", [GPT, EXPERTS, LATENT | MULTI_TOKEN, HYBRID])
def test_only_the_layers_matrices_start_smaller(model):
    plain, scaled = (tensor_specs(config_of(model, **own).model) for own in ({}, MUP))
    for name, spec in plain.items():
        is_hidden = name.startswith("layers.") and len(spec.shape) == 2
        assert scaled[name].initial_std == pytest.approx(spec.initial_std / (1 + is_hidden)), name


def test_positions_and_the_output_matrix_start_as_the_words_do():
    own = MUP | {"embedding_init_method_std": 0.5, "untie_embeddings_and_output_weights": True}
    specs = tensor_specs(config_of(GPT, **own).model)
    ends = ("embedding.words", "embedding.positions", "head.output")
    assert {specs[f"{name}.weight"].initial_std for name in ends} == {0.5}


@pytest.mark.parametrize(
    ("options", "rates", "epsilons"),
    [
        ({}, [1, 1, 1, 1 / 4, 1 / 4, 1 / 4], [1, 1, 1, 1 / 4, 1 / 4, 1 / 4]),
        ({"optimizer": "adam", "decoupled_lr": 3}, [3, 3, 1, 1 / 4, 1 / 4, 1 / 4], None),
        (MUON, [1, 1, 1, 1, 1, 1 / 4], None),
        ({"optimizer": "sgd"}, [4, 4, 4, 1, 1, 1], None),
        ({"optimizer": "sgd", "decoupled_lr": 3}, [3, 3, 4, 1, 1, 1], None),
    ],
)
def test_rates_and_epsilons_are_megatrons(options, rates, epsilons):
    config = config_of(HYBRID | EXPERTS, **MUP, **options, lr=1, adam_eps=1)
    model = Decoder(config.model).to_empty(device="cpu")
    multipliers = tensor_multipliers(model, config, mesh=None)
    optimizer = build_optimizer(model, config, multipliers, torch.device("cpu"))
    by_parameter = {p: group for group in optimizer.param_groups for p in group["params"]}
    names = ["embedding.words", "head.output", "head.norm", "layers.1.mlp.router"]
    names += ["layers.1.mlp.experts.3.down", "layers.0.attention.convolution.key"]
    groups = [by_parameter[model.pieces()[f"{name}.weight"].parameter] for name in names]
    assert [group["lr"] for group in groups] == rates
    assert epsilons is None or [group["eps"] for group in groups] == epsilons


def activation_changes(corpus, folder, width, **options):
    """The RMS by which three steps move each block's result, and the logits."""
    sizes = {"num_layers": 2, "hidden_size": width, "ffn_hidden_size": 2 * width}
    steps = {"train_iters": 3, "lr": 1e-3, "lr_decay_style": "constant", "micro_batch_size": 8}
    quiet = {"eval_iters": 0, "no_export_hf": True, "seed": 1}
    train(job(corpus, folder, LLAMA | sizes, **steps, **quiet, **options))
    trained = find_checkpoint(folder)
    specs = tensor_specs(trained.model_config)

    def activations(read):
        model, seen = Decoder(trained.model_config).load(read), []
        for layer in model.layers.values():
            for block in (layer.attention, layer.mlp):
                block.register_forward_hook(lambda _, inputs, result: seen.append(result))
        seen.append(model.logits(torch.arange(96).view(6, 16)))
        return seen

    before = activations(lambda name: initial_weight(specs[name], 1, name))
    pairs = zip(activations(trained.weight), before, strict=True)
    return torch.stack([(after - start).square().mean().sqrt() for after, start in pairs])


@pytest.mark.parametrize("optimizer", ["adamw", pytest.param("muon", marks=pytest.mark.slow)])
def test_coordinate_check(optimizer, corpus, tmp_path):
    """Over an eightfold range of widths, activations move alike with muP, and more without."""
    plain = {"optimizer": optimizer}
    mup = (MUON if optimizer == "muon" else plain) | MUP | {"mup_base_hidden_size": 64}
    growth = {}
    for name, own in {"mup": mup, "plain": plain}.items():
        narrow, wide = (
            activation_changes(corpus, tmp_path / f"{name}{width}", width, **own)
            for width in (64, 512)
        )
        growth[name] = wide / narrow
    print(growth)
    assert growth["mup"].min() > 1 / 2 and growth["mup"].max() < 2
    assert growth["plain"].min() > 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mup_base_hidden_size": 8}, "--mup-base-hidden-size does nothing without --use-mup"),
        (MUP | {"optimizer": "sophiag"}, "no rule for --optimizer sophiag"),
        (MUP | {"optimizer": "muon"}, "Pass --muon-scale-mode unit_rms_norm"),
        (MUP | {"mup_output_mult": 0}, "--mup-output-mult must be above 0"),
        (MUP | {"mup_base_head_dim": 4, "softmax_scale": 1}, "exclude each other"),
        (MUP | LATENT | {"mup_attn_scale_power": 0.5}, "exclude each other"),
        (MUP | {"mup_width_mult": 4}, "--mup-base-hidden-size"),
    ],
)
def test_refusals(options, message, corpus, capsys):
    assert main(["train", *job(corpus, None, **options), "--dry-run"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_every_layout_and_a_resume_give_the_run_of_one_rank(corpus, tmp_path, capsys):
    own = MUP | {"mup_embedding_mult": 3, "global_batch_size": 4, "eval_iters": 1}
    runs = {
        "tied": {"model": GPT, **own, "adam_eps": 1e-5},
        "experts": {"model": EXPERTS, **own, **MUON},
        "latent": {"model": LATENT | MULTI_TOKEN, **own},
    }
    cases = [
        ("tied", PIPELINE),
        ("tied", SEQUENCE),
        ("tied", with_gathering({"zero_stage": 3})),
        ("experts", {"expert_model_parallel_size": 2}),
        ("latent", TENSOR),
        ("latent", CONTEXT),
    ]
    jobs = [job(corpus, tmp_path / str(n), **runs[run], **on) for n, (run, on) in enumerate(cases)]
    train_on_ranks(2, jobs, tmp_path / "logs")
    for run, options in runs.items():
        train(job(corpus, tmp_path / run, **options, save_interval=5))
    for number, (run, _) in enumerate(cases):
        assert_same_run(tmp_path / str(number), tmp_path / run, 2e-5)
        assert_same_weights(tmp_path / str(number), weights(tmp_path / run), 2e-4)

    # The checkpoint knows that it uses muP, so the flags need not say so, and cannot deny it.
    silent = {name: value for name, value in runs["tied"].items() if "mup" not in name}
    branch = job(corpus, tmp_path / "branch", **silent, load=tmp_path / "tied", load_tag=5)
    assert main(["train", *branch, "--mup-base-hidden-size", "16"]) == 2
    assert "does not fit the stored weights" in capsys.readouterr().err
    train(branch)
    assert_same_weights(tmp_path / "branch", weights(tmp_path / "tied"), 1e-6)
