"""The axes, ZeRO, recomputation, compilation, optimizers and models, together, equal one rank."""

import itertools
import random
from pathlib import Path

import pytest

from megatron_lite.config.layout import LAYOUT_OPTIONS, batch_divides, workable_layouts
from megatron_lite.config.options import override
from megatron_lite.config.parsing.recipe import read_requests
from tests.backends import tiny_transformers
from tests.engine.layouts import MODELS as DENSE
from tests.engine.layouts import assert_same_weights, with_gathering
from tests.support import LLAMA, job, series, train, train_on_ranks, weights, write_corpus

PACKED = DENSE["untied"] | {"make_vocab_size_divisible_by": 1}
EXPERTS = {
    "num_experts": 4,
    "moe_ffn_hidden_size": 16,
    "moe_shared_expert_intermediate_size": 16,
    "moe_router_load_balancing_type": "seq_aux_loss",
    "moe_aux_loss_coeff": 0.01,
    "moe_z_loss_coeff": 0.001,
}
LATENT = {"multi_latent_attention": True, "num_key_value_heads": None, "qk_layernorm": True}
LATENT |= {"q_lora_rank": 16, "kv_lora_rank": 16}
LATENT |= {"qk_head_dim": 8, "qk_pos_emb_head_dim": 4, "v_head_dim": 8}
DELTA_NET = {"experimental_attention_variant": "gated_delta_net", "linear_attention_freq": 2}
DELTA_NET |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
DELTA_NET |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "attention_output_gate": True}
BIASED = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
MODELS = {
    "gpt": DENSE["tied"],
    "windowed": PACKED | {"sliding_window": 6, "norm_placement": "both", "z_loss": 0.01},
    "deepseek": PACKED | EXPERTS | BIASED | LATENT | {"moe_layer_freq": 2, "mtp_num_layers": 1},
    "hybrid": PACKED | EXPERTS | DELTA_NET,
    "lora": {"lora_rank": 4, "chat_template": None},
}
SHORT = {"train_iters": 3, "eval_iters": 1, "sophiag_hessian_interval": 2}
# With the defaults, the rounding of a gradient near zero would decide the sign of a full step.
SHORT |= {"adam_eps": 1e-6, "sophiag_eps": 1e-4}
CHUNKS = "num_virtual_stages_per_pipeline_rank"
AXES = ("tensor_model_parallel_size", "context_parallel_size", "pipeline_model_parallel_size")
FACTORS = {
    **dict.fromkeys([*AXES, "data", "expert_model_parallel_size"], (1, 2)),
    **dict.fromkeys(["sequence_parallel", "offload_optimizer", "compile"], (False, True)),
    CHUNKS: (None, 2),
    "zero_stage": (1, 2, 3),
    "recompute_granularity": (None, "full", "selective"),
    "optimizer": ("adamw", "sgd", "sophiag", "muon"),  # adamw8bit rounds by the layout.
}


def ranks_of(case):
    tensor, context, stages = (case[axis] for axis in AXES)
    return tensor * context * stages * case["data"]


def is_legal(case):
    """As docs/parallelism.md states the rules."""
    tensor, context, stages = (case[axis] for axis in AXES)
    experts = case["expert_model_parallel_size"]
    return (
        ranks_of(case) in (2, 4)
        and (tensor > 1 or not case["sequence_parallel"])
        and (stages > 1 or not case[CHUNKS])
        and (case["zero_stage"] == 1 or stages == experts == 1)
        and (experts == 1 or ("num_experts" in MODELS[case["name"]] and context * case["data"] > 1))
    )


def pairwise_sample(models, seed=0):
    """Cases in which every two values that can go together do, and for each one to resume from."""
    factors = FACTORS | {"name": models}
    every = (dict(zip(factors, row, strict=True)) for row in itertools.product(*factors.values()))
    legal, draws = list(filter(is_legal, every)), random.Random(seed)
    draws.shuffle(legal)

    def pairs(case):
        return set(itertools.combinations(case.items(), 2))

    def cost(case):
        return ranks_of(case) * (4 if case["compile"] else 1)

    missing, sample = set().union(*map(pairs, legal)), []
    while missing:
        useful = itertools.islice((case for case in legal if pairs(case) & missing), 1000)
        case = max(useful, key=lambda case: len(pairs(case) & missing) / cost(case))
        missing -= pairs(case)
        same = {name: case[name] for name in ("name", "optimizer")} | {"compile": False}
        others = [other | same for other in legal if ranks_of(other) == ranks_of(case)]
        sample.append((draws.choice(list(filter(is_legal, others))), case))
    return sample


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("combinations")


