# A speech recogniser and a language model with one shared output layer, on synthesised "speech" in
# which each letter is a tone. The debug plugin describes the first batches in runs/speech/debug.
task:
  use: speech/task.py:SpeechAndText
  utterances: {studio: 300, phone: 100}
  batch_seconds: 4   # the task's loader fills a batch up to this, so there is no train.batch_size
  text_weight: 0.3
train: {epochs: 6, accumulate: 2, clip_norm: 1.0}
eval: {every: epoch}
optimizer: {use: adamw, lr: 2e-2}
schedule: {use: cosine, warmup_steps: 5}
plugins:
  progress:
  throughput:
  checkpoint:
  debug: {sample_rate: 8000}
