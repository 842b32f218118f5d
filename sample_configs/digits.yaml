# An image classifier that trains until its validation accuracy stops rising. It needs scikit-learn.
# The last weights are tested. For the best ones: hookloop eval runs/digits --checkpoint best
# To write its answers for the test images: hookloop predict runs/digits -o digits.jsonl
task: {use: digits.py:Digits, channels: 16}
train: {epochs: 100, batch_size: 64}
eval: {every: epoch, batch_size: 300}
optimizer: {use: adamw, lr: 1e-2}
plugins:
  progress:
  checkpoint: {best: {metric: val/accuracy, mode: max}}
  early-stop: {metric: val/accuracy, mode: max, patience: 5}
