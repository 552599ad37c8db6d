# Qwen2.5-Coder-1.5B, stretched from 32k to 128k tokens with YaRN. Add --train-data and --save.
hf_model: Qwen/Qwen2.5-Coder-1.5B
rope_scaling_type: yarn
rope_scaling_factor: 4
rope_original_max_position_embeddings: 32768
bf16: true
zero_stage: 3
recompute_granularity: full

seq_length: 131072
micro_batch_size: 1
global_batch_size: 8
epochs: 1

lr: 1.0e-5
lr_decay_style: cosine
lr_warmup_fraction: 0.03
weight_decay: 0.1
log_interval: 10
eval_interval: 100
eval_iters: 10
save_interval: 500
