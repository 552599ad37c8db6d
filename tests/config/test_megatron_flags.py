"""Every training flag of Megatron-DeepSpeed and Megatron-LM that we know has one of three fates."""

import shutil
from pathlib import Path

import pytest

from megatron_lite.config.checks import resolve
from megatron_lite.config.megatron import flags as megatron_flags
from megatron_lite.config.options import build, options_by_spelling, options_of
from megatron_lite.config.parsing.sources import CommandOptions, TrainCommand
from megatron_lite.config.train import TrainConfig
from megatron_lite.datasets.batch_schedule import BatchSchedule
from megatron_lite.model.decoder_spec import count_parameters
from megatron_lite.optim.schedule import build_schedule
from megatron_lite.runtime.errors import UserError
from tests.config.requests import request

# With values other than the defaults.
IMPLEMENTED = """
--num-layers 2 --hidden-size 8 --num-attention-heads 2 --seq-length 4 --max-position-embeddings 4
--num-key-value-heads 1 --kv-channels 2 --ffn-hidden-size 8 --swiglu --normalization RMSNorm
--layernorm-epsilon 1e-6 --norm-epsilon 1e-6 --use-rotary-position-embeddings --rotary-base 5
--rotary-position-embeddings-theta 5 --rotary-percent 0.5 --position-embedding-type rope
--disable-bias-linear --untie-embeddings-and-output-weights --hidden-dropout 0
--attention-dropout 0 --make-vocab-size-divisible-by 8 --init-method-std 1 --seed 1
--adjust-word-embedding-init --word-embedding-init-std 1 --embedding-init-method-std 1
--openai-gelu --add-qkv-bias --qk-layernorm --use-rope-scaling --group-query-attention
--rotary-seq-len-interpolation-factor 2 --micro-batch-size 1 --global-batch-size 2
--rampup-batch-size 1 1 8 --train-iters 1 --train-samples 1 --train-tokens 1 --optimizer adam
--adam-beta1 0.5 --adam-beta2 0.5 --adam-eps 1 --sgd-momentum 0 --weight-decay 1 --clip-grad 2
--sophiag-beta1 0.5 --sophiag-beta2 0.5 --sophiag-rho 1 --muon-momentum 0.5 --muon-ns-steps 5
--cpu-optimizer --lr 1 --min-lr 1 --lr-decay-style WSD --lr-decay-iters 1 --lr-decay-samples 1
--lr-decay-tokens 1 --lr-warmup-iters 1 --lr-warmup-samples 1 --lr-warmup-fraction 0.1
--lr-warmup-tokens 1 --lr-warmup-init 1 --lr_constant_plus_cooldown --constant-lr 1
--lr_constant_plus_cooldown_frac 0.1 --lr-cooldown-fraction 0.1 --lr-constant-fraction 0.1
--lr-cooldown-tokens 1 --lr-constant-tokens 1 --lr-wsd-decay-iters 1 --lr-wsd-decay-samples 1
--lr-wsd-decay-style cosine --data-path 1 a --data-file-list a --data-args-path a --split 1
--train-data-path a --valid-data-path a --test-data-path a --data-cache-path a --eval-interval 1
--eval-iters 1 --eod-mask-loss --reset-position-ids --reset-attention-mask
--train-range-to-skip 1 2 --train-iters-to-skip 1 --iterations-to-skip 1 2
--tokenizer-type NullTokenizer --tokenizer-model a --vocab-file a --merge-file a --vocab-size 9
--trust-remote-code --save a --save-interval 1 --load a --load-tag a --finetune --no-load-optim
--no-save-optim --exit-on-missing-checkpoint --override-opt_param-scheduler
--override-opt-param-scheduler --use-checkpoint-opt_param-scheduler
--use-checkpoint-opt-param-scheduler --tensor-model-parallel-size 2 --zero-stage 2
--pipeline-model-parallel-size 2 --recompute-granularity full --recompute-activations
--checkpoint-activations --distributed-timeout-minutes 1 --bf16 --fp16 --loss-scale 2
--initial-loss-scale 2 --min-loss-scale 2 --loss-scale-window 2 --hysteresis 1 --log-interval 1
--tensorboard-dir a --tensorboard-log-interval 2 --wandb-project a --wandb-exp-name a
--wandb-save-dir a --log-params-norm --log-optimizer-states-to-tensorboard --trace-dir a
--exit-interval 1 --exit-duration-in-mins 1 --kill-switch-file a --num-experts 8
"""
ACCEPTED = """
--blend-sample-in-corpus --shuffle-sample-in-corpus --no-load-rng --no-save-rng
--use-cpu-initialization --no-initialization --timing-log-option all --repeated-dataloader
--create-moe-param-group --disable-moe-token-dropping --multiprocessing-context spawn
--ds-sequence-parallel-size 1 --deepspeed --no-pipeline-parallel
--use-distributed-optimizer --recompute-method block --recompute-num-layers 2
--checkpoint-num-layers 2 --accumulate-allreduce-grads-in-fp32 --log-num-zeros-in-grad
--log-timers-to-tensorboard --log-batch-size-to-tensorboard --log-validation-ppl-to-tensorboard
--log-memory-to-tensorboard --timing-log-level 2 --log-throughput --exit-signal-handler
--no-bias-dropout-fusion --no-masked-softmax-fusion
--no-gradient-accumulation-fusion --no-persist-layer-norm --disable-mem-efficient-ln
--use-flash-attn --use-flash-attn-v1 --use-flash-attn-v2 --use-flash-attn-triton
--use-flash-attn-builder --attention-softmax-in-fp32 --no-rope-fusion --no-bias-swiglu-fusion
--use-mcore-models --transformer-impl local --no-query-key-layer-scaling
--apply-query-key-layer-scaling --deepspeed-activation-checkpointing --partition-activations
--contigious-checkpointing --checkpoint-in-cpu --distribute-saved-activations
--no-async-tensor-model-parallel-allreduce --overlap-p2p-communication
--DDP-impl local --empty-unused-memory-level 1
--overlap-grad-reduce --overlap-param-gather --data-impl mmap --mmap-warmup --num-workers 0
--tensorboard-queue-size 1 --distributed-backend ccl --no-load-lr-state
--timescale 10 --zero-reduce-scatter --zero-reduce-bucket-size 1 --zero-contigious-gradients
--moe-grouped-gemm --topk 1 --expert-interval 2 --calculate-per-token-loss
--weight-decay-incr-style constant --dataloader-type single --vocab-extra-ids 0
--muonclip-t 50 --muonclip-alpha 0.5 --dshampooadamw-eps 1e-9
--muon-tp-mode distributed --muon-use-syrk
--moe-loss-coeff 0.1 --remote-device cpu --use-mics --mlp-type standard
"""
REFUSED = """
--ds-sequence-parallel-size 2
--apply-residual-connection-post-layernorm --no-position-embedding --fp32-residual-connection
--embedding-weights-in-fp32 --fp8-recipe mxfp8 --fp8-output-proj
--init-method-xavier-uniform --moe-expert-capacity-factor 1 --moe-input-jitter-eps 0.1
--weight-decay-incr-style cosine --start-weight-decay 0.1 --end-weight-decay 0.2 --lr-finder --kd
--mos --random-ltd --reset-iteration --skip-train --universal-checkpoint --dataloader-type cyclic
--train-data-exact-num-epochs 2 --data-efficiency-curriculum-learning --vocab-extra-ids 100
--data-impl lazy --position-embedding-type none --num-query-groups 2 --fp8-margin 1 --no-fp8-wgrad
--retro-workdir a --bert-no-binary-head --kd-temp 2 --batch-size 4 --warmup 1 --cpu-torch-adam
--muon-tp-mode blockwise
--num-experts-switch 4 --train-idx-path a --adlr-autoresume --window-size 128,1 --inference
"""


