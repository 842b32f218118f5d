# distilbert with LoRA and a new head sorts support tickets by team, on the CPU. It needs
# scikit-learn. A language model wrote the data. The first launch downloads the model (270 MB).
# To write its answers for the validation tickets: hookloop predict runs/classifier -o teams.jsonl
task:
  use: hf/classifier.py:Classifier
  model: distilbert/distilbert-base-uncased
  files: {train: lora/tickets.jsonl, val: lora/tickets-val.jsonl, predict: lora/tickets-val.jsonl}
train: {epochs: 12, batch_size: 7, clip_norm: 1.0}
eval: {every: 12}
optimizer: {use: adamw, lr: 1e-3}
plugins:
  hf: {lora: {r: 8}}
  progress:
  checkpoint: {best: {metric: val/f1, mode: max}}
