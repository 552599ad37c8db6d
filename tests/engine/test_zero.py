"""On four ranks, ZeRO has the gradients of one, and communicates while layers compute."""

import json
import math
import random
from collections import Counter
from pathlib import Path

import pytest

from megatron_lite.engine.muon import Run, choose_workers, newton_schulz_cost
from megatron_lite.model.spec import TensorSpec
from tests.engine.layouts import (
    CONTEXT,
    MODELS,
    OFFLOAD,
    PIPELINE,
    SEQUENCE,
    TENSOR,
    allow_fp16,
    assert_same_weights,
)
from tests.engine.watch_zero import skip_a_layer_for_some_rows
from tests.support import LLAMA, job, series, train, train_on_ranks, weights, write_corpus

SMALL = '{"reduce_bucket_size": 3000, "stage3_param_persistence_threshold": 0}'
COMMON = {"micro_batch_size": 1, "eval_iters": 0, "train_iters": 3, "lr_decay_style": "constant"}
COMMON |= {"zero_tuning": SMALL}
# The weights stay as they are, so no rounding of theirs comes between the runs. The batch grows.
STILL = {"lr": 1e-30, "rampup_batch_size": [4, 4, 8], "global_batch_size": 12}
FP16 = STILL | {"fp16": True, "loss_scale": 64}
# The first stage of two has no experts.
EXPERTS = {"model": LLAMA, "num_experts": 4, "moe_layer_freq": "[0,0,1]", "log_params_norm": True}
EXPERTS |= {"moe_router_load_balancing_type": "seq_aux_loss", "moe_aux_loss_coeff": 0.01}
EXPERTS |= {"moe_ffn_hidden_size": 16}
ALONE = {
    "tied-bf16": MODELS["tied"] | STILL | {"bf16": True},
    "untied-fp16": MODELS["untied"] | FP16,
    # Only ZeRO-1 adds products to the sums without rounding them to 16 bits first.
    "tied-bf16-zero2": MODELS["tied"] | STILL | {"bf16": True, "zero_stage": 2},
    "untied-fp16-zero2": MODELS["untied"] | FP16 | {"zero_stage": 2},
    "muon": MODELS["untied"] | {"optimizer": "muon", "num_layers": 6},
    "skipping": MODELS["untied"] | {"optimizer": "sgd", "num_layers": 2},
    "experts": EXPERTS | {"optimizer": "muon"},
    "experts-bf16": EXPERTS | STILL | {"bf16": True},
    "experts-fp16": EXPERTS | FP16,
    "experts-sophia": EXPERTS | {"optimizer": "sophiag", "sophiag_eps": 1e-5},
}
EXPERT, ZERO2, ZERO3 = {"expert_model_parallel_size": 2}, {"zero_stage": 2}, {"zero_stage": 3}
CHUNKS = PIPELINE | {"num_virtual_stages_per_pipeline_rank": 2}
CASES = {
    "bf16": ("tied-bf16", {}),
    "bf16-zero2-nccl": ("tied-bf16-zero2", {}),
    "bf16-pipeline": ("tied-bf16", PIPELINE),
    "fp16-offload": ("untied-fp16", OFFLOAD),
    "fp16-zero2-offload": ("untied-fp16-zero2", OFFLOAD),
    "muon-nccl": ("muon", {}),
    "muon-zero3": ("muon", ZERO3),
    "muon-tensor": ("muon", TENSOR),
    "muon-chunks": ("muon", CHUNKS),
    "skipping-zero1": ("skipping", {}),
    "skipping-zero2": ("skipping", ZERO2),
    "experts-context": ("experts", EXPERT | CONTEXT),
    "experts-sequence": ("experts", EXPERT | SEQUENCE),
    "experts-pipeline": ("experts", EXPERT | PIPELINE),
    "experts-bf16-data": ("experts-bf16", EXPERT),
    "experts-fp16-offload": ("experts-fp16", EXPERT | OFFLOAD),
    "experts-sophia-data": ("experts-sophia", EXPERT),
}
# One rank adds a tied weight's two gradients in bf16, and a pipeline in fp32. An expert's product
# is rounded to 16 bits once for the tokens of all the ranks that it serves.
LOOSER = {"bf16-pipeline": 1e-3, "experts-bf16-data": 1e-3, "experts-fp16-offload": 1e-4}


SLOW = {"fp16-zero2-offload", "muon-chunks", "skipping-zero1", "experts-context"}
SLOW |= {"experts-bf16-data", "experts-fp16-offload", "experts-sophia-data"}


