extends: base.yaml
run: {dir: sharded}
train: {strategy: fsdp}
plugins:
  checkpoint:
  ema: {decay: 0.9}
  telemetry: {otlp: false, keep: 1}
  pause: {use: "line:Pause"}
