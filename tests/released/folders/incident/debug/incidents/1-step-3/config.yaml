run:
  dir: /proc/self/cwd/incident
  seed: 0
task:
  use: line:Line
  noise: 0.0
  zero_sample: 9
train:
  steps: 10
  epochs: null
  batch_size: 4
  micro_batch_size: 3
  accumulate: 1
  shuffle: false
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
