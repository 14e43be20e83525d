global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: dualplane
    # Docker answers a service's name with the address of each of its containers, however far it is scaled.
    dns_sd_configs:
      - names: [gateway, scheduler, migrator, predictor, ingest, outputs, history, worker, worker-gpu, runner, runner-gpu]
        type: A
        port: 9470
        refresh_interval: 10s
    file_sd_configs:
      - files: [other-boxes.yaml]
    relabel_configs:
      - source_labels: [__meta_dns_name]
        regex: (.+)
        target_label: service
