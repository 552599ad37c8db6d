"""Megatron's flags that are not options of ours: those that change no result, and those refused."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from megatron_lite.config.options import flag
from megatron_lite.runtime.errors import Problems


def _by_name(groups: Mapping[str, str]) -> dict[str, str]:
    return {
        name.replace("-", "_"): reason for reason, names in groups.items() for name in names.split()
    }


# Reason -> flags. A trailing = marks a flag that takes a value, and ? one that may.
_NO_EFFECT = _by_name({
    "kernels are chosen automatically": """
        no-bias-dropout-fusion no-masked-softmax-fusion no-rope-fusion
        no-gradient-accumulation-fusion no-bias-swiglu-fusion no-persist-layer-norm
        disable-mem-efficient-ln use-flash-attn use-flash-attn-v1 use-flash-attn-v2
        use-flash-attn-triton use-flash-attn-builder attention-softmax-in-fp32 use-mcore-models
        transformer-impl= attention-backend= no-query-key-layer-scaling cross-entropy-loss-fusion
        apply-query-key-layer-scaling no-create-attention-mask-in-dataloader use-legacy-models
        muon-fp32-matmul-prec= muon-use-syrk""",
    "they only qualify --optimizer muonclip and dshampooadamw": """
        muonclip-t= muonclip-alpha= dshampooadamw-max-preconditioner-dim= dshampooadamw-eps=
        dshampooadamw-precondition-freq= dshampooadamw-use-decoupled-weight-decay=""",
    "always so": """
        deepspeed no-pipeline-parallel use-distributed-optimizer exit-signal-handler
        accumulate-allreduce-grads-in-fp32 calculate-per-token-loss
        log-timers-to-tensorboard log-batch-size-to-tensorboard log-memory-to-tensorboard
        log-validation-ppl-to-tensorboard log-world-size-to-tensorboard log-throughput
        log-progress repeated-dataloader auto-detect-ckpt-format""",
    "memory and transport are ours to arrange": """
        sequence-parallel deepspeed-activation-checkpointing partition-activations
        contigious-checkpointing checkpoint-in-cpu distribute-saved-activations
        no-async-tensor-model-parallel-allreduce overlap-p2p-communication overlap-grad-reduce
        overlap-param-gather num-layers-per-virtual-pipeline-stage= DDP-impl=
        empty-unused-memory-level= distributed-backend= zero-reduce-scatter
        zero-reduce-bucket-size= zero-contigious-gradients mmap-warmup num-workers=
        tensorboard-queue-size= ckpt-format= use-cpu-initialization no-initialization
        distribute-checkpointed-activations synchronize-each-layer enable-zbh1-pipeline
        enable-zbh1-exact-semantics standalone-embedding-stage use-ring-exchange-p2p
        no-contiguous-buffers-in-local-ddp no-scatter-gather-tensors-in-pipeline tp-comm-overlap
        zero-allgather-bucket-size= use-pin-memory multiprocessing-context= no-mmap-bin-files
        manual-gc manual-gc-interval= async-save remote-device= use-mics split-transformers
        memory-centric-tiled-linear tile-factor= force-ds-sequence-parallel lazy-mpu-init=
        ddp-bucket-size= num-virtual-stages-per-pipeline-rank= decoder-first-pipeline-num-layers=
        decoder-last-pipeline-num-layers= num-dataset-builder-threads=""",
    "the same things are always timed and logged": """
        timing-log-level= timing-log-option= no-barrier-with-level-1-timing
        no-log-learnig-rate-to-tensorboard no-log-loss-scale-to-tensorboard""",
    "--recompute-granularity covers every layer": """
        recompute-method= recompute-num-layers= checkpoint-num-layers=""",
    "dropout is seeded from the step": "no-load-rng no-save-rng",
    "use --profile-steps": """
        profile? profile-step-start= profile-step-end= use-pytorch-profiler profile-backward""",
    "there are no experts": """
        topk= expert-interval= disable-moe-token-dropping disable-moe-top2-2nd-expert-sampling
        create-moe-param-group enable-expert-tensor-parallelism use-tutel mlp-type=""",
    "not logged": "log-num-zeros-in-grad log-straggler no-one-logger",
    "unused in Megatron too": "no-load-lr-state timescale=",
    "files are always blended and shuffled": "blend-sample-in-corpus shuffle-sample-in-corpus",
})  # fmt: skip
# These count in config/megatron/flavor.py, which reads them from the command line as it was typed.
_READ_BY_FLAVOR = _by_name({
    "keep GELU exact, where Megatron's fused kernel has the tanh form": """
        no-bias-gelu-fusion onnx-safe=""",
    "let the checkpoint's settings win over flags, as far as that Megatron does": """
        use-checkpoint-args""",
    "leave the tokenizer out of --use-checkpoint-args": """
        no-use-tokenizer-model-from-checkpoint-args""",
})  # fmt: skip
READ_BY_FLAVOR = {name.rstrip("="): effect for name, effect in _READ_BY_FLAVOR.items()}
NO_EFFECT = {name.rstrip("=?"): reason for name, reason in _NO_EFFECT.items()}
_VALUE_COUNTS = {
    name.rstrip("=?"): {"=": (1,), "?": (0, 1)}.get(name[-1], (0,))
    for name in _NO_EFFECT | _READ_BY_FLAVOR
}

_NO_EXPERTS = (
    "the decoder has no experts (a transformers mixture of experts trains with --hf-model)"
)
# A trailing * stands for every flag that starts so.
REFUSED = _by_name({
    "the decoder has no such variant": """
        squared-relu apply-layernorm-1p apply-residual-connection-post-layernorm
        init-method-xavier-uniform data-parallel-random-init scattered-embeddings rotary-interleaved
        multi-latent-attention mtp-* spec""",
    _NO_EXPERTS: "num-experts-switch",
    "it belongs to Megatron's BERT, T5, retrieval or vision models": """
        bert-* output-bert-embeddings mask-prob short-seq-prob sample-rate decoder-num-layers
        decoder-seq-length pipeline-model-parallel-split-rank retro-* retriever-* biencoder-* ict-*
        indexer-* titles-data-path query-in-block-prob use-one-sent-docs evidence-data-path
        block-data-path embedding-path vision-* dino-* swin-backbone-type num-classes img-h img-w
        num-channels patch-dim classes-fraction data-per-class-fraction no-data-sharding
        head-lr-mult mask-type mask-factor iter-per-epoch""",
    "the precisions are --bf16, --fp16 and fp32, each with an fp32 loss and master weights": """
        fp32-residual-connection embedding-weights-in-fp32 fp16-lm-cross-entropy fp8-* no-fp8-*
        use-precision-aware-optimizer grad-reduce-in-bf16""",
    "weight decay is constant; set --weight-decay": "start-weight-decay end-weight-decay",
    "there is no rate finder; compare short runs with `megatron-lite plot`": "lr-finder",
    "all weights share one learning rate": "decoupled-lr decoupled-min-lr",
    "Muon treats the query, key and value matrices apart": "muon-no-split-qkv",
    "there is no schedule-free optimizer": "schedulefree-for-each",
    "there is no distillation": """
        kd mos kd-* load-teacher num-layers-teacher num-experts-teacher hidden-size-teacher
        num-attention-heads-teacher""",
    "the data order is computed, with no index files": """
        train-idx-path train-desc-path train-doc-idx-path train-sample-idx-path
        train-shuffle-idx-path return-data-index use-dataset-only""",
    "name the files in full with --data-path": "aml-data-download-path mock-data",
    "SIGTERM saves the run, and the same command resumes it": "adlr-*",
    "use `megatron-lite generate` to sample text": """
        inference inference-* ds-inference max-tokens-to-oom""",
    "every step takes whole samples of --seq-length": """
        random-ltd data-efficiency-curriculum-learning""",
    "use --finetune to take the weights and count from step 0": "reset-iteration",
    "use `megatron-lite evaluate perplexity` to score without training": "skip-train",
    "point --load at the ordinary checkpoint, which loads on any layout": "universal-checkpoint",
    "use --num-layers and --seq-length": "encoder-num-layers encoder-seq-length",
    "use --epochs": "train-data-exact-num-epochs",
    "use --micro-batch-size and --global-batch-size": "batch-size",
    "use --lr-warmup-iters or --lr-warmup-fraction": "warmup",
    "use --tensor-model-parallel-size": "model-parallel-size",
    "use --offload-optimizer": "cpu-torch-adam optimizer-cpu-offload",
    "use --zero-stage 3": "use-torch-fsdp2",
    "use --sliding-window": "window-size",
    "use --load with --finetune": "pretrained-checkpoint",
    "use --load-tag": "ckpt-step",
    "use --rampup-batch-size START INCREMENT SAMPLES": "step-batch-size-schedule",
})  # fmt: skip

# Accepted only with values that leave things as they are here.
ONLY: dict[str, tuple[tuple[str, ...], str]] = {
    "num_experts": (("1",), _NO_EXPERTS),
    "expert_model_parallel_size": (("1",), _NO_EXPERTS),
    "ds_sequence_parallel_size": (("1",), "use --tensor-model-parallel-size for long sequences"),
    "context_parallel_size": (("1",), "use --tensor-model-parallel-size for long sequences"),
    "weight_decay_incr_style": (("constant",), REFUSED["start_weight_decay"]),
    "dataloader_type": (("single",), "there is one data order, which is new in each epoch"),
    "vocab_extra_ids": (("0",), "use --vocab-size for rows beyond the tokenizer's"),
    "data_impl": (("mmap", "infer"), "only memory-mapped indexed files are read"),
    "muon_scale_mode": (("spectral",), "Muon's update is scaled by the root of the longer side"),
    "muon_tp_mode": (("duplicated", "distributed"), "Muon orthogonalizes unsharded matrices"),
    "muon_scalar_optimizer": (("adam",), "AdamW trains what Muon does not"),
}
ACCEPTED = (*NO_EFFECT, *READ_BY_FLAVOR, *ONLY)


def is_unimplemented(name: str) -> bool:
    return name in ACCEPTED or name.startswith("moe_") or _why_refused(name) is not None


def _why_refused(name: str) -> str | None:
    return next((why for pattern, why in REFUSED.items() if fnmatchcase(name, pattern)), None)


def judge(given: Mapping[str, Sequence[str]], problems: Problems) -> dict[str, str]:
    """Why each of these flags, given with its words, changes no result; the rest are problems."""
    accepted = {}
    for name, words in given.items():
        typed = " ".join([flag(name), *words])
        if name in _VALUE_COUNTS:
            counts = _VALUE_COUNTS[name]
            if len(words) not in counts:
                problems.add(f"{typed}: that flag takes {'one' if 1 in counts else 'no'} value.")
            if name in NO_EFFECT:
                accepted[name] = NO_EFFECT[name]
        elif name.startswith("moe_"):  # --num-experts above 1 is refused, so these are idle.
            accepted[name] = NO_EFFECT["topk"]
        elif name in ONLY and len(words) == 1 and words[0] in ONLY[name][0]:
            accepted[name] = "always so"
        else:
            reason = ONLY[name][1] if name in ONLY else _why_refused(name)
            problems.add(f"{typed} is not supported: {reason}.")
    return accepted


def describe_accepted(accepted: Mapping[str, str], json_keys: Sequence[str]) -> str:
    groups: dict[str, list[str]] = {}
    for name, reason in accepted.items():
        groups.setdefault(reason, []).append(flag(name))
    if json_keys:
        groups["in the DeepSpeed JSON"] = list(json_keys)
    parts = [f"{' '.join(names)} ({reason})" for reason, names in groups.items()]
    return "Accepted, and changing no result: " + "; ".join(parts) + "."
