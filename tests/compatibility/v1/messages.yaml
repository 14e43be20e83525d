# What version 1 leaves in NATS and in RabbitMQ's queues. Each item is one msgpack map.
- kind: tenant
  v: 1
  name: security
  from_site: true
  spec:
    {guaranteed: {A100: 2.0}, weight: 2.0, ceiling: 0.9, max_streams: 100, max_bandwidth: 1.0e+7, max_queued: 2147483648}
- kind: model
  v: 1
  name: people
  from_site: true
  source: ./people.onnx
  sha256: &sha256 0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef
  options:
    decoder: yolox
    labels: [person, car]
    threshold: 0.4
    top_k: 5
    size: [640, 384]
    fit: letterbox_top_left
    colour: bgr
    scale: 0-255
    mean: [124.0, 116.0, 104.0]
    std: [58.0, 57.0, 56.0]
    fp16: false
  decoder: yolox
  finds: [person, car]
- kind: stream
  v: 1
  name: security/dock
  from_site: true
  drawn_zones: [ramp]
  spec:
    source: rtsp://camera.example/sub
    username: admin
    password: "007"
    transport: udp
    verify_tls: false
    max_side: 960
    motion: {sensitivity: 0.7, recheck: 10.0}
    model: people
    fps: 5.0
    deadline: 0.25
    delivery: live
    priority: 10
    min_fps: 2.0
    track: true
    zones:
      ramp: {labels: [person], anchor: centre, points: [[0.0, 0.0], [1.0, 0.0], [0.5, 1.0]], dwell: 30.0}
    lines:
      gate: {labels: [], anchor: bottom, points: [[0.0, 0.5], [1.0, 0.5]]}
    classify: {model: hats, labels: [person]}
    loop: null
