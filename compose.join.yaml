# A worker for a cluster on another box. scripts/join starts it.
name: dualplane-worker

x-worker: &worker
  networks: [management]
  ports: ["${DUALPLANE_METRICS_ADDRESS:-127.0.0.1}:${DUALPLANE_METRICS_PORT:-9470}:9470"]

services:
  accept:
    extends: {file: docker/base.yaml, service: secret-writer}
    profiles: [commands]
    entrypoint: [python, /opt/tools/accept.py]
    volumes: ["secrets-worker:/secrets"]

  worker:
    extends: {file: docker/base.yaml, service: worker}
    <<: *worker

  worker-gpu:
    extends: {file: docker/base.yaml, service: worker-gpu}
    <<: *worker

networks:
  # The only one: on this box it is the routes to the first box's two addresses that keep the planes apart.
  management:

volumes:
  secrets-worker:
  worker:
