version: 1
tenants:
  security: {guaranteed: 60%, weight: 2, ceiling: 90%, max_streams: 100, max_bandwidth: 80Mbit/s, max_queued: 2GiB}
  lab: {guaranteed: {A100: 2, cpu: 8}, ceiling: {A100: 4, cpu: 16}}
models:
  people:
    source: ./people.onnx
    decoder: yolox
    labels: coco
    threshold: 0.4
    size: 640x384
    fit: letterbox_top_left
    colour: bgr
    scale: 0-255
    fp16: true
  hats: {source: "hf:owner/repo/hats.onnx", labels: [hat, none], top_k: 1, size: 224, mean: [127.5], std: [58, 57, 56]}
streams:
  security/dock:
    model: people
    source: rtsp://camera.example/sub
    username: admin
    password: {env: DOCK_PASSWORD}
    transport: udp
    verify_tls: false
    max_side: 960
    motion: {sensitivity: 70%, recheck: 10s}
    fps: 5
    min_fps: 2
    deadline: 250ms
    priority: 10
    track: true
    zones:
      ramp: {points: [[0, 0], [1, 0], [0.5, 1]], dwell: 30s, labels: [person], anchor: centre}
    lines:
      gate: {points: [[0, 0.5], [1, 0.5]]}
    classify: {model: hats, labels: [person]}
  archive: {model: people, source: ./archive.mp4, delivery: lossless, loop: false, motion: true}
subscriptions:
  security/counter: {streams: "dock*"}
outputs:
  security/alarm: {url: "https://alarm.example/in", secret: {env: ALARM_SECRET}, events: [enter, dwell], streams: dock}
  security/home: {url: "mqtt://broker.example", username: cameras, password: "007", topic: site/cameras, send: results}
images: ["trainer:*"]
cameras: cameras.csv
