apiVersion: 1
providers:
  - name: dualplane
    type: file
    options: {path: /etc/dualplane/dashboards}
