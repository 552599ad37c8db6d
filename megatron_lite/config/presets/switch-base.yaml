# Switch base with 8 experts, under ZeRO-3. Add --train-data (prompts and responses) and --save.
hf_model: google/switch-base-8
bf16: true
zero_stage: 3

seq_length: 512
micro_batch_size: 8
global_batch_size: 64
epochs: 3

lr: 1.0e-4
lr_decay_style: cosine
lr_warmup_fraction: 0.03
weight_decay: 0.1
log_interval: 10
eval_interval: 100
eval_iters: 10
save_interval: 500
