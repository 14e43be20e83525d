# TLS for the gateway, the history and both brokers, on the same ports. In .env:
#   COMPOSE_FILE=compose.yaml:compose.tls.yaml
#   DUALPLANE_CERTIFICATES=FOLDER, which has ca.pem, cert.pem and key.pem

x-trust: &trust
  DUALPLANE_TLS_CA: /run/secrets/ca.pem

x-with-files: &with-files
  environment:
    <<: *trust
    DUALPLANE_FILES_URL: https://gateway-data:8470

x-client: &client
  environment:
    <<: *trust
    DUALPLANE_URL: https://gateway:8470

services:
  secrets:
    volumes:
      - type: bind
        source: ${DUALPLANE_CERTIFICATES:?name the folder with ca.pem, cert.pem and key.pem}
        target: /certificates
        read_only: true
        bind: {create_host_path: false}

  nats:
    command: [sh, /etc/dualplane/supervise, tls.conf]

  rabbitmq:
    environment:
      RABBITMQ_CONFIG_FILES: /etc/dualplane/tls.conf

  gateway:
    environment:
      <<: *trust
      DUALPLANE_TLS_CERT: /run/secrets/cert.pem
      DUALPLANE_TLS_KEY: /run/secrets/key.pem
      DUALPLANE_AMQP_ADMIN_URL: https://rabbitmq:15671
      DUALPLANE_CLIENT_AMQP_URL: amqps://{host}:${DUALPLANE_AMQP_PORT:-5672}
      DUALPLANE_HISTORY_URL: https://history-data:8472

  history:
    environment:
      <<: *trust
      DUALPLANE_TLS_CERT: /run/secrets/cert.pem
      DUALPLANE_TLS_KEY: /run/secrets/key.pem

  outputs:
    environment:
      <<: *trust
      DUALPLANE_HISTORY_URL: https://history-data:8472
      DUALPLANE_PUBLIC_URL: ${DUALPLANE_PUBLIC_URL:-https://${DUALPLANE_DATA_ADDRESS:-127.0.0.1}:${DUALPLANE_PORT:-8470}}

  scheduler: {environment: *trust}
  migrator: {environment: *trust}
  predictor: {environment: *trust}
  ingest: *with-files
  worker: *with-files
  worker-gpu: *with-files
  runner: *with-files
  runner-gpu: *with-files
  site: *client
  cli: *client
