# A whole cluster on one box. docs/reference/settings.md has the variables, which belong in .env.
name: dualplane

x-after-nats: &after-nats
  nats: {condition: service_healthy}

x-after-brokers: &after-brokers
  nats: {condition: service_healthy}
  rabbitmq: {condition: service_healthy}

x-after-secrets: &after-secrets
  secrets: {condition: service_completed_successfully}

x-site: &site
  type: bind
  source: ${DUALPLANE_SITE:-./docker/demo}
  target: /site
  read_only: true
  bind: {create_host_path: false}

x-footage: &footage
  <<: *site
  source: ${DUALPLANE_FOOTAGE:-./docker/demo}
  target: /footage

x-worker: &worker
  environment: &files
    DUALPLANE_FILES_URL: http://gateway-data:8470
  networks: [management, data]
  depends_on: *after-brokers

x-runner: &runner
  environment: *files
  networks: [management, data]
  depends_on: *after-nats

services:
  secrets:
    extends: {file: docker/base.yaml, service: secret-writer}
    entrypoint: [python, /opt/tools/deal_secrets.py]
    volumes:
      - secrets-all:/secrets/all
      - secrets-admin:/secrets/admin
      - secrets-gateway:/secrets/gateway
      - secrets-grafana:/secrets/grafana
      - secrets-history:/secrets/history
      - secrets-ingest:/secrets/ingest
      - secrets-invite:/secrets/invite
      - secrets-migrator:/secrets/migrator
      - secrets-nats:/secrets/nats
      - secrets-outputs:/secrets/outputs
      - secrets-predictor:/secrets/predictor
      - secrets-rabbitmq:/secrets/rabbitmq
      - secrets-runner:/secrets/runner
      - secrets-scheduler:/secrets/scheduler
      - secrets-worker:/secrets/worker
      - nats:/nats

  nats:
    extends: {file: docker/base.yaml, service: daemon}
    image: ${DUALPLANE_NATS_IMAGE:-nats:2.11-alpine}
    command: [sh, /etc/dualplane/supervise, nats.conf]
    user: "10001:10001"
    # Raise it when a role is added to users.conf, so that an upgrade restarts NATS.
    labels: {dualplane.users-version: "3"}
    mem_limit: 1g
    networks: [management]
    ports: ["${DUALPLANE_MANAGEMENT_ADDRESS:-127.0.0.1}:${DUALPLANE_NATS_PORT:-4222}:4222"]
    volumes:
      - ./docker/nats:/etc/dualplane:ro
      - secrets-nats:/run/secrets:ro
      - nats:/data
    healthcheck:
      # Passes once JetStream has recovered its store.
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]
      interval: 5s
      timeout: 10s
      start_period: 1m
    stop_signal: SIGINT
    stop_grace_period: 30s
    depends_on: *after-secrets

  rabbitmq:
    extends: {file: docker/base.yaml, service: daemon}
    image: ${DUALPLANE_RABBITMQ_IMAGE:-rabbitmq:4.2}
    command: [bash, /etc/dualplane/supervise]
    # Its data is filed under its name, and a container's default name changes.
    hostname: rabbitmq
    user: "999:999"
    environment:
      RABBITMQ_NODENAME: rabbit@localhost
      RABBITMQ_CONFIG_FILE: /etc/dualplane/rabbitmq.conf
      # Also keeps out the image's own settings, which let `guest` in from anywhere.
      RABBITMQ_CONFIG_FILES: /etc/dualplane/plain.conf
      RABBITMQ_ENABLED_PLUGINS_FILE: /etc/dualplane/enabled_plugins
      RABBITMQ_LOG_BASE: /tmp
      # No busy waiting, since inference wants the same cores.
      RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS: +sbwt none +sbwtdcpu none +sbwtdio none
      ERL_CRASH_DUMP_SECONDS: 0 # A dump would hold passwords.
      ERL_EPMD_ADDRESS: 127.0.0.1
      MEMORY_LIMIT: ${DUALPLANE_RABBITMQ_MEMORY:-2GB}
      DISK_RESERVE: ${DUALPLANE_RABBITMQ_DISK_RESERVE:-}
    ulimits:
      nofile: 16384 # Erlang sizes its tables by this, and some engines' default is a billion.
    networks: [data]
    ports: ["${DUALPLANE_DATA_ADDRESS:-127.0.0.1}:${DUALPLANE_AMQP_PORT:-5672}:5672"]
    volumes:
      - ./docker/rabbitmq:/etc/dualplane:ro
      - secrets-rabbitmq:/run/secrets:ro
      - rabbitmq:/var/lib/rabbitmq
    healthcheck:
      test: [CMD, bash, /etc/dualplane/check-ready]
      interval: 5s
      timeout: 10s
      start_period: 5m
    stop_grace_period: 1m
    depends_on: *after-secrets

  gateway:
    extends: {file: docker/base.yaml, service: service}
    command: [gateway]
    environment:
      DUALPLANE_HOST: 0.0.0.0
      DUALPLANE_AMQP_ADMIN_URL: http://rabbitmq:15672
      DUALPLANE_CLIENT_AMQP_URL: amqp://{host}:${DUALPLANE_AMQP_PORT:-5672}
      DUALPLANE_INNER_HOSTS: gateway,gateway-data
      DUALPLANE_ADMIN_TOKEN: ${DUALPLANE_ADMIN_TOKEN:-}
      DUALPLANE_ADMIN_TOKEN_FILE: /run/admin/dualplane_token
      DUALPLANE_BROKERS_DIR: /brokers
      DUALPLANE_HISTORY_URL: http://history-data:8472
    networks:
      management:
      # `gateway` may resolve to either network, and model files belong on this one.
      data: {aliases: [gateway-data]}
    ports: ["${DUALPLANE_DATA_ADDRESS:-127.0.0.1}:${DUALPLANE_PORT:-8470}:8470"]
    volumes:
      - secrets-gateway:/run/secrets:ro
      - secrets-admin:/run/admin # It keeps the token of `site` and `cli` current.
      - gateway:/var/lib/dualplane
      # To measure their room. It administers both brokers, so it can read nothing new there.
      - nats:/brokers/nats:ro
      - rabbitmq:/brokers/rabbitmq:ro
    depends_on: *after-brokers

  scheduler:
    extends: {file: docker/base.yaml, service: service}
    command: [scheduler]
    networks: [management]
    volumes: ["secrets-scheduler:/run/secrets:ro"]
    depends_on: *after-nats

  migrator:
    extends: {file: docker/base.yaml, service: service}
    command: [migrator]
    networks: [management]
    volumes: ["secrets-migrator:/run/secrets:ro"]
    depends_on: *after-nats

  predictor:
    extends: {file: docker/base.yaml, service: service}
    command: [predictor]
    networks: [management]
    volumes: ["secrets-predictor:/run/secrets:ro", "predictor:/var/lib/dualplane"]
    depends_on: *after-nats

  ingest:
    extends: {file: docker/base.yaml, service: service}
    command: [ingest]
    environment:
      <<: *files
      DUALPLANE_SPOOL_SIZE: ${DUALPLANE_SPOOL_SIZE:-}
    networks: [management, data]
    volumes: ["secrets-ingest:/run/secrets:ro", "ingest:/var/lib/dualplane", *site, *footage]
    depends_on: *after-brokers

  outputs:
    extends: {file: docker/base.yaml, service: service}
    command: [outputs]
    environment:
      DUALPLANE_HISTORY_URL: http://history-data:8472
      DUALPLANE_PUBLIC_URL: ${DUALPLANE_PUBLIC_URL:-http://${DUALPLANE_DATA_ADDRESS:-127.0.0.1}:${DUALPLANE_PORT:-8470}}
    networks: [management, data]
    volumes: ["secrets-outputs:/run/secrets:ro", "outputs:/var/lib/dualplane"]
    depends_on: *after-brokers

  history:
    extends: {file: docker/base.yaml, service: service}
    entrypoint: [serve-history]
    environment:
      DATA_NETWORK: ${COMPOSE_PROJECT_NAME}_data
      DUALPLANE_HISTORY_DATABASE: ${DUALPLANE_HISTORY_DATABASE:-}
    networks:
      management:
      data: {aliases: [history-data]}
      database:
    volumes:
      - secrets-history:/run/secrets:ro
      - secrets-history-postgres:/run/postgres:ro
      - history:/var/lib/dualplane
    depends_on:
      <<: *after-brokers
      postgres-login: {condition: service_completed_successfully, required: false}

  # From its first run on, the history is in `postgres`. See docs/guides/deployment.md.
  postgres-login:
    extends: {file: docker/base.yaml, service: dualplane}
    profiles: [postgres]
    entrypoint: [python, /opt/tools/postgres_login.py]
    restart: "no"
    user: "0:0"
    cap_add: [CHOWN, DAC_OVERRIDE, FOWNER]
    network_mode: none
    volumes:
      - secrets-postgres:/secrets/postgres
      - secrets-history-postgres:/secrets/history-postgres
    depends_on: *after-secrets

  postgres:
    extends: {file: docker/base.yaml, service: daemon}
    profiles: [postgres]
    image: ${DUALPLANE_POSTGRES_IMAGE:-postgres:17}
    user: "999:999"
    environment:
      POSTGRES_USER: dualplane
      POSTGRES_DB: history
      POSTGRES_PASSWORD_FILE: /run/secrets/password
      PGDATA: /var/lib/postgresql/data
    tmpfs: ["/var/run/postgresql:mode=1777"]
    shm_size: 256m
    networks: [database]
    volumes:
      - secrets-postgres:/run/secrets:ro
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # By TCP, since the server that sets a new database up listens only on its socket.
      test: [CMD, pg_isready, --quiet, --host=127.0.0.1, --username=dualplane, --dbname=history]
      interval: 5s
      timeout: 10s
      start_period: 5m
    stop_signal: SIGINT
    stop_grace_period: 1m
    depends_on:
      postgres-login: {condition: service_completed_successfully}

  worker:
    extends: {file: docker/base.yaml, service: worker}
    <<: *worker
    scale: ${DUALPLANE_WORKERS:-1}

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

  site:
    extends: {file: docker/base.yaml, service: dualplane}
    entrypoint: [as-admin, python, /opt/tools/apply_site.py]
    environment:
      DUALPLANE_URL: http://gateway:8470
      DUALPLANE_SITE: ${DUALPLANE_SITE:-}
    networks: [data]
    volumes: ["secrets-admin:/run/secrets:ro", "site:/var/lib/dualplane", *site]
    healthcheck:
      test: [CMD, test, -e, /tmp/applied]
      interval: 5s
      start_period: 30m # Models may have to be downloaded.
    depends_on:
      gateway: {condition: service_healthy}

  # docker compose run --rm cli status
  cli:
    extends: {file: docker/base.yaml, service: command}
    entrypoint: [as-admin, dualplane]
    environment:
      DUALPLANE_URL: http://gateway:8470
    working_dir: /site
    networks: [data]
    volumes: ["secrets-admin:/run/secrets:ro", *site, *footage]

  # docker compose run --rm invite | ssh OTHER_BOX dualplane/scripts/join
  invite:
    extends: {file: docker/base.yaml, service: command}
    entrypoint: [python, /opt/tools/invite.py]
    environment:
      MANAGEMENT_ADDRESS: ${DUALPLANE_MANAGEMENT_ADDRESS:-127.0.0.1}
      DATA_ADDRESS: ${DUALPLANE_DATA_ADDRESS:-127.0.0.1}
      NATS_PORT: ${DUALPLANE_NATS_PORT:-4222}
      AMQP_PORT: ${DUALPLANE_AMQP_PORT:-5672}
      GATEWAY_PORT: ${DUALPLANE_PORT:-8470}
    network_mode: none
    volumes: ["secrets-invite:/run/secrets:ro"]

  prometheus:
    extends: {file: docker/base.yaml, service: daemon}
    profiles: [monitoring]
    image: ${DUALPLANE_PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    command:
      - --config.file=/etc/dualplane/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=15d
      - --storage.tsdb.retention.size=5GB
    networks: [management, monitoring]
    # It asks for no password, so it stays on loopback.
    ports: ["127.0.0.1:${DUALPLANE_PROMETHEUS_PORT:-9090}:9090"]
    volumes:
      - ./docker/prometheus:/etc/dualplane:ro
      - prometheus:/prometheus
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 5s
      start_period: 2m

  grafana:
    extends: {file: docker/base.yaml, service: daemon}
    profiles: [monitoring]
    image: ${DUALPLANE_GRAFANA_IMAGE:-grafana/grafana:12.1.0}
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/password
      GF_PATHS_PROVISIONING: /etc/dualplane
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dualplane/dashboards/dualplane.json
      GF_LOG_MODE: console
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
    networks: [monitoring]
    ports: ["${DUALPLANE_GRAFANA_ADDRESS:-127.0.0.1}:${DUALPLANE_GRAFANA_PORT:-3000}:3000"]
    volumes:
      - ./docker/grafana:/etc/dualplane:ro
      - secrets-grafana:/run/secrets:ro
      - grafana:/var/lib/grafana
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 5s
      start_period: 2m
    depends_on: *after-secrets

networks:
  management:
  data:
  database: {internal: true}
  monitoring:

volumes:
  gateway:
  grafana:
  history:
  ingest:
  nats:
  outputs:
  postgres:
  predictor:
  prometheus:
  rabbitmq:
  site:
  worker:
  secrets-all:
  secrets-admin:
  secrets-gateway:
  secrets-grafana:
  secrets-history:
  secrets-history-postgres:
  secrets-ingest:
  secrets-invite:
  secrets-migrator:
  secrets-nats:
  secrets-outputs:
  secrets-postgres:
  secrets-predictor:
  secrets-rabbitmq:
  secrets-runner:
  secrets-scheduler:
  secrets-worker:
