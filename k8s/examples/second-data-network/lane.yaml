apiVersion: apps/v1
kind: Deployment
metadata: {name: any}
spec:
  template:
    metadata:
      annotations: {k8s.v1.cni.cncf.io/networks: data}
    spec:
      containers:
        - name: main
          env:
            - {name: DUALPLANE_LANES, value: "amqp://10.1.0.2?via=net1&mbps=10000"}
