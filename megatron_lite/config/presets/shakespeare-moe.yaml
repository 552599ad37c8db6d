# A small Qwen3-MoE on characters: minutes on a laptop. Add --train-data FILE.
tokenizer_type: ByteTokenizer
split: 90,10,0

num_layers: 4
num_attention_heads: 4
hidden_size: 128
qk_layernorm: true
swiglu: true
normalization: rmsnorm
use_rotary_position_embeddings: true
disable_bias_linear: true
hidden_dropout: 0
attention_dropout: 0

num_experts: 8
moe_router_topk: 2
moe_ffn_hidden_size: 128
moe_router_load_balancing_type: seq_aux_loss
moe_aux_loss_coeff: 0.01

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
