# QLoRA on a 7B model, sized for a 16 GB T4, which computes in fp16. Add --train-data and --save.
hf_model: Qwen/Qwen2.5-7B-Instruct
lora_rank: 16
quantize: 4bit
optimizer: adamw8bit
auto_precision: true
initial_loss_scale: 65536
recompute_granularity: full

seq_length: 1024
micro_batch_size: 1
global_batch_size: 8
epochs: 1

lr: 2.0e-4
lr_decay_style: cosine
lr_warmup_fraction: 0.03
weight_decay: 0
log_interval: 10
eval_interval: 100
eval_iters: 10
save_interval: 500
