# A small Qwen3.5 on characters: minutes on a laptop. Add --train-data FILE.
tokenizer_type: ByteTokenizer
split: 90,10,0

num_layers: 4
num_attention_heads: 4
hidden_size: 128
qk_layernorm: true
apply_layernorm_1p: true
attention_output_gate: true
rotary_percent: 0.25
swiglu: true
normalization: rmsnorm
use_rotary_position_embeddings: true
disable_bias_linear: true
hidden_dropout: 0
attention_dropout: 0

# Three Gated DeltaNet layers, then one with attention.
experimental_attention_variant: gated_delta_net
linear_attention_freq: 4
linear_num_key_heads: 2
linear_num_value_heads: 4
linear_key_head_dim: 32
linear_value_head_dim: 32

seq_length: 64
micro_batch_size: 12
global_batch_size: 12
train_iters: 2000

optimizer: adamw
adam_beta2: 0.99
weight_decay: 0.1
lr: 1.0e-3
min_lr: 1.0e-4
lr_decay_style: cosine
lr_warmup_iters: 100

eval_interval: 500
eval_iters: 200
