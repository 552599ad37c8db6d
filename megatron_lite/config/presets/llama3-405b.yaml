# Llama 3 405B, laid out for 1,024 or more H100s. Add data and a tokenizer.
# The published config.json scales RoPE, which came with a later stage on longer sequences.
vocab_size: 128256
num_layers: 126
hidden_size: 16384
ffn_hidden_size: 53248
num_attention_heads: 128
num_key_value_heads: 8
swiglu: true
normalization: rmsnorm
use_rotary_position_embeddings: true
rotary_base: 500000
disable_bias_linear: true
untie_embeddings_and_output_weights: true
hidden_dropout: 0
attention_dropout: 0

seq_length: 8192
micro_batch_size: 1
global_batch_size: 2048
train_tokens: 15_600_000_000_000
reset_attention_mask: true
bf16: true
tensor_model_parallel_size: 8
sequence_parallel: true
pipeline_model_parallel_size: 8
num_virtual_stages_per_pipeline_rank: 8
context_parallel_size: 2

optimizer: adamw
adam_beta2: 0.95
adam_eps: 1.0e-5
weight_decay: 0.1
lr: 8.0e-5
min_lr: 8.0e-7
lr_decay_style: cosine
lr_warmup_iters: 8000

log_interval: 10
eval_iters: 10
save_interval: 1000
