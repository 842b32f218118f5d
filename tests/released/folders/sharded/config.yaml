run:
  dir: /proc/self/cwd/sharded
  seed: 0
task:
  use: line:Line
  noise: 0.0
  zero_sample: null
train:
  steps: 10
  epochs: null
  batch_size: 4
  micro_batch_size: 3
  accumulate: 1
  shuffle: true
  drop_last: false
  workers: 0
  clip_norm: 1.0
  skip_nonfinite: 0
  precision: fp32
  compile: false
  device: cpu
  strategy: fsdp
  shard: []
  activation_checkpointing: []
  meta_init: false
  timeout: 1800.0
  log_every: 3
eval:
  every: 2
  batch_size: null
optimizer:
  use: adamw
  lr: 0.05
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.01
  amsgrad: false
  maximize: false
  decay_biases_and_norms: true
  groups: {}
schedule:
  use: cosine
  warmup_steps: 2
  min_ratio: 0.0
plugins:
  checkpoint:
    every: null
    every_minutes: 10.0
    every_epoch: false
    keep: 3
    best: null
    background: true
    max_minutes: null
    init_from: null
  ema:
    decay: 0.9
    start: 1
    debias: true
  telemetry:
    sample_every: 101
    keep: 1
    synchronize: false
    flush_seconds: 5.0
    otlp: false
  pause:
    use: line:Pause
