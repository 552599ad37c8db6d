iteration: 3
lr: 0.03
