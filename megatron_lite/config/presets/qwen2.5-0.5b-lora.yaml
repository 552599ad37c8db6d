# LoRA on Qwen2.5-0.5B-Instruct, sized for a 4 GB GPU. Add --train-data and --save.
hf_model: Qwen/Qwen2.5-0.5B-Instruct
lora_rank: 16
auto_precision: true
initial_loss_scale: 65536
recompute_granularity: full

seq_length: 512
micro_batch_size: 1
global_batch_size: 8
epochs: 3

lr: 2.0e-4
lr_decay_style: cosine
lr_warmup_fraction: 0.03
weight_decay: 0
log_interval: 10
eval_interval: 100
eval_iters: 10
save_interval: 500
