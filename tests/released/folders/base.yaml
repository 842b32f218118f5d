task: {use: "line:Line"}
train: {steps: 10, batch_size: 4, micro_batch_size: 3, clip_norm: 1.0, log_every: 3, device: cpu}
eval: {every: 2}
optimizer: {use: adamw, lr: 0.05}
schedule: {use: cosine, warmup_steps: 2}
