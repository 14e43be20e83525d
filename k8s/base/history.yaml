apiVersion: v1
kind: Service
metadata: {name: history}
spec:
  selector: {app.kubernetes.io/name: history}
  ports:
    - {name: http, port: 8472}
---
# One replica, since each would have a SQLite of its own. examples/postgres has PostgreSQL.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: history}
spec:
  replicas: 1
  serviceName: history
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: history}
  template:
    metadata:
      labels: {app.kubernetes.io/name: history}
    spec:
      containers:
        - name: main
          image: dualplane:cpu
          args: [serve, history]
          env:
            - {name: DUALPLANE_HISTORY_HOST, value: 0.0.0.0}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 2Gi}
          volumeMounts:
            - {name: data, mountPath: /var/lib/dualplane}
      volumes:
        - name: secrets
          secret: {secretName: secrets-history}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