def cases(names):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in names]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, request):
    """With the runs that the selected tests name."""
    folder = tmp_path_factory.mktemp("zero")
    corpus = write_corpus(folder / "corpus")
    selected = (item for item in request.session.items if item.path == request.path)
    names = {item.callspec.params.get("name") for item in selected if hasattr(item, "callspec")}
    chosen = {name: case for name, case in CASES.items() if name in names}
    with pytest.MonkeyPatch.context() as patches:
        allow_fp16(patches)
        skip_a_layer_for_some_rows(patches.setattr)
        for name in {alone for alone, _ in chosen.values()}:
            train(job(corpus, folder / name, **COMMON | ALONE[name]))
    jobs = [
        job(corpus, folder / name, **COMMON | ALONE[alone] | layout)
        for name, (alone, layout) in chosen.items()
    ]
    train_on_ranks(4, jobs, folder / "logs", Path(__file__).with_name("watch_zero.py"))
    return folder


def last_step(folder, name, rank):
    return json.loads((folder / f"{name}.{rank}.json").read_text())


@pytest.mark.parametrize("name", cases(CASES))
def test_four_ranks_equal_one(folder, name):
    run, alone = folder / name, folder / CASES[name][0]
    for key in ("loss", "grad_norm", "params_norm"):
        assert len(series(run, key)) == 3
        assert series(run, key) == pytest.approx(series(alone, key), rel=LOOSER.get(name, 1e-5))
    assert_same_weights(run, weights(alone), 1e-4)


OVERLAPPING = ["bf16", "fp16-offload", "muon-nccl", "muon-chunks", "bf16-zero2-nccl"]


@pytest.mark.parametrize("rank", [0, 3])
@pytest.mark.parametrize("name", cases([*OVERLAPPING, "bf16-pipeline"]))
def test_buckets_leave_during_the_backward_pass(folder, name, rank):
    kinds = [event[0] for event in last_step(folder, name, rank)]
    assert kinds[kinds.index("finish") :].count("reduce") == (name == "bf16-pipeline")  # tied
    assert kinds.index("reduce") < kinds.index("finish")
    if name in OVERLAPPING:
        assert "backward" in kinds[kinds.index("reduce") :]


@pytest.mark.parametrize("name", cases(OVERLAPPING))
def test_layers_compute_before_later_weights_have_arrived(folder, name):
    kinds = [event[0] for event in last_step(folder, name, 0)]
    assert "gathered" in kinds[kinds.index("forward") : kinds.index("finish")]


@pytest.mark.parametrize("name", ["muon-zero3"])
def test_zero_3_has_asked_for_the_next_layer_but_not_for_all(folder, name):
    passes = [event for event in last_step(folder, name, 0) if event[0] != "orthogonalized"]
    assert len(passes) == 2 * 2 * 6
    for direction, layer, gathered in passes:
        following = layer + (1 if direction == "forward" else -1)
        assert {layer, following} & set(range(6)) <= set(gathered), (direction, layer)
        assert len(gathered) <= 4


@pytest.mark.parametrize("name", ["muon-nccl", "muon-zero3", "muon-tensor", "experts-sequence"])
def test_muon_orthogonalizes_each_matrix_on_one_rank(folder, name):
    done, work = Counter(), []
    for rank in range(4):
        calls = [e[1:] for e in last_step(folder, name, rank) if e[0] == "orthogonalized"]
        work.append(sum(n * newton_schulz_cost(TensorSpec(tuple(shape))) for n, *shape in calls))
        assert max(n for n, *_ in calls) > 1, "equal shapes share a product"
        done.update(tuple(shape) for n, *shape in calls for _ in range(n))
    tensors = weights(folder / name).items()
    assert done == Counter(w.shape for n, w in tensors if w.ndim == 2 and n.startswith("layers."))
    assert max(work) < 0.3 * sum(work)


@pytest.mark.parametrize("seed", range(5))
def test_no_worker_has_more_than_its_share_and_one_matrix(seed):
    draw = random.Random(seed)
    ranks = draw.choice([3, 16, 64])
    specs = {str(i): TensorSpec((draw.randint(1, 99), draw.randint(1, 99))) for i in range(200)}
    runs = {n: [Run(n, draw.randrange(2), 0, 0, math.prod(s.shape))] for n, s in specs.items()}
    workers, loads = dict(choose_workers(runs, specs, ranks)), [0] * ranks
    costs = {name: newton_schulz_cost(spec) for name, spec in specs.items()}
    for name in specs:
        loads[workers[name]] += costs[name]
    assert max(loads) <= sum(loads) / ranks + max(costs.values())


def test_experts_stay_on_the_rank_that_has_them():
    specs = {str(index): TensorSpec((8, 4)) for index in range(12)}
    runs = {name: [Run(name, int(name) // 3, 0, 0, 32)] for name in specs}
    assert dict(choose_workers(runs, specs, 4)) == {name: runs[name][0].rank for name in specs}
