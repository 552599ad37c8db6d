import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.config.checks import DECODER_RULES, ModelRules, resolve
from megatron_lite.runtime.errors import UserError
from tests.config.requests import request, resolved

TENSOR, PIPELINE = "--tensor-model-parallel-size", "--pipeline-model-parallel-size"
NEAREST = "The nearest layout that works has "


def test_what_follows_from_the_flags_is_filled_in():
    config = resolved(f"{TENSOR} 2 --zero-stage 0", world_size=6)
    assert config.batch.global_batch_size == 6
    assert (config.model.max_position_embeddings, config.parallel.zero_stage) == (16, 1)


def test_everything_missing_is_named_at_once():
    with pytest.raises(UserError, match=r"--num-layers, .*--micro-batch-size, --lr, a length"):
        resolve(request("").config(), 1)


def test_a_transformers_model_needs_no_sizes():
    config = request("--seq-length 8 --micro-batch-size 1 --lr 1 --epochs 1").config()
    assert resolve(config, 2, ModelRules()).batch.global_batch_size == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--global-batch-size 6", "6 must be a multiple of .* = 4.*--micro-batch-size 1,"),
        ("--num-attention-heads 3", "must divide --hidden-size 64"),
        ("--num-key-value-heads 3", "must divide --num-attention-heads 4"),
        ("--use-rotary-position-embeddings --kv-channels 5", "pairs of channels"),
        ("--max-position-embeddings 8", "above --max-position-embeddings"),
        ("--rope-scaling-factor 2", "needs a --rope-scaling-type"),
        ("--rope-beta-fast 8", "belongs to --rope-scaling-type yarn"),
        ("--rope-scaling-type yarn --rope-beta-slow 0", "must be above 0"),
        ("--rope-scaling-type yarn --rope-beta-slow 33", "at least --rope-beta-slow"),
        ("--rope-scaling-type llama3 --rope-high-freq-factor 1", "above --rope-low-freq-factor"),
        ("--fp16 --min-loss-scale 8 --initial-loss-scale 4", "above --initial-loss-scale"),
        ("""--zero-tuning '{"stage": 3}'""", "--zero-tuning must be a JSON object"),
        ("""--zero-tuning '{"sub_group_size": "big"}'""", "--zero-tuning must be a JSON object"),
        ("--zero-tuning big", "--zero-tuning must be a JSON object"),
        ("--bf16 --fp16", "exclude each other"),
        ("--train-iters 5 --train-samples 50", "exclude each other"),
        ("--lr-warmup-iters 5 --lr-warmup-fraction 0.1", "exclude each other"),
        ("--min-lr 1", "above --lr"),
        ("--lr-wsd-decay-iters 5", "belongs to --lr-decay-style WSD"),
        ("--keep-every 5", "does nothing without --keep-last"),
        ("--profile-steps 1 2", "does nothing without --trace-dir"),
        ("--train-range-to-skip 1 2 3", "pairs of steps"),
        ("--train-range-to-skip 4 2", "pairs of steps"),
        ("--train-samples 3", "less than one batch"),
        ("--rampup-batch-size 4 4", "three numbers"),
        ("--global-batch-size 16 --rampup-batch-size 4 8 99", "cannot reach"),
        ("--global-batch-size 16 --rampup-batch-size 4 0 99", "cannot reach"),
        ("--global-batch-size 16 --rampup-batch-size 4 2 99", "must be multiples of"),
        ("--global-batch-size 8 --rampup-batch-size 4 4 9 --lr-warmup-iters 2", "warmup-samples"),
    ],
)
def test_mistakes_are_named(line, message):
    with pytest.raises(UserError, match=message):
        resolved(line, world_size=2)


@pytest.mark.parametrize(
    ("line", "ranks", "cause", "fix"),
    [
        (f"{PIPELINE} 4 --zero-stage 2", 4, "needs --zero-stage 1", "--zero-stage 1"),
        ("--offload-param --zero-stage 2", 2, "needs --zero-stage 3", "--zero-stage 3"),
        (f"{TENSOR} 4 --num-key-value-heads 2", 4, "--num-key-value-heads 2", f"{TENSOR} 2"),
        (f"{TENSOR} 4 --ffn-hidden-size 30", 4, "--ffn-hidden-size 30", f"{TENSOR} 2"),
        (f"{TENSOR} 8", 8, "--num-attention-heads 4", f"{TENSOR} 4"),
        (f"{PIPELINE} 8", 8, "more stages", f"{PIPELINE} 4"),
        (f"{TENSOR} 2", 1, "multiple of 2 ranks", f"{TENSOR} 1"),
    ],
)
def test_a_refused_layout_names_the_nearest_that_works(line, ranks, cause, fix):
    with pytest.raises(UserError, match=f"{cause}.*{NEAREST}{fix}.$"):
        resolved(line, ranks)


@given(
    st.integers(1, 12),
    st.integers(1, 6),
    st.integers(1, 6),
    st.integers(0, 3),
    st.sets(st.sampled_from(["--offload-optimizer", "--offload-param", "--bf16"])),
    st.sampled_from([DECODER_RULES, ModelRules()]),
)
def test_following_the_advice_always_works(ranks, tensor, stages, zero, switches, rules):
    line = f"{TENSOR} {tensor} {PIPELINE} {stages} --zero-stage {zero} {' '.join(switches)}"
    try:
        config = resolved(line, ranks, rules=rules)
    except UserError as error:
        advice = str(error).partition(NEAREST)[2].rstrip(".")
        config = resolved(f"{line} {advice}", ranks, rules=rules)
    layout = config.parallel
    assert ranks % (layout.tensor_model_parallel_size * layout.pipeline_model_parallel_size) == 0
