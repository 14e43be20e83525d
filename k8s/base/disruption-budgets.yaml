# Every stream stalls without it, so a drain waits until an admin deletes the pod.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: rabbitmq}
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: rabbitmq}
---
# One at a time, so that its streams have somewhere to go.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: worker}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: worker}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: ingest}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: ingest}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: scheduler}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: scheduler}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: extender}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: extender}
