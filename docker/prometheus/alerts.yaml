groups:
  - name: services
    rules:
      # A container that has ended leaves Docker's DNS, and then has no `up` to be 0.
      - alert: ServiceMissing
        expr: >-
          absent(dualplane_ready{role="gateway"}) or absent(dualplane_ready{role="scheduler"})
          or absent(dualplane_ready{role="migrator"}) or absent(dualplane_ready{role="ingest"})
          or absent(dualplane_ready{role="outputs"}) or absent(dualplane_ready{role="history"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No {{ $labels.role }} service answers; see `docker compose ps`.

      - alert: ServiceUnreachable
        expr: up{job="dualplane"} == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.service }} at {{ $labels.instance }} does not answer; see its log.

      - alert: ServiceNotReady
        expr: dualplane_ready == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The {{ $labels.role }} at {{ $labels.instance }} cannot work; its /readyz says why.

      - alert: NoLeader
        expr: max(dualplane_leader) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No scheduler leads, so no stream is placed or replaced.

      - alert: MessagesDiscarded
        expr: >-
          increase(dualplane_malformed_messages_total[10m]) > 0
          or increase(dualplane_mailbox_overflows_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.service }} at {{ $labels.instance }} discards messages; see its log.

      - alert: ProblemsReported
        expr: max(dualplane_problems) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "`dualplane status` lists problems: {{ $value }}."

  - name: brokers
    rules:
      - alert: BrokerAlarm
        expr: max by (broker, kind) (dualplane_broker_alarms{kind=~"disk|memory"}) > 0
        labels: {severity: critical}
        annotations:
          summary: RabbitMQ {{ $labels.broker }} has a {{ $labels.kind }} alarm, and takes no frames.

      - alert: BrokerOutOfOrder
        expr: max by (broker, kind) (dualplane_broker_alarms{kind!~"disk|memory"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: RabbitMQ {{ $labels.broker }} is out of order ({{ $labels.kind }}); see `dualplane status --problems`.

      - alert: ControlPlaneDown
        expr: max by (cause) (dualplane_problems_by_cause{cause=~"nats_down|store_down|store_lost"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Nothing can be changed or fail over ({{ $labels.cause }}); see `dualplane status --problems`.

  - name: disks
    rules:
      - alert: DiskFilling
        expr: >-
          max by (host, path) (dualplane_disk_free_bytes) < max by (host, path) (dualplane_disk_warning_bytes)
          or max by (host, path) (predict_linear(dualplane_disk_free_bytes[1h], 4 * 3600) < 0
          and dualplane_disk_free_bytes < 0.25 * dualplane_disk_size_bytes)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The disk of {{ $labels.path }} on {{ $labels.host }} is filling up; make room on it.

      - alert: DiskFull
        expr: max by (host, path) (dualplane_disk_free_bytes < dualplane_disk_reserve_bytes)
        labels: {severity: critical}
        annotations:
          summary: The disk of {{ $labels.path }} on {{ $labels.host }} is full; make room on it.

  - name: outputs
    rules:
      - alert: OutputFailing
        expr: max by (tenant, output) (dualplane_output_failing) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.tenant }}/{{ $labels.output }} cannot deliver; `dualplane output list` says why."

      - alert: OutputLosing
        expr: max by (tenant, output) (dualplane_output_losing) == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.tenant }}/{{ $labels.output }} has lost messages; `dualplane output list` counts them."

      - alert: OutputRejecting
        expr: max by (tenant, output) (dualplane_output_kept) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.tenant }}/{{ $labels.output }} keeps {{ $value }} rejected messages; see `dualplane output resend`."

  - name: history
    rules:
      - alert: HistoryLosing
        expr: max by (tenant, kind) (dualplane_history_shedding == 1 or increase(dualplane_history_skipped_total[1h]) > 0)
        labels: {severity: critical}
        annotations:
          summary: The history of {{ $labels.tenant }} has lost {{ $labels.kind }}; see `dualplane status --problems`.

      - alert: HistoryBehind
        expr: min by (tenant, kind) (dualplane_history_behind) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.kind }} of {{ $labels.tenant }} wait to be stored; see `dualplane status --problems`.

  - name: workers
    rules:
      - alert: NoWorkers
        expr: max(dualplane_workers{state="up"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No worker is up, so no frame is answered.

      - alert: WorkerSilent
        expr: max(dualplane_workers{state="silent"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Workers have gone silent: {{ $value }}. Start them, or run `dualplane worker forget`."

      - alert: WorkerOverloaded
        expr: max by (worker) (dualplane_worker_load_ratio) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The streams of {{ $labels.worker }} ask for {{ $value | humanizePercentage }} of its time.

  - name: streams
    rules:
      - alert: StreamsNotRunning
        expr: max by (tenant, state) (dualplane_streams{state=~"waiting|refused|paused|starting"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Streams of {{ $labels.tenant }} are {{ $labels.state }}; `dualplane status` says why.

      - alert: SourceDown
        expr: max by (tenant, stream) (dualplane_source_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The source of {{ $labels.tenant }}/{{ $labels.stream }} gives no frames.

      - alert: FramesShed
        expr: >-
          sum by (tenant, stream) (rate(dualplane_frames_total{status=~"late|dropped"}[5m]))
          / sum by (tenant, stream) (rate(dualplane_frames_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.tenant }}/{{ $labels.stream }} sheds {{ $value | humanizePercentage }} of its frames."

      - alert: FramesFailing
        expr: >-
          sum by (tenant, stream) (rate(dualplane_frames_total{status=~"failed|bad_frame"}[5m]))
          / sum by (tenant, stream) (rate(dualplane_frames_total[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the frames of {{ $labels.tenant }}/{{ $labels.stream }} fail."

      - alert: StreamStuck
        expr: max by (tenant, stream) (dualplane_stream_stalled) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.tenant }}/{{ $labels.stream }} gets no answers; `dualplane status --problems` says why."

  - name: subscriptions
    rules:
      - alert: SubscriptionFilling
        expr: max by (tenant, subscription) (dualplane_subscription_fill_ratio) >= 0.5
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: >-
            The subscription {{ $labels.tenant }}/{{ $labels.subscription }} is {{ $value | humanizePercentage }} full;
            read it, or run `dualplane subscription delete`.

      - alert: SubscriptionFull
        expr: max by (tenant, subscription) (dualplane_subscription_fill_ratio) >= 1
        labels: {severity: critical}
        annotations:
          summary: >-
            The subscription {{ $labels.tenant }}/{{ $labels.subscription }} holds back lossless streams and loses
            live results; read it, or run `dualplane subscription delete`.
