# TinyLlama's shape (1.1B), for 100 billion tokens. Add data and a tokenizer.
vocab_size: 32000
num_layers: 22
hidden_size: 2048
ffn_hidden_size: 5632
num_attention_heads: 32
num_key_value_heads: 4
swiglu: true
normalization: rmsnorm
use_rotary_position_embeddings: true
disable_bias_linear: true
untie_embeddings_and_output_weights: true
hidden_dropout: 0
attention_dropout: 0

seq_length: 2048
micro_batch_size: 4
global_batch_size: 1024
train_tokens: 100_000_000_000
bf16: true

optimizer: adamw
adam_beta2: 0.95
weight_decay: 0.1
lr: 4.0e-4
min_lr: 4.0e-5
lr_decay_style: cosine
lr_warmup_iters: 2000

log_interval: 10
eval_iters: 10
save_interval: 1000
