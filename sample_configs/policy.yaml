# A policy gradient on episodes that the model plays itself. Watch train/reward rise.
task: {use: policy.py:Parking}
train: {steps: 100, batch_size: 128, clip_norm: 1.0}
optimizer: {use: adam, lr: 2e-2}
plugins:
  progress: {line_seconds: 0}
  checkpoint:
