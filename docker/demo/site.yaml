# What a new cluster runs until it is given a site. Together the cameras take under half of one core.
version: 1
models:
  demo: {source: detr-resnet-50}
streams:
  demo-1: {model: demo, source: /opt/demo.mp4, fps: 1, deadline: 3s}
  demo-2: {model: demo, source: /opt/demo.mp4, fps: 0.5, deadline: 3s}