- {kind: subscription, v: 1, name: security/counter, from_site: false, pattern: security/dock*}
- kind: output
  v: 1
  name: security/home
  from_site: true
  pattern: security/*
  spec:
    url: mqtt://broker.example
    streams: "*"
    events: [enter, dwell]
    send: results
    secret: null
    username: cameras
    password: "007"
    topic: site/cameras
- {kind: cursor, v: 1, name: security/counter, positions: [{stream: security/dock, run: r1, next_seq: 12, leg: 4}]}
- {kind: token, v: 1, name: 1a2b3c4d, label: tills, role: producer, tenant: security, sha256: *sha256, created_at: 1.7e+9}
- {kind: admin_token, v: 1, name: first, sha256: *sha256, replaced: [0a1b]}
- {kind: drain, v: 1, name: box-1}
- {kind: service, v: 1, name: worker/box-2, host: box-2, died_at: 1.7e+9}
- {kind: onsets, v: 1, name: problems, since: {camera security/gate: 1.7e+9}}
- {kind: leader, v: 1, name: scheduler, holder: box-1}
- {kind: sweep, v: 1, name: marks, swept: 10, due: 20, at: 1.7e+9}
- {kind: scrub, v: 1, name: secrets, at: 1.7e+9}
- kind: assignment
  v: 1
  name: security/dock
  worker: box-1
  move: &move {source: box-1, target: box-2, reason: box-1 is draining, at: 1.7e+9}
  moves: [*move]
  ingest: box-1
  admitted_fps: 5.0
  refused: true
  paused: true
  reason: no room
  finished_source: ./archive.mp4
- kind: bookmark
  v: 1
  name: security/dock
  source: ./archive.mp4
  fingerprint: 0123456789abcdef
  writer: box-1@1700000000.0
  saved_at: 1.7e+9
  started_at: 1.6e+9
  position: {run: r1, next_seq: 12, leg: 4, broker: one}
  playhead:
    place: {lap_s: 10.0, offset_s: 2.4, file: !!binary MTIuanBn}
    gate: {reference: {lap_s: 10.0, offset_s: 2.0}, times: {moved_s: 2.0, passed_s: 2.2, frames_since_motion: 1}}
    finished: true
    fault: it is cut off
  sampling: {fps: 5.0, loop: false}
  horizon: 23
  stopped: true
- kind: broker_room
  v: 1
  name: least
  memory_bytes: 2000000000
  disk_bytes: 50000000000
- kind: retired
  v: 1
  name: security/dock
  delivery: lossless
  at: 1.7e+9
- kind: profile
  v: 1
  name: 0123456789abcdef/A100
  identity: 0123456789abcdef
  device: A100
  method: 1
  samples: [{workload: {operations: 1.0e+9, input_bytes: 519168.0}, count: 4, transfer_s: 0.001, compute_s: 0.004}]
  fitted: {fixed_s: 0.001, each_s: 0.001}
  correction: 1.2
  batch: 3.5
  measured_at: 1.7e+9
  used_at: 1.8e+9
- kind: usage
  v: 1
  name: "2026-03-31"
  day: "2026-03-31"
  tenants: &used {security: {device_s: {cpu: 12.5}, frames: 600, bytes: 30000000}}
- kind: meter
  v: 1
  name: meter
  day: "2026-04-01"
  tenants: *used
  readings: {box-1: {started_at: 1.7e+9, heard_at: 1.8e+9, used: *used}}
  forgotten_until: 1.6e+9
- {kind: image, v: 1, name: "trainer:*", from_site: true}
- kind: job
  v: 1
  name: j1
  tenant: lab
  user: nightly
  label: tuning
  priority: 5
  submitted_at: 1.7e+9
  cancelled: true
  work:
    type: container
    image: trainer:2
    command: [train, --fast]
    env: {SEED: "1"}
    gpus: 2
    gpu_types: [A100]
    cpus: 4.0
    memory: 2147483648
- kind: job-run
  v: 1
  name: j1
  attempt: &attempt {number: 2, started_at: 1.7e+9, runner: box-2, device: A100, gpus: ["0", "1"]}
  stopping: true
  attempts: 2
  preemptions: 1
  reason: preempted
  predicted_start: 1.7e+9
  predicted_end: 1.8e+9
- {kind: job-progress, v: 1, name: j2, frames_done: 10, frames_expected: 20, ending: failed, reason: cut short}
- {kind: job-forecast, v: 1, name: j1, durations: {A100: {low_s: 10.0, median_s: 60.0, high_s: 400.0}}, method: network}
- kind: past-job
  v: 1
  name: j2
  job:
    name: j2
    tenant: lab
    user: nightly
    submitted_at: 1.7e+9
    work: {type: video, file: 0123456789abcdef0123456789abcdef, model: people, fps: 2.0, track: true}
  state: failed
  reason: cut short
  exit_code: 1
  attempt: *attempt
  preemptions: 1
  ended_at: 1.8e+9

- kind: frame
  v: 1
  run: r1
  seq: 12
  sent_at: 1.7e+9
  captured_at: 1.6e+9
  image: !!binary /9j/2Q==
  meta: {till: 3, tags: [a, null]}
  origin: {size: [1920, 1080], status: offline, reason: no answer, camera_state: unreachable}
  leg: 4
- {kind: end, v: 1, run: r1, count: 13}
- {kind: suspicion, v: 1, run: r1, seq: 12, deaths: 1}
- {kind: run, v: 1, stream: security/dock, run: r1, count: 13}
- kind: results
  v: 1
  outcomes:
    - {stream: security/dock, run: r1, before: 12, first: 10, reason: shed}
    - stream: security/dock
      run: r1
      seq: 12
      status: ok
      reason: null
      leg: 4
      captured_at: 1.6e+9
      width: 1920
      height: 1080
      detections:
        - &person
          {label: person, score: 0.9, box: &box [1.0, 2.0, 30.0, 70.0], track_id: 7, classes: [{label: hat, score: 0.8}]}
      classes: [{label: dock, score: 0.7}]
      embedding: [0.6, 0.8]
      tensors: {logits: {shape: [1, 2], values: [0.5, 1.5]}}
      events:
        - {type: dwell, zone: ramp, label: person, track_id: 7, seconds: 30.0}
        - {type: cross, line: gate, direction: left_to_right}
        - {type: camera, state: silent, reason: no frames}
      meta: {till: 3}
      model: people
      model_hash: *sha256
      worker: box-1
      device: cuda:0
      timings: {queue_ms: 1.0, decode_ms: 2.0, infer_ms: 3.0}
- kind: baton
  v: 1
  run: r1
  next_seq: 13
  fps: 5.0
  bytes_per_s: 250000.0
  scene: {detections: [*person], threshold: 0.4, width: 1920, height: 1080}
  tracker: &tracker
    seq: 12
    ids: [7]
    tracks:
      - id: 7
        label: person
        seen_seq: 12
        hits: 5
        position: [15.5, 36.0, 29.0, 68.0]
        velocity: [1.0, 0.0, 0.0, 0.0]
        position_variance: [4.0, 4.0, 4.0, 4.0]
        covariance: [0.5, 0.5, 0.5, 0.5]
        velocity_variance: [1.0, 1.0, 1.0, 1.0]
  watching: &watching
    clock_s: 40.0
    captured_at: 1.6e+9
    sides: [{line: gate, track_id: 7, x: 0.1, y: 0.2, seen_at: 40.0}]
    occupants:
      - zone: ramp
        track_id: 7
        followed_id: 8
        label: person
        box: *box
        rest_box: *box
        rest_since: 20.0
        since: 10.0
        seen_at: 40.0
        times_inside: 3
        times_outside: 1
        times_missed: 2
        entered: true
        dwelt: true
- kind: checkpoint
  v: 1
  answered: {r1: 13}
  unsent: [{stream: security/dock, run: r1, seq: 12, status: ok, events: [{type: enter, id: e1, zone: ramp}]}]
  refused: [{stream: security/dock, run: r1, first: 3, before: 9, reason: the durable subscription was full}]
  tracking:
    position: {run: r1, seq: 12, number: 112, captured_at: 1.6e+9, frame_s: 0.2, earlier_runs: [r0]}
    tracker: *tracker
    watching: *watching
    postponed: [{type: dwell, zone: ramp, seconds: 30.0}]
    events: 4
  complete: false
  released: true
  fps: 5.0
- kind: retired_output
  v: 1
  name: security/old
  selections: [{pattern: security/*, events: [enter], send: events, number: 0}]
  at: 1.7e+9
- kind: site
  v: 1
  name: site
  from_site: true
  timezone: Europe/Berlin
- kind: history
  v: 1
  name: tenants
  tenants: [default, security]
  lost_at: {security: 1.7e+9}
  deletions: {security: 41}
