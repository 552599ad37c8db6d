# OLMoE-1B-7B, for its 5 trillion tokens. Add data and a tokenizer.
vocab_size: 50304
num_layers: 16
hidden_size: 2048
ffn_hidden_size: 1024
num_attention_heads: 16
qk_layernorm_all_heads: true
swiglu: true
normalization: rmsnorm
use_rotary_position_embeddings: true
disable_bias_linear: true
untie_embeddings_and_output_weights: true
hidden_dropout: 0
attention_dropout: 0

num_experts: 64
moe_router_topk: 8
moe_router_pre_softmax: true
# OLMoE weights the mean over its layers by 0.01 and 0.001. These weights are for each layer.
moe_router_load_balancing_type: seq_aux_loss
moe_aux_loss_coeff: 6.25e-4
moe_z_loss_coeff: 6.25e-5

seq_length: 4096
micro_batch_size: 1
global_batch_size: 1024
train_tokens: 5_000_000_000_000
bf16: true

optimizer: adamw
adam_beta2: 0.95
weight_decay: 0.1
lr: 4.0e-4
min_lr: 4.0e-5
lr_decay_style: cosine
lr_warmup_iters: 2500

log_interval: 10
eval_iters: 10
save_interval: 1000
