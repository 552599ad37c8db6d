# OLMo 2 7B, for the 4 trillion tokens of its first stage. Add data and a tokenizer.
vocab_size: 100352
num_layers: 32
hidden_size: 4096
ffn_hidden_size: 11008
num_attention_heads: 32
norm_placement: after
qk_layernorm_all_heads: true
layernorm_epsilon: 1.0e-6
rotary_base: 500_000
z_loss: 1.0e-5
swiglu: true
normalization: rmsnorm
use_rotary_position_embeddings: true
disable_bias_linear: true
untie_embeddings_and_output_weights: true
hidden_dropout: 0
attention_dropout: 0

seq_length: 4096
micro_batch_size: 1
global_batch_size: 1024
train_tokens: 4_000_000_000_000
bf16: true

optimizer: adamw
adam_beta2: 0.95
weight_decay: 0.1
embedding_weight_decay: false
lr: 3.0e-4
min_lr: 3.0e-5
lr_decay_style: cosine
lr_warmup_iters: 2000

log_interval: 10
eval_iters: 10
save_interval: 1000
