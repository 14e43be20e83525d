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
          env:
            - {name: DUALPLANE_HISTORY_URL, value: "http://history:8472"}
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
          projected:
            defaultMode: 0440
            sources:
              - secret: {name: secrets-keys, items: [{key: outputs, path: outputs}]}
              - secret: {name: secrets-history, items: [{key: dualplane_history_key, path: history}]}
  # The counts, and up to 32 MiB of rejected messages for each output.
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
