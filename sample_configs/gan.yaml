# A GAN: two optimizers, updated in turn. It needs scikit-learn.
# To see its digits: tensorboard --logdir runs/gan
task: {use: gan.py:DigitGan}
train: {steps: 3000, batch_size: 64, drop_last: true, log_every: 100}
eval: {every: 500}
plugins:
  progress:
  tensorboard:
  ema: {decay: 0.99, include: [generator]}
  checkpoint:
