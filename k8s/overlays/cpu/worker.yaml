apiVersion: apps/v1
kind: Deployment
metadata: {name: worker-cpu}
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: worker, dualplane/device: cpu}
  template:
    metadata:
      labels: {app.kubernetes.io/name: worker, dualplane/device: cpu}
    spec:
      terminationGracePeriodSeconds: 60 # On SIGTERM it hands its streams over, which takes 45 s at worst.
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: worker}
      containers:
        - name: main
          image: dualplane:cpu
          args: [serve, worker]
          env:
            - name: DUALPLANE_NATS_URL
              valueFrom: {secretKeyRef: {name: secrets-nats-users, key: worker}}
            - {name: DUALPLANE_DEVICE, value: cpu}
            - {name: DUALPLANE_FILES_URL, value: "http://gateway:8470"}
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {cpu: "2", memory: 4Gi} # It runs a slot for each of these cores.
          volumeMounts:
            - {name: models, mountPath: /var/lib/dualplane}
      volumes:
        - name: models
          emptyDir: {sizeLimit: 10Gi}
        - name: secrets
          secret: {secretName: secrets-worker}
