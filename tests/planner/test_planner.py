import json
import shlex

import pytest

from megatron_lite import main
from tests.support import job, train, write_corpus

GB = 2**30
SEVEN_B = 6_738_415_616


@pytest.fixture
def dry_run(capsys):
    def run(line, as_json=True):
        words = shlex.split(line) if isinstance(line, str) else line
        assert main(["train", *words, "--dry-run", *["--json"] * as_json]) == 0
        out = capsys.readouterr().out
        assert not as_json or out.count("\n") == 1
        return json.loads(out) if as_json else out

    return run


def test_a_preset_needs_no_data_to_be_planned(dry_run):
    plan = dry_run("--preset llama2-7b --world-size 64")
    assert (plan["parameters"], plan["gradient_accumulation_steps"]) == (SEVEN_B, 16)
    assert plan["iterations"] == -(-2 * 10**12 // (1024 * 4096))
    assert plan["checkpoint_gb"] == pytest.approx(12 * SEVEN_B / GB)


@pytest.mark.parametrize(
    ("layout", "weights", "gradients", "optimizer"),
    [
        ("--zero-stage 1", 2, 4, 12 / 8),
        ("--zero-stage 2", 2, 4 / 8, 12 / 8),
        ("--zero-stage 3", 2 / 8, 4 / 8, 12 / 8),
        ("--zero-stage 1 --optimizer sgd", 2, 4, 8 / 8),
        ("--zero-stage 1 --tensor-model-parallel-size 4", 2 / 4, 4 / 4, 12 / 8),
        ("--zero-stage 1 --pipeline-model-parallel-size 2", 2 / 2, 4 / 2, 12 / 8),
        ("--zero-stage 3 --offload-optimizer --offload-param", 0, 0, 0),
    ],
)
def test_bytes_for_each_parameter_follow_the_zero_paper(
    dry_run, layout, weights, gradients, optimizer
):
    parts = dry_run(f"--preset llama2-7b --world-size 8 --gpu-type h100 {layout}")[
        "memory_parts_gb"
    ]
    found = [parts.get(name, 0) * GB / SEVEN_B for name in ("weights", "gradients", "optimizer")]
    assert found == pytest.approx([weights, gradients, optimizer], rel=0.01)


@pytest.mark.parametrize(("stage", "in_every_pass"), [(1, False), (2, True)])
def test_offloading_costs_each_step_and_beyond_zero_1_each_pass(dry_run, stage, in_every_pass):
    def cost(batch):
        line = f"--preset llama2-7b --world-size 8 --gpu-type h100 --zero-stage {stage}"
        plain, offloaded = (
            dry_run(f"{line} --global-batch-size {batch} {flag}")["seconds_per_step"]
            for flag in ("", "--offload-optimizer")
        )
        return offloaded - plain

    assert cost(512) > 0 and (cost(1024) != pytest.approx(cost(512))) == in_every_pass


def test_recomputation_trades_memory_for_time(dry_run):
    plans = [
        dry_run(f"--preset llama2-7b --world-size 8 --gpu-type h100 --no-compile {flags}")
        for flags in ("", "--recompute-activations", "--checkpoint-activations")
    ]
    none, selective, full = (plan["memory_parts_gb"]["activations"] for plan in plans)
    assert none > selective > 4 * full
    assert plans[0]["seconds"] < plans[1]["seconds"] < plans[2]["seconds"]


def test_time_is_near_what_llama_2_took(dry_run):
    """Its paper gives 184,320 A100 hours for the 7B model and 1,720,320 for the 70B."""
    for preset, ranks, hours in (("llama2-7b", 256, 184_320), ("llama2-70b", 1024, 1_720_320)):
        plan = dry_run(f"--preset {preset} --world-size {ranks} --gpu-type a100-80gb")
        assert plan["seconds"] / 3600 * ranks == pytest.approx(hours, rel=0.35)


def test_listed_layouts_fit_and_the_first_can_be_pasted(dry_run):
    line = "--preset llama2-70b --world-size 64 --gpu-type a100-40gb"
    plan, text = dry_run(line), dry_run(line, as_json=False)
    times = [layout["seconds"] for layout in plan["layouts"]]
    assert not plan["fits"] and len(times) > 3 and times == sorted(times)
    assert all(layout["memory_per_rank_gb"] < 40 for layout in plan["layouts"])
    assert "DOES NOT FIT" in text and "estimates" in text
    best = dry_run(f"{line} {text.partition('the first is: ')[2].splitlines()[0]}")
    assert best["fits"] and best["seconds"] == times[0]


@pytest.mark.parametrize(
    ("size", "gpus", "parameters", "nvidias"),
    [
        ("8b", 8, 8_030_261_248, [1, 1, 2, 1]),
        ("70b", 64, 70_553_706_496, [4, 8, 1, 5]),
        ("405b", 1024, 405_853_388_800, [8, 8, 2, 8]),
    ],
)
def test_nvidias_layouts_of_llama_3_fit_and_are_nearly_the_fastest(
    dry_run, size, gpus, parameters, nvidias
):
    plan = dry_run(f"--preset llama3-{size} --world-size {gpus} --gpu-type h100")
    names = ["tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size"]
    assert [plan[name] for name in [*names, "num_virtual_stages_per_pipeline_rank"]] == nvidias
    assert plan["parameters"] == parameters and plan["fits"]
    assert plan["seconds"] < 1.05 * plan["layouts"][0]["seconds"]
    near_top = plan["layouts"][: len(plan["layouts"]) // 4]
    assert nvidias[:3] in [[layout[name] for name in names] for layout in near_top]


def test_activations_follow_the_share_of_the_sequence_and_the_passes_in_flight(dry_run):
    def activations(flags):
        line = f"--preset llama2-7b --zero-stage 1 --world-size 4 --gpu-type l4 {flags}"
        return dry_run(line)["memory_parts_gb"]["activations"]

    whole, tensor = activations(""), "--tensor-model-parallel-size 2"
    assert activations(f"{tensor} --sequence-parallel") == pytest.approx(whole / 2)
    assert whole / 2 < activations("--context-parallel-size 2") < activations(tensor) < whole
    # Korthikanti et al., 2022: the first of p stages keeps all layers' worth, and with m chunks
    # 1 + (p - 1) / (p m) times that.
    pipeline = "--pipeline-model-parallel-size 4 --num-layers-per-virtual-pipeline-stage"
    assert activations(f"{pipeline} 8") == pytest.approx(whole, rel=0.03)
    assert activations(f"{pipeline} 4") == pytest.approx(whole * (1 + 3 / 8), rel=0.03)


def test_chunks_divide_the_bubble_and_fp8_saves_time(dry_run):
    def seconds(flags):
        line = "--preset llama3-70b --world-size 64 --global-batch-size 32 --gpu-type h100"
        return dry_run(f"{line} --num-virtual-stages-per-pipeline-rank none {flags}")["seconds"]

    one, five = (seconds(f"--num-layers-per-virtual-pipeline-stage {n}") for n in (10, 2))
    assert one / five == pytest.approx((16 + 7) / (16 + 7 / 5), rel=0.1)
    assert 1.2 < seconds("") / seconds("--fp8-format hybrid") < 1.5


def test_expert_ranks_divide_the_experts_weights_but_not_their_optimizer_state(dry_run):
    line = "--preset mixtral-8x7b --world-size 16 --gpu-type h100 --pipeline-model-parallel-size 1"
    line += " --tensor-model-parallel-size 1 --expert-model-parallel-size"
    plans = [dry_run(f"{line} {size}") for size in (1, 8)]
    whole, divided = (plan["memory_parts_gb"] for plan in plans)
    experts = 32 * 8 * 3 * 4096 * 14336
    assert (whole["weights"] - divided["weights"]) * GB == pytest.approx(2 * experts * 7 / 8)
    assert whole["optimizer"] == pytest.approx(divided["optimizer"])
    assert {layout["expert_model_parallel_size"] for layout in plans[0]["layouts"]} == {1, 2, 4, 8}


def test_deepseek_v3_is_planned_for_2048_gpus(dry_run):
    plan = dry_run("--preset deepseek-v3 --world-size 2048 --gpu-type h100")
    assert plan["fits"] and plan["layouts"][0]["expert_model_parallel_size"] > 1


def test_the_count_of_parameters_says_that_it_includes_multi_token_prediction(dry_run):
    line = "--preset llama-1b --mtp-num-layers"
    assert "and 1 layer for multi-token prediction" in dry_run(f"{line} 1", as_json=False)
    assert "multi-token" not in dry_run(f"{line} 0", as_json=False)


def test_too_few_cards_are_told_so(dry_run):
    line = "--preset llama2-70b --world-size 32 --gpu-type l4 --seq-length 500000"
    assert "No layout fits on 32 x l4" in dry_run(line, as_json=False)


@pytest.mark.parametrize(("card", "message"), [("h10", "Did you mean h100"), ("t4", "--fp16")])
def test_a_card_that_cannot_do_is_refused(capsys, card, message):
    assert main(["train", "--preset", "llama-1b", "--dry-run", "--gpu-type", card]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("batch", "is_named"), [(4, False), (100_000, True)])
def test_a_batch_that_multiplies_the_epochs_is_named(tmp_path, capsys, batch, is_named):
    flags = f"""--data-path {write_corpus(tmp_path / "web")} --tokenizer-type ByteTokenizer
        --num-layers 1 --hidden-size 32 --num-attention-heads 2 --seq-length 32 --eval-iters 0
        --lr 1e-3 --epochs 2 --micro-batch-size 1 --global-batch-size {batch} --dry-run"""
    assert main(["train", *flags.split()]) == 0
    assert ("--epochs 2 is rounded up" in capsys.readouterr().err) == is_named


def test_the_plan_agrees_with_the_run(dry_run, tmp_path, capsys):
    flags = job(write_corpus(tmp_path / "web"), tmp_path / "run", hidden_size=128, exit_interval=4)
    plan = dry_run(flags)
    assert not (tmp_path / "run").exists() and "epochs" in plan["data"]
    train(flags)
    assert f"Training {plan['parameters']:,} parameters" in capsys.readouterr().err
    saved = sum(path.stat().st_size for path in (tmp_path / "run").glob("iter_*/**/*.safetensors"))
    assert plan["checkpoint_gb"] * GB == pytest.approx(saved, rel=0.03)
    assert dry_run(flags)["start_iteration"] == 4


def test_the_suggested_flags_give_the_first_layout_over_a_file_that_has_another(tmp_path, capsys):
    file = tmp_path / "run.yaml"
    file.write_text("preset: llama-1b\nrecompute_granularity: full\noffload_optimizer: true")
    line = f"train --config {file} --dry-run --world-size 8 --gpu-type h100".split()
    assert main(line) == 0
    suggested = capsys.readouterr().out.split("the first is: ")[1].splitlines()[0].split()
    assert main([*line, *suggested, "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts["layouts"][0]["recompute_granularity"] is None
    assert facts["memory_per_rank_gb"] == facts["layouts"][0]["memory_per_rank_gb"]
