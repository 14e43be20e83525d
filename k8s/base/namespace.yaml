apiVersion: v1
kind: Namespace
metadata:
  name: dualplane
  labels:
    dualplane/exempt: "true" # The workers' GPUs are shared by streams, and not held by a tenant.
    pod-security.kubernetes.io/enforce: restricted
