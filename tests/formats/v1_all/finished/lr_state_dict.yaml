iteration: 4
lr: 0.01
