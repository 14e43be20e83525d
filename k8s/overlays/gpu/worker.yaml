apiVersion: apps/v1
kind: Deployment
metadata: {name: worker-gpu}
spec:
  replicas: 1
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # A surge would need a second GPU.
  selector:
    matchLabels: {app.kubernetes.io/name: worker, dualplane/device: gpu}
  template:
    metadata:
      labels: {app.kubernetes.io/name: worker, dualplane/device: gpu}
    spec:
      terminationGracePeriodSeconds: 60 # On SIGTERM it hands its streams over, which takes 45 s at worst.
      schedulerName: dualplane # Or two schedulers could choose the same GPU.
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: main
          image: dualplane:gpu
          args: [serve, worker]
          env:
            - name: DUALPLANE_NATS_URL
              valueFrom: {secretKeyRef: {name: secrets-nats-users, key: worker}}
            - {name: DUALPLANE_DEVICE, value: cuda}
            - {name: DUALPLANE_FILES_URL, value: "http://gateway:8470"}
          resources:
            requests: {cpu: "4", memory: 4Gi}
            limits: {cpu: "4", memory: 8Gi, nvidia.com/gpu: 1}
          volumeMounts:
            - {name: models, mountPath: /var/lib/dualplane}
      volumes:
        - name: models
          emptyDir: {sizeLimit: 10Gi}
        - name: secrets
          secret: {secretName: secrets-worker}
