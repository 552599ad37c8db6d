# Full fine-tuning of Qwen2.5-7B-Instruct under ZeRO-3 with offload. Add --train-data and --save.
hf_model: Qwen/Qwen2.5-7B-Instruct
bf16: true
zero_stage: 3
offload_optimizer: true
offload_param: true
recompute_granularity: full

seq_length: 4096
micro_batch_size: 1
global_batch_size: 16
epochs: 3

lr: 1.0e-5
lr_decay_style: cosine
lr_warmup_fraction: 0.03
weight_decay: 0.1
log_interval: 10
eval_interval: 100
eval_iters: 10
save_interval: 500
