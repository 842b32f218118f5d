extends: base.yaml
run: {dir: incident}
task: {zero_sample: 9}
train: {shuffle: false}
plugins:
  debug: {batches: 1, gradient_steps: 1}
