# GPT-2 small, for 10 billion tokens. Add data.
tokenizer_type: HFTokenizer
tokenizer_model: openai-community/gpt2
vocab_size: 50257

num_layers: 12
hidden_size: 768
num_attention_heads: 12
max_position_embeddings: 1024
openai_gelu: true
hidden_dropout: 0
attention_dropout: 0

seq_length: 1024
micro_batch_size: 8
global_batch_size: 512
train_tokens: 10_000_000_000
bf16: true

optimizer: adamw
adam_beta2: 0.95
weight_decay: 0.1
lr: 6.0e-4
min_lr: 6.0e-5
lr_decay_style: cosine
lr_warmup_iters: 700

log_interval: 10
eval_interval: 500
eval_iters: 20
save_interval: 1000