def each(flags):
    return ["--" + words.strip() for words in flags.split("--")[1:]]


def test_implemented_flags_change_the_config():
    default = request("").config()
    for line in each(IMPLEMENTED):
        asked = request(line)
        assert build(TrainConfig, asked.given) != default and not asked.notices, line


def test_flags_that_change_no_result_share_one_notice():
    asked = request(ACCEPTED)
    (notice,) = asked.notices
    assert asked.given == {}
    assert {line.split()[0] for line in each(ACCEPTED)} <= set(notice.split())


def test_the_other_flags_are_refused_by_name():
    for line in each(REFUSED):
        with pytest.raises(UserError, match=f"^{line.split()[0]} "):
            request(line)


def test_the_tables_hide_no_option_of_ours():
    assert not any(map(megatron_flags.is_unimplemented, options_by_spelling(TrainCommand)))


def test_the_table_has_one_valid_row_a_flag():
    lines = Path(megatron_flags.__file__).with_suffix(".tsv").read_text().splitlines()
    assert len(lines) - 1 == len(megatron_flags.FLAGS)
    for row in megatron_flags.FLAGS.values():
        assert row.flag.startswith("--") and row.reason and row.values in list("01?*+23"), row
        assert row.kind in ("spelling", "accepted", "flavor", "refused"), row
        assert row.only_in in ("", "nvidia", "deepspeed"), row
        assert not row.default or row.kind == "refused", row
        assert not row.means or row.kind == "spelling", row


