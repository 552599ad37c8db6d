# Qwen3-30B-A3B, with a schedule like Llama 2's: its own is not published. Add data and a tokenizer.
vocab_size: 151936
num_layers: 48
hidden_size: 2048
ffn_hidden_size: 6144
num_attention_heads: 32
num_key_value_heads: 4
kv_channels: 128
qk_layernorm: true
layernorm_epsilon: 1.0e-6
max_position_embeddings: 32768
rotary_base: 1_000_000
swiglu: true
normalization: rmsnorm
use_rotary_position_embeddings: true
disable_bias_linear: true
untie_embeddings_and_output_weights: true
hidden_dropout: 0
attention_dropout: 0

num_experts: 128
moe_router_topk: 8
moe_ffn_hidden_size: 768
moe_router_load_balancing_type: seq_aux_loss
moe_aux_loss_coeff: 0.001  # for each layer, as in NVIDIA's recipe for this model

seq_length: 4096
micro_batch_size: 1
global_batch_size: 1024
train_tokens: 2_000_000_000_000
bf16: true
pipeline_model_parallel_size: 2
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
