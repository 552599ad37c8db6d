# DeepSeek-V3, for its 14.8 trillion tokens on 2,048 GPUs. Add data and a tokenizer.
# The published config.json adds YaRN, which came with a later stage on longer sequences.
vocab_size: 129280
num_layers: 61
hidden_size: 7168
ffn_hidden_size: 18432
num_attention_heads: 128
layernorm_epsilon: 1.0e-6
init_method_std: 0.006
swiglu: true
normalization: rmsnorm
use_rotary_position_embeddings: true
disable_bias_linear: true
untie_embeddings_and_output_weights: true
hidden_dropout: 0
attention_dropout: 0

multi_latent_attention: true
qk_layernorm: true
q_lora_rank: 1536
kv_lora_rank: 512
mtp_num_layers: 1
mtp_loss_scaling_factor: 0.3

num_experts: 256
moe_layer_freq: "[0]*3+[1]*58"
moe_ffn_hidden_size: 2048
moe_shared_expert_intermediate_size: 2048
moe_router_topk: 8
moe_router_num_groups: 8
moe_router_group_topk: 4
moe_router_score_function: sigmoid
moe_router_topk_scaling_factor: 2.5
moe_router_enable_expert_bias: true
moe_router_load_balancing_type: seq_aux_loss
moe_aux_loss_coeff: 1.0e-4

seq_length: 4096
micro_batch_size: 1
global_batch_size: 15360
train_tokens: 14_800_000_000_000
bf16: true
pipeline_model_parallel_size: 16
num_virtual_stages_per_pipeline_rank: 2
expert_model_parallel_size: 8  # The paper has 64. With 8, tokens stay within a node.
recompute_granularity: full  # so that it fits in 80 GB without fp8

# The paper's peak and floor. Its own schedule also has constant stretches and a growing batch.
optimizer: adamw
adam_beta2: 0.95
weight_decay: 0.1
lr: 2.2e-4
min_lr: 2.2e-5
lr_decay_style: cosine
lr_warmup_iters: 2000

log_interval: 10
eval_iters: 10
save_interval: 1000
