# DPO teaches distilgpt2 to prefer a helpful reply to a curt one, on the CPU. The reference is the
# same model with its adapters switched off, so there is no second copy. A language model wrote the
# data. The first launch downloads distilgpt2 (350 MB).
task:
  use: hf/dpo.py:Dpo
  model: distilbert/distilgpt2
  files: {train: hf/replies.jsonl, val: hf/replies-val.jsonl}
  beta: 0.1
train: {steps: 12, batch_size: 4, clip_norm: 1.0, log_every: 4}
eval: {every: 6, at_start: true}
optimizer: {use: adamw, lr: 5e-4, weight_decay: 0}
plugins:
  hf: {lora: {r: 8}}
  progress:
  checkpoint:
