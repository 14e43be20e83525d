apiVersion: v1
kind: Service
metadata: {name: nats}
spec:
  selector: {app.kubernetes.io/name: nats}
  ports:
    - {name: nats, port: 4222}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: nats}
spec:
  replicas: 1
  serviceName: nats
  selector:
    matchLabels: {app.kubernetes.io/name: nats}
  template:
    metadata:
      labels: {app.kubernetes.io/name: nats}
    spec:
      securityContext: {runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001}
      containers:
        - name: main
          image: nats:2.11-alpine
          command: [sh, /etc/dualplane/supervise, nats.conf]
          env:
            # Not in passwords.conf, since an existing cluster's Secrets cannot change.
            - name: DUALPLANE_OUTPUTS_PASSWORD
              valueFrom: {secretKeyRef: {name: secrets-outputs, key: nats_password}}
            - name: DUALPLANE_HISTORY_PASSWORD
              valueFrom: {secretKeyRef: {name: secrets-history, key: nats_password}}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          # From within, since this port asks for no password. It passes once JetStream has recovered its store.
          # One that waits for room passes too: a restart would not help, and it may still carry heartbeats.
          startupProbe: &healthy
            exec:
              command: [sh, -c, "test -e /tmp/waiting-for-room || wget -q -O /dev/null http://127.0.0.1:8222/healthz"]
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 24
          livenessProbe: *healthy
          readinessProbe: {<<: *healthy, failureThreshold: 3}
          volumeMounts:
            - {name: config, mountPath: /etc/dualplane, readOnly: true}
            - {name: secrets, mountPath: /run/secrets, readOnly: true}
            - {name: data, mountPath: /data}
      volumes:
        - name: config
          configMap: {name: nats}
        - name: secrets
          secret:
            secretName: secrets-nats-users
            defaultMode: 0440
            items: [{key: passwords.conf, path: passwords.conf}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 3Gi}
