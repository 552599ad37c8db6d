# Continued pretraining of Llama 3 8B (a gated model). Add --train-data (plain text) and --save.
hf_model: meta-llama/Meta-Llama-3-8B
bf16: true
zero_stage: 3
recompute_granularity: full

seq_length: 8192
micro_batch_size: 1
global_batch_size: 128
epochs: 1

adam_beta2: 0.95
lr: 3.0e-5
lr_decay_style: cosine
lr_warmup_fraction: 0.03
weight_decay: 0.1
log_interval: 10
eval_interval: 100
eval_iters: 10
save_interval: 500
