# Llama 3 8B, laid out for 8 or more H100s. Add data and a tokenizer.
vocab_size: 128256
num_layers: 32
hidden_size: 4096
ffn_hidden_size: 14336
num_attention_heads: 32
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
global_batch_size: 512
train_tokens: 15_000_000_000_000
reset_attention_mask: true
bf16: true
context_parallel_size: 2

optimizer: adamw
adam_beta2: 0.95
adam_eps: 1.0e-5
weight_decay: 0.1
lr: 3.0e-4
min_lr: 3.0e-5
lr_decay_style: cosine
lr_warmup_iters: 2000

log_interval: 10
eval_iters: 10
save_interval: 1000
