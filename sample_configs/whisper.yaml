# whisper-tiny with LoRA learns to write down a synthetic voice's orders in a warehouse, on the CPU.
# It needs jiwer and SciPy. The first launch downloads the model (150 MB). To make the recordings,
# with espeak-ng installed: python sample_configs/hf/speak.py data/orders
# Then: hookloop train sample_configs/whisper.yaml task.recordings=data/orders
task:
  use: hf/whisper.py:Whisper
  model: openai/whisper-tiny
train: {steps: 30, batch_size: 4, clip_norm: 1.0}
eval: {every: 15, at_start: true}
optimizer: {use: adamw, lr: 2e-3}
schedule: {use: cosine, warmup_steps: 3}
plugins:
  hf: {lora: {r: 8, target_modules: [q_proj, v_proj]}}
  progress:
  checkpoint: {best: {metric: val/wer}}
