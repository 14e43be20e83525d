apiVersion: apps/v1
kind: StatefulSet
metadata: {name: outputs}
spec:
  replicas: 1
  serviceName: outputs
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: outputs}
  template:
    metadata:
      labels: {app.kubernetes.io/name: outputs}
    spec:
      containers:
        - name: main
          image: dualplane:cpu
          args: [serve, outputs]
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 1Gi}
          volumeMounts:
            - {name: data, mountPath: /var/lib/dualplane}
            - {name: keys, mountPath: /var/lib/dualplane/keys, readOnly: true}
      volumes:
        - name: secrets
          secret: {secretName: secrets-outputs}
        - name: keys
          secret:
            secretName: secrets-keys
            defaultMode: 0440
            items: [{key: outputs, path: outputs}]
  # The counts, and up to 32 MiB of rejected messages for each output.
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
