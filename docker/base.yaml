# What compose.yaml and compose.join.yaml extend.
services:
  confined:
    init: true
    read_only: true
    tmpfs: ["/tmp:mode=1777"]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  daemon:
    extends: confined
    restart: unless-stopped
    logging:
      driver: json-file
      options: {max-size: 10m, max-file: "3"}

  dualplane:
    extends: daemon
    image: dualplane:cpu
    pull_policy: never

  # Runs only when it is named.
  command:
    extends: confined
    profiles: [commands]
    image: dualplane:cpu
    pull_policy: never
    logging: {driver: none} # It may print tokens and passwords.

  # Builds the image for all the others. Root, to give each secret to its reader, but with no network.
  secret-writer:
    extends: dualplane
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        BASE_IMAGE: ${DUALPLANE_BASE_IMAGE:-python:3.11-slim}
        TRAIN: ${DUALPLANE_TRAIN:-}
    restart: "no"
    user: "0:0"
    cap_add: [CHOWN, DAC_OVERRIDE, FOWNER]
    network_mode: none

  service:
    extends: dualplane
    entrypoint: [serve]
    environment:
      DUALPLANE_SECRETS_DIR: /run/secrets
      DUALPLANE_BOX: ${DUALPLANE_BOX:-${COMPOSE_PROJECT_NAME}}
      DUALPLANE_LOG_LEVEL: ${DUALPLANE_LOG_LEVEL:-info}
      DUALPLANE_METRICS_PORT: 9470
      METRICS_NETWORK: ${COMPOSE_PROJECT_NAME}_management
    healthcheck:
      test: [CMD, check-ready]
      interval: 5s
      timeout: 10s
      retries: 3
      start_period: 2m
    stop_grace_period: 30s

  worker:
    extends: service
    command: [worker]
    environment:
      DUALPLANE_DEVICE: cpu
      DUALPLANE_THREADS: ${DUALPLANE_THREADS:-}
      DUALPLANE_LANES: ${DUALPLANE_LANES:-}
      DUALPLANE_HANG_LIMIT: ${DUALPLANE_HANG_LIMIT:-}
    volumes:
      - secrets-worker:/run/secrets:ro
      - worker:/var/lib/dualplane
    # It finishes the frames that it holds, which takes 45 s at worst.
    stop_grace_period: 1m

  worker-gpu:
    extends: worker
    profiles: [gpu]
    image: dualplane:gpu
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        BASE_IMAGE: ${DUALPLANE_BASE_IMAGE:-python:3.11-slim}
        EXTRA: gpu
        TENSORRT: ${DUALPLANE_TENSORRT:-}
    environment:
      DUALPLANE_DEVICE: ${DUALPLANE_GPU_DEVICE:-cuda}
      DUALPLANE_THREADS: ${DUALPLANE_GPU_THREADS:-}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  # Docker's socket is root on the box, so it runs only with its profile. See docs/guides/jobs.md.
  runner:
    extends: service
    command: [runner]
    user: "0:0" # The socket's owner. Its group has another number on each box.
    environment:
      DUALPLANE_DEVICE: cpu
      DUALPLANE_THREADS: ${DUALPLANE_JOB_CORES:-}
      DUALPLANE_JOB_MEMORY: ${DUALPLANE_JOB_MEMORY:-}
      DUALPLANE_JOB_NETWORK: ${DUALPLANE_JOB_NETWORK:-}
      DUALPLANE_JOB_GRACE: ${DUALPLANE_JOB_GRACE:-}
    volumes:
      - secrets-runner:/run/secrets:ro
      - type: bind
        source: ${DUALPLANE_DOCKER_SOCKET:-/var/run/docker.sock}
        target: /var/run/docker.sock
        bind: {create_host_path: false}

  # Instead of `runner`. It only asks the driver which GPUs there are, so the CPU image will do.
  runner-gpu:
    extends: runner
    environment:
      DUALPLANE_DEVICE: ${DUALPLANE_JOB_GPUS:-cuda}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