@pytest.fixture(scope="module")
def arguments(folder):
    corpus = write_corpus(folder / "corpus")
    base = tiny_transformers.save_tiny(folder / "base", "qwen2", num_hidden_layers=4)

    def of(run, name, data=None, **options):
        options = SHORT | MODELS[name] | with_gathering(options)
        if name == "lora":
            return tiny_transformers.job(base, folder / run, **options)
        return job(corpus, folder / run, **{"num_layers": 4, "global_batch_size": 4} | options)

    return of


def differences(run, expected):
    try:
        for key in ("loss", "grad_norm", "valid_loss", "params_norm"):
            assert series(run, key) == pytest.approx(series(expected, key), abs=1e-5, rel=1e-5), key
        assert_same_weights(run, weights(expected), 1e-4)
    except AssertionError as error:
        return str(error)[:400]


@pytest.mark.timeout(3000)
@pytest.mark.parametrize(
    ("models", "script"),
    [
        pytest.param(["gpt", "deepseek", "lora"], "traced_ranks.py", id="traced"),
        pytest.param(list(MODELS), "../run_jobs.py", id="compiled", marks=pytest.mark.slow),
    ],
)
def test_a_pairwise_sample_resumes_from_another_layout_and_equals_one_rank(
    folder, arguments, models, script
):
    script, sample = Path(__file__).parent / script, pairwise_sample(models)
    for name, optimizer in sorted({(case["name"], case["optimizer"]) for _, case in sample}):
        train(arguments(f"{name}-{optimizer}", name, optimizer=optimizer, micro_batch_size=1))
    for ranks in (2, 4):
        jobs = [
            arguments(f"{script.stem}-{number}", **layout, micro_batch_size=1, exit_interval=last)
            for number, (before, case) in enumerate(sample)
            for layout, last in ((before, 1), (case, None))
            if ranks_of(case) == ranks
        ]
        train_on_ranks(ranks, jobs, folder / f"logs-{ranks}", script)
    found = {
        str(case): differences(folder / f"{script.stem}-{number}", folder / expected)
        for number, (_, case) in enumerate(sample)
        for expected in ["{name}-{optimizer}".format_map(case)]
    }
    assert {case: text for case, text in found.items() if text} == {}


def large_micro_batch(run, ranks):
    """A pass costs the same at any size here. Only a pipeline needs two to show its order."""
    rows = run.batch.global_batch_size // run.parallel.data_parallel_size(ranks)
    return max(1, rows // run.parallel.pipeline_model_parallel_size, rows // 2 * (rows % 2 == 0))


@pytest.mark.slow
@pytest.mark.timeout(3000)  # Eight ranks have 127 layouts.
@pytest.mark.parametrize("ranks", range(2, 9))
def test_every_legal_layout_equals_one_rank(folder, arguments, ranks):
    """Offloading sends nothing between ranks, so the pairwise sample is enough for it."""
    sizes = {"num_layers": 8, "num_attention_heads": 8, "num_key_value_heads": 8, "num_experts": 8}
    sizes |= {"linear_num_key_heads": 8, "moe_layer_freq": 2, "linear_attention_freq": 4}
    sizes |= {"global_batch_size": 8 if 8 % ranks == 0 else ranks, "eval_iters": 0}
    sizes |= {"train_iters": 2, "model": LLAMA | {"untie_embeddings_and_output_weights": False}}
    alone = arguments(f"alone-{ranks}", "hybrid", **sizes, micro_batch_size=1)
    train(alone)
    config = override(read_requests(alone)[0].config(), expert_model_parallel_size=8)
    layouts = [
        {name: getattr(run.parallel, name) for name in LAYOUT_OPTIONS}
        | {CHUNKS: chunks, "micro_batch_size": large_micro_batch(run, ranks)}
        for run in workable_layouts(config, ranks)
        if batch_divides(run, ranks)
        and not (run.parallel.offload_optimizer or run.parallel.offload_param)
        and (run.parallel.tensor_model_parallel_size > 1 or not run.parallel.sequence_parallel)
        for chunks in (None, 2)
        if not chunks or 1 < run.parallel.pipeline_model_parallel_size <= 4
    ]
    assert len(layouts) >= 4
    runs = {f"{ranks}-{number}": layout for number, layout in enumerate(layouts)}
    jobs = [arguments(run, "hybrid", **sizes | layout) for run, layout in runs.items()]
    train_on_ranks(ranks, jobs, folder / f"logs-all-{ranks}")
    expected = folder / f"alone-{ranks}"
    found = {str(layout): differences(folder / run, expected) for run, layout in runs.items()}
    assert {layout: text for layout, text in found.items() if text} == {}
