apiVersion: apps/v1
kind: StatefulSet
metadata: {name: ingest}
spec:
  replicas: 1
  serviceName: ingest
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: ingest}
  template:
    metadata:
      labels: {app.kubernetes.io/name: ingest}
    spec:
      containers:
        - name: main
          image: dualplane:cpu
          args: [serve, ingest]
          env:
            - name: DUALPLANE_NATS_URL
              valueFrom: {secretKeyRef: {name: secrets-nats-users, key: ingest}}
            - {name: DUALPLANE_FILES_URL, value: "http://gateway:8470"}
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {cpu: "2", memory: 2Gi} # Sources are placed by this many cores.
          volumeMounts:
            - {name: data, mountPath: /var/lib/dualplane}
            - {name: keys, mountPath: /var/lib/dualplane/keys, readOnly: true}
      volumes:
        - name: secrets
          secret: {secretName: secrets-ingest}
        - name: keys
          secret:
            secretName: secrets-keys
            defaultMode: 0440
            items: [{key: cameras, path: cameras}]
  # Lossless cameras spool here while the broker does not take their frames.
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
