iteration: 2
lr: 0.01
