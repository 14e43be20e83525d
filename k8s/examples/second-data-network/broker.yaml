apiVersion: apps/v1
kind: StatefulSet
metadata: {name: rabbitmq, namespace: dualplane}
spec:
  template:
    metadata:
      annotations: {k8s.v1.cni.cncf.io/networks: data-broker}
