run:
  dir: /proc/self/cwd/paused
  seed: 0
task:
  use: line:Line
  noise: 0.3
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
  strategy: ddp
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
    keep: 1
    best:
      metric: val/loss
      mode: null
      keep: 1
    background: true
    max_minutes: null
    init_from: null
  debug:
    batches: 1
    samples: 2
    fields:
      lengths:
      - "*len"
      - "*lens"
      - "*length"
      - "*lengths"
      audio:
      - "*audio*"
      - "*wav*"
      - "*speech*"
      - "*signal*"
      masks:
      - "*mask"
      - "*masks"
      labels:
      - "*label"
      - "*labels"
      - "*target"
      - "*targets"
      sources:
      - "*source"
      - "*sources"
      - source_id
      - dataset
      - dataset_name
      ids:
      - id
      - ids
      - uid
      - key
      - "sample_id*"
      - "utt*_id*"
      - path
      - "*_path"
    sample_rate: null
    ignore_index: -100
    gradient_steps: 1
    gradients_every: 500
    spike_window: 100
    spike_threshold: 8.0
    skip_spikes: false
    keep_incidents: 3
    verbose: false
  early-stop:
    metric: val/loss
    mode: null
    min_delta: 100.0
    patience: 3
  plateau:
    metric: val/loss
    mode: null
    min_delta: 100.0
    patience: 2
    factor: 0.5
    cooldown: 0
    min_scale: 0.0
  ema:
    decay: 0.9
    start: 1
    debias: true
  profiler:
    start: 7
    steps: 1
    ranks:
    - 0
    shapes: false
    memory: false
    stacks: false
  progress:
    bar: true
    line_seconds: 10.0
  telemetry:
    sample_every: 101
    keep: 1
    synchronize: false
    flush_seconds: 5.0
    otlp: false
  tensorboard:
    gradients_every: null
    weights_every: null
    sensitivity_steps: 7
    include:
    - "*"
    exclude: []
  throughput:
    peak_flops: null
  pause:
    use: line:Pause