def test_the_table_lists_exactly_the_other_spellings_that_are_parsed():
    ours = {*options_of(TrainConfig), *options_of(CommandOptions)}
    parsed = {name: o for name, o in options_by_spelling(TrainCommand).items() if name not in ours}
    counts = {n: "0" if o.kind is bool else "+" if o.is_list else "1" for n, o in parsed.items()}
    rows = megatron_flags.FLAGS.items()
    assert counts == {name: row.values for name, row in rows if row.kind == "spelling"}


def test_a_refused_flag_is_not_offered_for_a_misspelt_one():
    with pytest.raises(UserError, match="Did you mean --lr-warmup-i"):
        request("--lr-warmup 5")


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--group-query-attention --num-query-groups 2", "--num-key-value-heads 2"),
        ("--group-query-attention", "--num-key-value-heads 1"),
        ("--position-embedding-type rope", "--use-rotary-position-embeddings"),
        ("--recompute-activations", "--recompute-granularity selective"),
        ("--checkpoint-activations", "--recompute-granularity full"),
        ("--iterations-to-skip 3 7", "--train-range-to-skip 3 3 --train-range-to-skip 7 7"),
        ("--train-iters-to-skip 3 --train-iters-to-skip 7", "--train-range-to-skip 3 3 7 7"),
        ("--optimizer adam --ds_fused_adam", "--optimizer adamw"),
        ("--optimizer adam --cpu-optimizer", "--optimizer adamw --offload-optimizer"),
        ("--optimizer apex.sgd", "--optimizer sgd"),
        (
            "--embedding-init-method-std 0.5",
            "--adjust-word-embedding-init --word-embedding-init-std 0.5",
        ),
        (
            "--rotary-seq-len-interpolation-factor 4",
            "--rope-scaling-type linear --rope-scaling-factor 4",
        ),
        (
            "--use-rope-scaling --rope-scaling-factor 32",
            "--rope-scaling-type llama3 --rope-scaling-factor 32 "
            "--rope-original-max-position-embeddings 8192",
        ),
    ],
)
def test_other_spellings_mean_our_options(theirs, ours):
    assert build(TrainConfig, request(theirs).given) == request(ours).config()


def test_two_spellings_that_disagree_are_refused():
    with pytest.raises(UserError, match=r"--num-query-groups means num_key_value_heads = 2.* 4"):
        request("--group-query-attention --num-query-groups 2 --num-key-value-heads 4")


@pytest.mark.parametrize(
    ("line", "remedy", "quiet"),
    [
        ("--optimizer sophiag", "--sophiag-hessian-interval 0", "--sophiag-hessian-interval 0"),
        ("--adjust-word-embedding-init --init-method-std .01", "drop", "--init-method-std .02"),
        ("--deepspeed --optimizer sgd --no-load-optim", "drop", "--load-optim"),
        ("--deepspeed --optimizer sgd --reset-attention-mask", "drop", "--no-reset-attention-mask"),
        ("--use-mcore-models --reset-attention-mask", "NVIDIA", "--no-reset-attention-mask"),
        ("--no-pipeline-parallel --reset-attention-mask", "drop", "--no-reset-attention-mask"),
    ],
)
def test_a_run_that_differs_from_the_forks_is_told_how_to_match_it(line, remedy, quiet):
    (warning,) = request(line).warnings
    assert remedy in warning
    assert not request(f"{line} {quiet}").warnings


@pytest.mark.parametrize(
    ("name", "ranks", "parameters", "first_logged_rate"),
    [("alcf-7b", 48, 5_933_109_248, "3.14573e-09"), ("llama2-1b", 4, 1_194_428_416, "1.5e-07")],
)
def test_real_command_lines(
    reference_data, tmp_path, monkeypatch, name, ranks, parameters, first_logged_rate
):
    monkeypatch.chdir(tmp_path)
    shutil.copyfile(reference_data / f"commands/{name}.ds_config.json", "ds_config.json")
    asked = request((reference_data / f"commands/{name}.args").read_text() + " --dry-run")
    config = resolve(asked.config({"vocab_size": 32000}), asked.world_size)
    schedule = build_schedule(config, BatchSchedule(config.batch).total_samples, None)
    assert (asked.world_size, count_parameters(config.model)) == (ranks, parameters)
    assert f"{schedule.lr(config.batch.global_batch_size):.6g}" == first_logged_rate
