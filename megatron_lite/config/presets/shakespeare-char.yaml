# nanoGPT's character-level CPU run: minutes on a laptop. Add --train-data FILE.
tokenizer_type: ByteTokenizer
split: 90,10,0

num_layers: 4
num_attention_heads: 4
hidden_size: 128
disable_bias_linear: true
disable_bias_norm: true
hidden_dropout: 0
attention_dropout: 0

seq_length: 64
micro_batch_size: 12
global_batch_size: 12
train_iters: 2000

optimizer: adamw
adam_beta1: 0.9
adam_beta2: 0.99
weight_decay: 0.1
clip_grad: 1.0
lr: 1.0e-3
min_lr: 1.0e-4
lr_decay_style: cosine
lr_warmup_iters: 100

eval_interval: 500
eval_iters: 200
