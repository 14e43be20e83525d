# A worker for a cluster on another box. scripts/join starts it.
name: dualplane-worker

x-worker: &worker
  environment: &joined
    DUALPLANE_BOX: "" # Stored with the invitation.
  networks: [management]
  ports: ["${DUALPLANE_METRICS_ADDRESS:-127.0.0.1}:${DUALPLANE_METRICS_PORT:-9470}:9470"]

x-runner: &runner
  environment: *joined
  networks: [management]
  ports: ["${DUALPLANE_METRICS_ADDRESS:-127.0.0.1}:${DUALPLANE_RUNNER_METRICS_PORT:-9471}:9470"]

services:
  accept:
    extends: {file: docker/base.yaml, service: secret-writer}
    profiles: [commands]
    entrypoint: [python, /opt/tools/accept.py]
    environment:
      BOX: ${DUALPLANE_BOX:-${BOX_HOSTNAME:-}}
    volumes: ["secrets-worker:/secrets/worker", "secrets-runner:/secrets/runner"]

  worker:
    extends: {file: docker/base.yaml, service: worker}
    <<: *worker

  worker-gpu:
    extends: {file: docker/base.yaml, service: worker-gpu}
    <<: *worker

  runner:
    extends: {file: docker/base.yaml, service: runner}
    <<: *runner
    profiles: [jobs]

  runner-gpu:
    extends: {file: docker/base.yaml, service: runner-gpu}
    <<: *runner
    profiles: [jobs-gpu]

networks:
  # The only one: on this box it is the routes to the first box's two addresses that keep the planes apart.
  management:

volumes:
  secrets-runner:
  secrets-worker:
  worker:
