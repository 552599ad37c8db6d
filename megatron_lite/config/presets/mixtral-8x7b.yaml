# Mixtral 8x7B, with a schedule like Llama 2's: its own is not published. Add data and a tokenizer.
vocab_size: 32000
num_layers: 32
hidden_size: 4096
ffn_hidden_size: 14336
num_attention_heads: 32
num_key_value_heads: 8
max_position_embeddings: 32768
rotary_base: 1_000_000
swiglu: true
normalization: rmsnorm
use_rotary_position_embeddings: true
disable_bias_linear: true
untie_embeddings_and_output_weights: true
hidden_dropout: 0
attention_dropout: 0

num_experts: 8
moe_router_topk: 2
moe_router_load_balancing_type: seq_aux_loss
moe_aux_loss_coeff: 0.00125  # the published router_aux_loss_coef, 0.02, x top-k / layers

seq_length: 4096
micro_batch_size: 1
global_batch_size: 1024
train_tokens: 2_000_000_000_000
bf16: true
pipeline_model_parallel_size: 4
expert_model_parallel_size: 8

optimizer: adamw
adam_beta2: 0.95
weight_decay: 0.1
lr: 3.0e-4
min_lr: 3.0e-5
lr_decay_style: cosine
lr_warmup_iters: 2000

log_interval: 10
eval_iters: 10
save_interval: 1000
