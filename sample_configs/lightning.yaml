# A LightningModule and its data module, which know nothing of hookloop. It needs scikit-learn.
# For load_from_checkpoint: hookloop export-lightning runs/lightning best.ckpt --checkpoint best
task:
  use: lightning
  module: {use: lit_digits.py:Classifier, hidden: 64, lr: 1e-2}
  datamodule: {use: lit_digits.py:Digits, batch_size: 64}
train: {epochs: 10}
eval: {every: epoch}
plugins:
  progress:
  checkpoint: {best: {metric: val/accuracy, mode: max}}
