# For `promtool test rules`. Each case has one subject that must alert, and one that must not.
rule_files: [../../../docker/prometheus/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a service whose container has gone is missed
    interval: 1m
    input_series:
      - {series: 'dualplane_ready{role="gateway"}', values: 1x10}
      - {series: 'dualplane_ready{role="ingest"}', values: 1x10}
      - {series: 'dualplane_ready{role="migrator"}', values: 1x10}
      - {series: 'dualplane_ready{role="outputs"}', values: 1 1 1 stale}
      - {series: 'dualplane_ready{role="history"}', values: 1x10}
      - {series: 'dualplane_ready{role="scheduler"}', values: 1 1 1 stale}
    alert_rule_test:
      - {alertname: ServiceMissing, eval_time: 3m}
      - alertname: ServiceMissing
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, role: outputs}
            exp_annotations: {summary: "No outputs service answers; see `docker compose ps`."}
          - exp_labels: {severity: critical, role: scheduler}
            exp_annotations: {summary: "No scheduler service answers; see `docker compose ps`."}

  - name: a restart of the only worker is no alert, and its death is
    interval: 1m
    input_series:
      - {series: 'dualplane_workers{state="up"}', values: 1 0 1 0 0 0}
      - {series: 'dualplane_workers{state="silent"}', values: 0 1 0 1 1 1}
    alert_rule_test:
      - {alertname: NoWorkers, eval_time: 1m}
      - alertname: NoWorkers
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No worker is up, so no frame is answered."}

  - name: shedding is judged as a share of each stream
    interval: 1m
    input_series:
      - {series: 'dualplane_frames_total{tenant="shop", stream="till", status="ok"}', values: 0+80x15}
      - {series: 'dualplane_frames_total{tenant="shop", stream="till", status="late"}', values: 0+10x15}
      - {series: 'dualplane_frames_total{tenant="shop", stream="till", status="dropped"}', values: 0+10x15}
      - {series: 'dualplane_frames_total{tenant="shop", stream="door", status="ok"}', values: 0+5000x15}
      - {series: 'dualplane_frames_total{tenant="shop", stream="door", status="late"}', values: 0+50x15}
    alert_rule_test:
      - {alertname: FramesFailing, eval_time: 15m}
      - alertname: FramesShed
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, tenant: shop, stream: till}
            exp_annotations: {summary: shop/till sheds 20% of its frames.}

  - name: an output that fails for a moment is no alert, but a loss or a rejected message is
    interval: 1m
    input_series:
      - {series: 'dualplane_output_failing{tenant="shop", output="dead"}', values: 1x10}
      - {series: 'dualplane_output_failing{tenant="shop", output="deployed"}', values: 0x7 1x2}
      - {series: 'dualplane_output_losing{tenant="shop", output="dead"}', values: 0x9 1}
      - {series: 'dualplane_output_kept{tenant="shop", output="picky"}', values: 0x9 3}
    alert_rule_test:
      - alertname: OutputFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, tenant: shop, output: dead}
            exp_annotations: {summary: shop/dead cannot deliver; `dualplane output list` says why.}
      - alertname: OutputLosing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, tenant: shop, output: dead}
            exp_annotations: {summary: shop/dead has lost messages; `dualplane output list` counts them.}
      - alertname: OutputRejecting
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, tenant: shop, output: picky}
            exp_annotations: {summary: shop/picky keeps 3 rejected messages; see `dualplane output resend`.}

  - name: a stream that stays stalled is an alert, and one that recovers is not
    interval: 1m
    input_series:
      - {series: 'dualplane_stream_stalled{tenant="shop", stream="till"}', values: 1x10}
      - {series: 'dualplane_stream_stalled{tenant="shop", stream="door"}', values: 0x9 1}
    alert_rule_test:
      - alertname: StreamStuck
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, tenant: shop, stream: till}
            exp_annotations: {summary: "shop/till gets no answers; `dualplane status --problems` says why."}

  - name: a subscription is named well before it is full, and again when it is
    interval: 1m
    input_series:
      - {series: 'dualplane_subscription_fill_ratio{tenant="shop", subscription="tills"}', values: 0.4 0.5 0.6 1}
      - {series: 'dualplane_subscription_fill_ratio{tenant="shop", subscription="doors"}', values: 0 0.6 0.1 0.1}
    alert_rule_test:
      - {alertname: SubscriptionFull, eval_time: 2m}
      - alertname: SubscriptionFilling
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, tenant: shop, subscription: tills}
            exp_annotations:
              summary: The subscription shop/tills is 60% full; read it, or run `dualplane subscription delete`.
      - alertname: SubscriptionFull
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, tenant: shop, subscription: tills}
            exp_annotations:
              summary: >-
                The subscription shop/tills holds back lossless streams and loses live results; read it, or run
                `dualplane subscription delete`.

  - name: a broker's alarm alerts at once, and a quick restart does not
    interval: 1m
    input_series:
      - {series: 'dualplane_broker_alarms{broker="a", kind="disk"}', values: 0x4 1}
      - {series: 'dualplane_broker_alarms{broker="b", kind="unreachable"}', values: 0x4 1}
    alert_rule_test:
      - {alertname: BrokerOutOfOrder, eval_time: 5m}
      - alertname: BrokerAlarm
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, broker: a, kind: disk}
            exp_annotations: {summary: "RabbitMQ a has a disk alarm, and takes no frames."}

  - name: a disk warns when it is short or falls fast, and alerts at once when it is full
    interval: 1m
    input_series:
      - {series: 'dualplane_disk_free_bytes{host="a", path="/short"}', values: 40x9 10}
      - {series: 'dualplane_disk_warning_bytes{host="a", path="/short"}', values: 50x10}
      - {series: 'dualplane_disk_reserve_bytes{host="a", path="/short"}', values: 16x10}
      - {series: 'dualplane_disk_free_bytes{host="a", path="/falling"}', values: 200-2x10}
      - {series: 'dualplane_disk_size_bytes{host="a", path="/falling"}', values: 1000x10}
      - {series: 'dualplane_disk_free_bytes{host="a", path="/steady"}', values: 200x10}
      - {series: 'dualplane_disk_size_bytes{host="a", path="/steady"}', values: 1000x10}
    alert_rule_test:
      - {alertname: DiskFull, eval_time: 9m}
      - alertname: DiskFilling
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: warning, host: a, path: /short}
            exp_annotations: {summary: The disk of /short on a is filling up; make room on it.}
          - exp_labels: {severity: warning, host: a, path: /falling}
            exp_annotations: {summary: The disk of /falling on a is filling up; make room on it.}
      - alertname: DiskFull
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, host: a, path: /short}
            exp_annotations: {summary: The disk of /short on a is full; make room on it.}

  - name: a history that sheds is an alert at once, and one that is behind only if that lasts
    interval: 1m
    input_series:
      - {series: 'dualplane_history_shedding{tenant="shop", kind="pictures"}', values: 1x20}
      - {series: 'dualplane_history_shedding{tenant="shop", kind="events"}', values: 0x20}
      - {series: 'dualplane_history_skipped_total{tenant="shop", kind="events"}', values: 0x20}
      - {series: 'dualplane_history_behind{tenant="shop", kind="pictures"}', values: 1x20}
      - {series: 'dualplane_history_behind{tenant="shop", kind="events"}', values: 1x5 0x15}
    alert_rule_test:
      - alertname: HistoryLosing
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, tenant: shop, kind: pictures}
            exp_annotations: {summary: "The history of shop has lost pictures; see `dualplane status --problems`."}
      - alertname: HistoryBehind
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, tenant: shop, kind: pictures}
            exp_annotations: {summary: "The pictures of shop wait to be stored; see `dualplane status --problems`."}
