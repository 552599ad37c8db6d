# The recipe of docs/tutorial.md: a Llama of a million parameters, in minutes on a laptop.
save: run
tokenizer_model: tokenizer.json

num_layers: 4
hidden_size: 128
num_attention_heads: 4
num_key_value_heads: 2
swiglu: true
normalization: rmsnorm
use_rotary_position_embeddings: true
disable_bias_linear: true
hidden_dropout: 0
attention_dropout: 0

seq_length: 128
micro_batch_size: 16
global_batch_size: 16
optimizer: muon
adam_beta2: 0.95
lr: 5.0e-3
lr_decay_style: linear

split: 95,5,0
eval_interval: 50
eval_iters: 2
eval_tasks: quiz.jsonl
log_interval: 10
save_interval: 100

stages:
  - name: main
    data_path: 0.8 code_text_document code 0.2 prose_text_document prose
    train_iters: 600
    lr_warmup_iters: 20
    lr_decay_style: constant

  - name: anneal
    data_path: 0.4 code_text_document code 0.2 prose_text_document prose 0.4 facts_text_document facts
    train_iters: 300
    min_lr: 5.0e-4

  - name: long
    data_path: 0.4 code_text_document code 0.2 prose_text_document prose 0.4 facts_text_document facts
    train_iters: 100
    lr: 5.0e-4
    seq_length: 512
    rotary_base: 50000
    micro_batch_size: 4
    global_batch_size: 4

  - name: chat
    finetune: true
    train_data: chats.jsonl
    epochs: 16
    lr: 2.0e-3
    lr_warmup_iters: 5
    micro_batch_size: 8
    global_batch_size: 8
    eval_interval: 20
