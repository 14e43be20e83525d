version: 1
tenants:
  research: {guaranteed: {A100: 4}, ceiling: {gpu: 12}}
  security: {guaranteed: 25%}
models:
  people: {source: detr-resnet-50}
streams:
  security/dock-1: {model: people, source: /opt/demo.mp4, fps: 1, deadline: 3s}
