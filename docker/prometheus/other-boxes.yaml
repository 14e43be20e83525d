# Workers that joined from other boxes, each as DUALPLANE_METRICS_ADDRESS:9470. Prometheus notices edits.
- labels: {service: worker}
  targets: []
