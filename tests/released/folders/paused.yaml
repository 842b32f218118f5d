extends: base.yaml
run: {dir: paused}
task: {noise: 0.3}
plugins:
  checkpoint: {keep: 1, best: {}}
  debug: {batches: 1, gradient_steps: 1}
  # No validation improves by this much, so both act on what they counted before the pause.
  early-stop: {patience: 3, min_delta: 100}
  plateau: {patience: 2, min_delta: 100}
  ema: {decay: 0.9}
  profiler: {start: 7, steps: 1}
  progress:
  telemetry: {otlp: false, keep: 1}
  tensorboard: {sensitivity_steps: 7}
  throughput:
  pause: {use: "line:Pause"}
