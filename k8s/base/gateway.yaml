apiVersion: v1
kind: Service
metadata: {name: gateway}
spec:
  selector: {app.kubernetes.io/name: gateway}
  ports:
    - {name: http, port: 8470}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: gateway}
spec:
  replicas: 1
  serviceName: gateway
  selector:
    matchLabels: {app.kubernetes.io/name: gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gateway}
    spec:
      containers:
        - name: main
          image: dualplane:cpu
          args: [serve, gateway]
          env:
            - name: DUALPLANE_NATS_URL
              valueFrom: {secretKeyRef: {name: secrets-nats-users, key: gateway}}
            - {name: DUALPLANE_HOST, value: 0.0.0.0}
            - {name: DUALPLANE_AMQP_ADMIN_URL, value: "http://rabbitmq:15672"}
            - {name: DUALPLANE_CLIENT_AMQP_URL, value: "amqp://rabbitmq.dualplane.svc:5672"}
            - {name: DUALPLANE_HISTORY_URL, value: "http://history:8472"}
            # Replaces the generated one; see docs/guides/access.md.
            - name: DUALPLANE_ADMIN_TOKEN
              valueFrom: {secretKeyRef: {name: admin-token, key: token, optional: true}}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 3Gi} # It tries each new model.
          lifecycle:
            preStop:
              sleep: {seconds: 3} # Until the Service sends nobody here.
          volumeMounts:
            - {name: data, mountPath: /var/lib/dualplane}
            - {name: keys, mountPath: /var/lib/dualplane/keys, readOnly: true}
      volumes:
        - name: secrets
          secret: {secretName: secrets-gateway}
        - name: keys
          projected:
            defaultMode: 0440
            sources:
              - secret: {name: secrets-keys}
              - secret: {name: secrets-history, items: [{key: dualplane_history_key, path: history}]}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
